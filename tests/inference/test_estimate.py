import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete

import upslope as up
from tests.support import drive, logs
from upslope.data.dataset import contents_of
from upslope.data.fitting import fit
from upslope.inference.along_data import actions_along
from upslope.inference.estimate import ImportanceSampling, _importance_sampling
from upslope.inference.policy import parts_of
from upslope.learning.fitted_q import MEMBERS, FittedQ

pytestmark = pytest.mark.filterwarnings("error::upslope.UpslopeWarning")


def endless(action):
    """A constant observation, a reward that is the action, and a time limit after each step."""
    return logs.log(0.0, action, action, False, 0.0, Discrete(3), truncated=np.ones(len(action)))


@pytest.mark.integration
def test_the_value_runs_through_time_limits_under_any_log_with_both_actions():
    choices = itertools.cycle([1] * 6 + [0] * 2)
    action = np.random.default_rng(0).permutation(np.arange(2_000) % 5 == 0).astype(int)
    found = up.evaluate(lambda _: next(choices), endless(action), gamma=0.9)
    assert found.mean == pytest.approx(7.5, abs=0.25)
    assert found.interval[0] < 7.5 < found.interval[1] < found.interval[0] + 2
    assert found.logged_mean == pytest.approx(2, abs=0.1)
    assert "keeps to what the log covers" in str(found)


@pytest.mark.integration
def test_fitted_q_has_the_exact_value_of_each_action():
    data = endless((np.arange(2_000) % 5 == 0).astype(int))
    spaces, steps, _ = contents_of(data)
    policy = np.zeros(len(steps.acted), np.int32)
    policy[steps.acted] = np.arange(2_000) // 5 % 4 > 0  # 1 in three of four, after either action.
    weights = np.ones((len(policy), MEMBERS), np.float32)
    extras = {"policy_action": policy, "next_policy_action": policy, "bootstrap_weights": weights}
    agent = FittedQ(gamma=0.9, most_reward=1).resolved(None)
    learner, net, state = fit(agent, spaces, steps._replace(extras=extras), 3_000, 0)
    ring = learner.replay.buffer.ring
    batch = learner.replay.batch(net, ring.windows(state.replay.slots, jnp.zeros(2, jnp.int32)))
    q = net.agent.estimates(net, batch, jnp.array([[0, 1]]))[0, :, :MEMBERS].mean(axis=-1)
    assert q.tolist() == pytest.approx([6.75, 7.75], abs=0.1)


@pytest.mark.slow
def test_a_policy_that_leaves_the_log_is_named():
    with pytest.warns(up.UpslopeWarning, match="leaves what the log covers: in 100%"):
        found = up.evaluate(lambda _: 2, endless(np.arange(2_000) % 2), gamma=0.9)
    assert not found.is_covered


def test_importance_sampling():
    found = ImportanceSampling.of(np.array([2, 0.5, 1.5]), np.array([1, 0, 4]))
    assert found == pytest.approx((2.6667, 2, 2.4615), abs=1e-4)


@pytest.mark.slow
def test_logged_probabilities_give_importance_sampling_and_terminations_end_values():
    action = np.array([0] * 36 + [1] * 4)
    data = logs.one_step(action, 3.0 * action, log_prob=np.log(np.where(action, 0.1, 0.9)))
    with pytest.warns(up.UpslopeWarning, match="rests on about 4 episodes"):
        found = up.evaluate(lambda _: 1, data)
    assert (found.mean, *found.importance_sampling) == pytest.approx((3, 3, 3, 4), rel=0.01)
    assert found.logged_mean == pytest.approx(0.3, abs=0.03)


@pytest.mark.integration
def test_a_policys_memory_follows_the_log():
    generator = np.random.default_rng(0)
    obs, action = generator.normal(size=41), generator.uniform(-1, 1, (40, 1))
    data = logs.log(obs[:-1], action, 0, np.arange(40) % 10 == 9, obs[1:], logs.UNIT)
    agent = up.BC(**logs.SMALL | {"batch_size": 8}, memory="gru", memory_size=4, frame_stack=2)
    policy, expected = drive.train(agent, data, steps=50).policy, []
    for episode in obs[:-1].reshape(4, 10):
        policy.reset()
        expected.append([policy.act([x])[0] for x in episode])
    found = actions_along(parts_of(policy), data).reshape(4, 11)[:, :10]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found.std() > 0.01


@pytest.mark.parametrize(
    ("options", "message"), [({"gamma": 1}, "gamma below 1"), ({"episodes": 5}, "not played")]
)
def test_what_does_not_apply_is_refused(options, message):
    with pytest.raises(up.UpslopeError, match=message):
        up.evaluate(lambda _: 0, logs.one_step([0, 1]), **options)


@pytest.mark.slow
def test_the_gap_between_two_logged_values_is_not_covered():
    data = logs.one_step([[0.9], [-0.9]] * 50, 0.81, logs.UNIT)
    assert up.evaluate(lambda _: [0.88], data).is_covered
    with pytest.warns(up.UpslopeWarning, match="leaves what the log covers"):
        up.evaluate(lambda _: [0.0], data)


@pytest.mark.slow
def test_the_critics_read_what_the_policy_ignores_and_weights_use_its_probabilities():
    generator = np.random.default_rng(0)
    hint = generator.integers(2, size=2_000)
    agrees = generator.random(2_000) < 0.8
    table = pd.DataFrame({"x": 0, "hint": hint, "a": hint ^ ~agrees, "paid": agrees, "done": 1})
    table["chance"] = np.where(agrees, 0.8, 0.2)
    columns = {"obs": {"x": "x", "hint": "hint"}, "action": "a", "reward": "paid"}
    data = up.Dataset.read(
        table, action_space=logs.TWO, terminated="done", probability="chance", **columns
    )
    policy = drive.train(up.BC(**logs.SMALL, ignore=["hint"]), data).policy
    found = up.evaluate(policy, data, sample=True)
    assert (found.mean, found.importance_sampling.weighted) == pytest.approx((0.5, 0.5), abs=0.04)
    assert found.importance_sampling.effective_size == pytest.approx(2_000 / 1.5625, rel=0.06)


def test_importance_sampling_counts_a_last_row_that_is_no_transition():
    table = pd.DataFrame({"e": [0, 0, 1, 1], "a": [1, 1, 1, 0], "r": [0, 1, 0, 5], "p": 0.5})
    columns = {"obs": "e", "action": "a", "reward": "r", "episode": "e", "probability": "p"}
    data = up.Dataset.read(table, action_space=logs.TWO, ends="truncated", **columns)
    assert _importance_sampling(data, np.ones(4), None) == (2, 1, 1)
