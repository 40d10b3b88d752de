"""What every agent promises. An agent joins by adding a line to `CONTRACTS`."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import upslope as up
from tests.support import drive, probes
from upslope.agents.registry import AGENTS, build
from upslope.envs.source import resolve
from upslope.learning.epochs import cut_windows


def critic_value(learned, obs):
    algorithm, (params, scales) = learned.agent.actor, learned.state.model
    view = drive.view_of(learned.agent.spaces, np.array([[obs]], np.float32))
    carry = algorithm.init_carry(1)
    senses = algorithm.encoder.sense(view, carry)
    features, _ = algorithm.encoder.step(params["encoder"], scales.latest, senses, carry.memory)
    value = algorithm.critic(params["critic"], features)[0]
    return float(scales.returns.mean + scales.returns.scale * value)


def replayed_log_probs(agent, state, trajectory, dials):
    """The learner's log-probabilities and the recorded ones, in the windows that it trains on."""
    model = agent.actor.observe(state.model, trajectory)
    model, prepared = agent.actor.prepare(model, trajectory, dials)
    batch = cut_windows(prepared.rows, prepared.memory, agent.window_steps)
    replayed = agent.actor.replay(model.params, model.statistics, batch)[1]
    weight = 1 if batch.weight is None else batch.weight
    return weight * replayed, weight * batch.rows.log_prob


class Contract(NamedTuple):
    settings: Callable
    value: Callable
    replay: Callable


CONTRACTS = {"ppo": Contract(drive.small, critic_value, replayed_log_probs)}
PROBE_STEPS = 20_000


@pytest.fixture(params=CONTRACTS)
def contract(request):
    return CONTRACTS[request.param]


def test_every_agent_has_joined():
    assert CONTRACTS.keys() == AGENTS.keys()


def vector(mode):
    return lambda: SyncVectorEnv([probes.Constant] * 4, autoreset_mode=mode)


