"""BC, IQL and the offline examples, on logs whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytest import approx  # noqa: PT013
from scipy.optimize import minimize_scalar

import upslope as up
from examples.discrete_cql import DiscreteCQL, conservative_penalty
from examples.rebrac import ReBRAC
from tests.support import drive, logs
from tests.support.logs import SMALL, UNIT, WHOLE, log, one_step
from upslope.agent import expectile_loss, large_margin_loss
from upslope.data.dataset import contents_of
from upslope.learning.logged_data import split_by_episode
from upslope.testing import check_agent
from upslope.testing.probe_envs import CORRIDOR_ACTIONS, Corridor

ZERO, Q, ALL = [0.0], jnp.array([1.0, 2, 3]), jnp.ones(3, bool)


def trained(agent, data, steps=1_000, **options):
    return drive.train(agent, data, steps=steps, **options)


@pytest.mark.integration
def test_bc_learns_the_logged_shares():
    run = trained(up.BC(**SMALL, **WHOLE), one_step([0] * 6 + [1] * 3 + [2], space=Discrete(3)))
    assert run.policy.probabilities(ZERO) == approx([0.6, 0.3, 0.1], abs=0.01)
    assert run.history[-1]["loss/policy"] == approx(0.8979, abs=0.02)


def test_bc_averages_two_box_actions():
    run = trained(up.BC(**SMALL, **WHOLE), one_step([[0.5], [-0.5]], space=UNIT))
    assert run.policy.act(ZERO) == approx([0], abs=0.02)
    assert run.policy.log_prob(ZERO, [0.0]) == approx(-np.log(0.5 * (2 * np.pi) ** 0.5), abs=0.02)
    assert run.history[-1]["loss/policy"] == approx(0.7258, abs=0.005)


def test_a_constant_action_keeps_the_least_standard_deviation():
    policy = trained(up.BC(**SMALL, **WHOLE), one_step([[1.0]] * 2, space=UNIT)).policy
    assert policy.log_prob(ZERO, [1.0]) == approx(-np.log(0.05 * (2 * np.pi) ** 0.5), abs=0.01)


def test_the_expectile_and_the_weights():
    best = minimize_scalar(lambda v: float(expectile_loss(jnp.array([0, 1, 4]) - v, 0.7).mean()))
    assert best.x == approx(31 / 13, abs=2e-3)
    assert expectile_loss(jnp.array([-2.0, 1]), 0.7).mean() == approx(0.95)
    agent = up.IQL(inverse_temperature=3, normalize_advantages=False)
    weights = agent.weights(jnp.array([-1, 0, 0.5, 2, 1e30]))
    assert weights == approx([0.0498, 1, 4.4817, 100, 100], abs=1e-4)


@pytest.mark.integration
def test_iql_on_one_step():
    agent = up.IQL(**SMALL, inverse_temperature=3, normalize_advantages=False)
    policy = trained(agent, one_step([0, 1], [0, 1])).policy
    assert policy.value(ZERO) == approx(0.7, abs=0.01)
    assert policy.probabilities(ZERO)[1] == approx(0.9526, abs=0.005)


@pytest.mark.integration
def test_iql_does_not_depend_on_the_units_of_reward():
    agent, rewards = up.IQL(**SMALL, inverse_temperature=1), np.array([0, 1])
    policies = [trained(agent, one_step([0, 1], x)).policy for x in (rewards, 1e4 * rewards + 5e4)]
    assert [x.probabilities(ZERO)[1] for x in policies] == approx(
        [1 / (1 + np.exp(-2))] * 2, abs=0.02
    )


@pytest.mark.integration
def test_iql_stitches_and_bc_does_not():
    a, b, c = np.eye(3)
    rows = [a, b, c, b], [0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 0, 1], [b] * 4
    data = log(*rows, obs_space=Box(0, 1, (3,)))
    iql = trained(up.IQL(**SMALL, gamma=0.9, inverse_temperature=3), data).policy
    bc = trained(up.BC(**SMALL, **WHOLE), data).policy
    assert [iql.q_values(x)[0] for x in (a, c)] == approx([0.63, 0.63], abs=0.01)
    assert iql.probabilities(b)[1] > 0.95
    assert bc.probabilities(b)[1] == approx(0.5, abs=0.02)


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.BC, up.IQL], up.IQL))
def test_unbounded_and_huge_action_spaces(kind):
    space = Dict(push=Box(-np.inf, np.inf, (1,)), many=MultiDiscrete([9] * 6))
    action = {"push": np.full((4, 1), 2.0), "many": np.tile(np.arange(6), (4, 1))}
    rows = {"obs": np.zeros((4, 1)), "next_obs": np.zeros((4, 1)), "reward": np.ones(4)}
    flags = {"terminated": np.ones(4), "truncated": np.zeros(4)}

    def data():
        trajectory = up.Trajectory(action=action, **rows, **flags)
        return up.Dataset.read(trajectory, observation_space=logs.LINE, action_space=space)

    chosen = trained(kind(**SMALL), data(), 500).policy.act(ZERO)
    assert (chosen["push"][0], *chosen["many"]) == approx((2, *range(6)), abs=0.05)
    action["push"] *= 1_000
    with pytest.raises(up.UpslopeError, match="no bounds to scale it by"):
        trained(kind(**SMALL), data())


@pytest.mark.integration
def test_memory_reaches_further_back_than_a_window():
    """The cue is 20 steps before the end, and a window with its burn-in spans 6."""
    cues = np.arange(16) % 2
    obs = (2 * cues[:, None] - 1.0) * (np.arange(21) == 0)
    ends = np.tile(np.arange(20) == 19, 16)
    data = log(obs[:, :-1].ravel(), cues.repeat(20), 0, ends, obs[:, 1:].ravel())
    memory = {"memory": "gru", "memory_size": 8, "memory_steps": 4, "burn_in_steps": 2}
    run = trained(up.BC(**SMALL | {"batch_size": 32}, **WHOLE, **memory), data, 1_500)
    for cue in 0, 1:
        run.policy.reset()
        assert [run.policy.act([x]) for x in obs[cue, :-1]] == [cue] * 20
    assert run.history[-1]["loss/policy"] < 0.05


def test_episodes_are_held_out_whole():
    steps = contents_of(Corridor(CORRIDOR_ACTIONS[0]).log()).steps
    training, held_out = split_by_episode(steps, 0.2)
    episode = steps.first.cumsum()
    assert not {*episode[training]} & {*episode[held_out]}
    assert steps.acted[held_out].sum() / steps.acted.sum() == approx(0.2, abs=0.04)


def test_bc_stops_on_held_out_episodes_with_its_best_weights():
    generator, space = np.random.default_rng(0), Box(-9, 9, (8,))
    obs, action = generator.normal(size=(60, 8)), generator.integers(0, 2, 60)
    data = log(obs, action, 0, True, obs, obs_space=space)
    run = trained(up.BC(**SMALL, validation_share=0.3, patience_steps=200), data, 5_000)
    losses = [row["validation/loss"] for row in run.history]
    assert run.steps < 600
    held = split_by_episode(contents_of(data).steps, 0.3)[1][::2] // 2
    kept = -np.mean([run.policy.log_prob(obs[i], action[i]) for i in held])
    assert kept == approx(min(losses), rel=0.02)
    assert kept < losses[-1] / 1.2


def test_dqfds_margin():
    assert [large_margin_loss(Q, jnp.int32(a), ALL, 0.8) for a in (1, 2)] == approx([1.8, 0])
    assert large_margin_loss(Q, jnp.int32(1), jnp.array([True, True, False]), 0.8) == 0


def test_cqls_penalty_and_bcqs_choice():
    penalty, gradient = jax.value_and_grad(conservative_penalty)(Q, jnp.int32(0), ALL)
    assert [penalty, *gradient] == approx([2.4076, -0.91, 0.2447, 0.6652], abs=1e-4)
    assert DiscreteCQL(threshold=0.3).choose(Q, jnp.array([0.6, 0.3, 0.1])) == 1


@pytest.mark.parametrize(("alpha", "values"), [(1, [0.1962, -0.7655]), (0.1, [0.0564, 0.4926])])
def test_cql_on_one_step(alpha, values):
    data = one_step([0] * 9 + [1], [0] * 9 + [1])
    policy = trained(DiscreteCQL(**SMALL, alpha=alpha), data, 1_500).policy
    assert policy.q_values(ZERO) == approx(values, abs=0.02)


def test_rebracs_target():
    actions = jnp.array([0.5, 0]), jnp.array([0.1, 0.3])
    assert ReBRAC(critic_penalty=0.1).target(1, 0.99, 10, *actions) == approx(10.87525)


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "mean"), [(2, 0.5), (10, 0.1235)])
def test_td3_with_bc_on_one_step(offset, mean):
    action = np.linspace(-1, 1, 101)
    data = one_step(action[:, None], offset + action, UNIT)
    agent = ReBRAC(**SMALL, actor_penalty=1 / 2.5, critic_penalty=0)
    assert trained(agent, data, 3_000).policy.act(ZERO) == approx([mean], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ReBRAC(actor_penalty=1), DiscreteCQL(alpha=0.01)])
def test_the_examples_meet_the_public_contracts(agent):
    assert len(check_agent(agent.changed(hidden=(16,), batch_size=32, learning_rate=3e-3))) == 6
