"""What every agent promises. An agent joins by adding a line to `CONTRACTS`."""

from collections.abc import Callable
from functools import partial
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


def critic_value(learned, obs):
    network, (params, scales) = learned.agent.actor.network, learned.state.model
    view = drive.view_of(learned.agent.spaces, np.array([[obs]], np.float32))
    carry = network.init_carry(1)
    senses = network.encoder.sense(view, carry)
    outputs, _ = jax.jit(network.step)(params, scales.latest, senses, view.mask, carry.memory)
    return float(scales.returns.mean + scales.returns.scale * outputs.value[0])


def replayed_log_probs(agent, state, rollout, dials):
    """The learner's log-probabilities and the recorded ones, in the windows that it trains on."""
    model, _, batch = drive.prepared(
        agent, agent.actor.observe(state.model, rollout), rollout, dials
    )
    policy = agent.actor.replay(model.statistics, model.params, batch).policy
    return batch.weights * policy.log_prob(batch.rows.action), batch.weights * batch.rows.log_prob


class Contract(NamedTuple):
    settings: Callable
    value: Callable
    replay: Callable


CONTRACTS = {
    kind.name: Contract(partial(drive.small, kind), critic_value, replayed_log_probs)
    for kind in (up.PPO, up.TRPO, up.A2C)
}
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
    learned = drive.learned(contract.settings(gamma=0.9), env, 5_000, **options)
    assert contract.value(learned, 0) == pytest.approx(10, rel=0.03)


def test_values_reach_the_same_level_by_gradient_alone(contract):
    settings = contract.settings(gamma=0.9, scale_rewards=False, learning_rate=up.Linear(0.2, 0))
    learned = drive.learned(settings, probes.Constant, PROBE_STEPS)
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
    settings = contract.settings(gamma=0.9, learning_rate=up.Linear(1e-2, 0))
    learned = drive.learned(settings, lambda: env(3, ending), PROBE_STEPS)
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
    for rollout in drive.rollouts(agent, state, source, 3):
        assert rollout.first[1:].any()
        replayed, recorded = replay(rollout)
        assert recorded.std() > 0.1
        np.testing.assert_allclose(replayed, recorded, atol=2e-5)
    assert not rollout.first[0].all()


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


def test_every_kind_of_space_with_masks_and_memory(contract, tmp_path):
    settings = contract.settings(memory="lstm", see_last_action=True, see_last_reward=True)
    run = drive.train(settings, probes.Everything, out=tmp_path, env_workers=0)
    loaded = up.load(tmp_path)
    assert loaded.action_space == probes.Everything().action_space
    drive.assert_trees_close(
        *(drive.play(x, probes.Everything(), True) for x in (run.policy, loaded))
    )


@pytest.mark.exact
def test_both_collectors_give_the_same_weights_and_metrics(contract):
    settings = contract.settings(memory="gru")
    host, compiled = (drive.train(settings, x) for x in (probes.Track, probes.JaxTrack))
    assert (host.compiled, compiled.compiled) == (False, True)
    drive.assert_trees_close(drive.weights(compiled.policy), drive.weights(host.policy), 1e-4)
    assert "info/place" in host.history[0]
    for ours, theirs in zip(*map(drive.untimed, (compiled.history, host.history)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