ADAPTERS = {
    "compiled": (probes.JaxConstant, {}),
    "in process": (probes.Constant, {}),
    "workers": (probes.Constant, {"env_workers": 2}),
    **{mode.name: (vector(mode), {}) for mode in AutoresetMode},
    "wrapped": (lambda: gym.vector.VectorWrapper(vector(AutoresetMode.NEXT_STEP)()), {}),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_values_bootstrap_through_a_time_limit(contract, adapter):
    env, options = ADAPTERS[adapter]
    learned = drive.learned(contract.settings(gamma=0.9), env, PROBE_STEPS, **options)
    assert contract.value(learned, 0) == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize(
    ("env", "ending"),
    [
        (probes.Counter, ("terminated",)),
        (probes.Counter, ("terminated", "truncated")),
        (probes.JaxCounter, ("terminated", "truncated")),
    ],
)
def test_values_are_discounted_and_stop_at_a_termination(contract, env, ending):
    learned = drive.learned(contract.settings(gamma=0.9), lambda: env(3, ending), PROBE_STEPS)
    values = [contract.value(learned, time) for time in range(3)]
    assert values == pytest.approx([2.71, 1.9, 1.0], abs=0.05)


def test_the_action_follows_the_observation(contract):
    run = drive.train(contract.settings(), probes.Lottery, steps=PROBE_STEPS)
    assert [run.policy.act([x]) for x in (-2, -0.5, 0.5, 2)] == [0, 0, 1, 1]


@pytest.mark.parametrize("env", ["CartPole-v1", probes.Lottery])
@pytest.mark.exact
def test_a_seed_decides_the_run(contract, env):
    settings = contract.settings()
    together = drive.train(settings, env, seed=3, seeds=3)
    for index, policy in enumerate(together.policies):
        alone = drive.train(settings, env, seed=3 + index)
        assert drive.same_weights(alone.policy, policy)
        rows = [row for row in together.history if row["seed"] == 3 + index]
        assert drive.untimed(rows) == drive.untimed(alone.history)
    assert not drive.same_weights(*together.policies[:2])


@pytest.mark.parametrize("env", ["CartPole-v1", probes.Lottery])
def test_evaluating_and_saving_do_not_disturb_training(contract, env, tmp_path):
    plain = drive.train(contract.settings(), env, steps=1_000)
    watched = drive.train(
        contract.settings(), env, steps=1_000, eval_every=300, checkpoint_every=200, out=tmp_path
    )
    assert drive.same_weights(plain.policy, watched.policy)


@pytest.mark.parametrize("compiled", [True, False])
def test_each_program_is_traced_once(contract, compiled, tmp_path, monkeypatch):
    settings = contract.settings(hidden=(5 + compiled,))  # No other test has traced this shape.
    agent = build(settings, resolve("CartPole-v1", None, None).spaces)
    traces = []

    def count(owner, method):
        original = getattr(type(owner), method)

        def counted(*args, **kwargs):
            traces.append(method)
            return original(*args, **kwargs)

        monkeypatch.setattr(type(owner), method, counted)

    count(agent, "learn")
    count(agent.actor, "act")
    drive.train(settings, "CartPole-v1", compiled=compiled, steps=1_000, seeds=2, out=tmp_path)
    once = ["act", "act", "learn"] if compiled else ["act", "learn"]  # The second is for timing.
    assert sorted(traces) == once

    drive.resume(tmp_path, steps=1_500)
    other_numbers = contract.settings(hidden=settings.hidden, learning_rate=0.01, gamma=0.5)
    drive.train(other_numbers, "CartPole-v1", compiled=compiled, steps=77, seed=9)
    assert sorted(traces) == once


def test_a_saved_policy_acts_the_same(contract, tmp_path):
    run = drive.train(contract.settings(memory="gru"), probes.Track)
    run.policy.save(tmp_path / "policy.safetensors")
    loaded = up.load(tmp_path / "policy.safetensors")
    assert loaded.agent == run.policy.agent
    for sample in (False, True):
        actions = [drive.play(policy, probes.Track(), sample) for policy in (run.policy, loaded)]
        drive.assert_trees_close(*actions)


def test_a_stopped_run_resumes_to_the_same_weights(contract, tmp_path):
    settings = contract.settings(memory="lstm", learning_rate=up.Linear(1e-3, 0))
    env = probes.CueAndRecall()
    whole = drive.train(settings, env, steps=640)
    drive.train(settings, env, steps=640, out=tmp_path, callback=lambda row: row["steps"] >= 320)
    resumed = drive.resume(tmp_path, env=env)
    assert drive.same_weights(whole.policy, resumed.policy)
    assert drive.untimed(whole.history) == drive.untimed(resumed.history)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"memory": "gru", "see_last_action": True, "see_last_reward": True},
        {"memory": "lstm", "memory_steps": 6, "see_last_action": True},
    ],
    ids=["plain", "gru", "lstm in padded windows"],
)
def test_replayed_log_probabilities_equal_the_acting_ones(contract, changes):
    settings = contract.settings(**changes)
    source = resolve(probes.Track, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    (warm_up,) = drive.rollouts(agent, state, source, 1)
    state = state._replace(model=jax.jit(agent.actor.observe)(state.model, warm_up))
    replay = jax.jit(lambda rollout: contract.replay(agent, state, rollout, drive.dials(settings)))
    for trajectory in drive.rollouts(agent, state, source, 3):
        assert trajectory.first[1:].any()
        replayed, recorded = replay(trajectory)
        assert recorded.std() > 0.1
        np.testing.assert_allclose(replayed, recorded, atol=2e-5)
    assert not trajectory.first[0].all()


@pytest.mark.parametrize(
    "shape",
    [
        {"num_envs": 1, "rollout_steps": 1},
        {"num_envs": 1, "rollout_steps": 65, "minibatch_size": 64},
    ],
)
def test_degenerate_batches_stay_finite(contract, shape):
    run = drive.train(contract.settings(**shape), probes.Constant, steps=130)
    assert all(np.isfinite(x).all() for x in drive.weights(run.policy))
    assert all(np.isfinite(list(row.values())).all() for row in run.history)
