"""What every agent promises. An agent joins by adding a line to `CONTRACTS`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.learning.minibatches import cut_windows
from upslope.registry import AGENTS, ONLINE_AGENTS, build
from upslope.testing import check_agent


def value_at(learned, obs):
    """What an agent, or a team's last member, makes of an observation and its greedy action."""
    agent, model = build(learned.settings.member, learned.agent.spaces), learned.state.model
    if learned.settings.member is not learned.settings:
        model = model._replace(params=jax.tree.map(lambda x: x[-1], model.params))
    timestep = drive.timestep_of(agent.spaces, np.array([[obs]], np.float32))

    @jax.jit
    def value(model):
        actor, carry = agent.actor, agent.actor.init_carry(1)
        net = actor.net(model, drive.hyperparameters(learned.settings))
        action, _, _ = actor.act(actor.snapshot(model), carry, timestep, drive.key(), explore=False)
        step = dataclasses.replace(actor.encode(net, carry, timestep)[0], action=action)
        return net.unscale_value(net.value(step))[0]

    return float(value(model))


def replayed_log_probs(agent, model, rollouts, hyperparameters):
    """The learner's log-probabilities and the recorded ones, in the windows that it trains on."""
    net, batch, _ = agent.prepare_rollout(model, rollouts[-1], hyperparameters, drive.key())
    return batch.weight * net.policy(batch).log_prob(batch.action), batch.weight * batch.log_prob


def acting_features(agent, net, rollout):
    """What the encoder gave while acting, made again one step at a time."""

    def step(carry, row):
        seen, memory = agent.actor.encode(net, carry, row[0])
        after = agent.actor.encoder.next_carry(seen.inputs, memory, row[1])
        return after._replace(state=carry.state), seen.encoded["encoder"]

    return jax.lax.scan(step, rollout.carry, (rollout.timestep, rollout.action))[1]


def windowed_features(agent, model, rollouts, hyperparameters):
    """With the statistics that acted, which these agents update before they learn."""
    net = agent.actor.net(model, hyperparameters)
    whole = agent.rollout_batch(rollouts[-1]).add(acted=acting_features(agent, net, rollouts[-1]))
    batch = cut_windows(net, whole, agent.agent.window_steps)
    return batch.weight[..., None] * net.features(batch), batch.weight[..., None] * batch.acted


def stored_features(agent, model, rollouts, hyperparameters):
    """At the first row of the windows that start at each of the last transitions."""
    net, replay = agent.actor.net(model, hyperparameters), agent.init_replay()
    for rollout in rollouts:
        replay, indices = agent.replay.add(net, replay, rollout)
    features = net.features(agent.replay.prepared_at(net, replay, indices, drive.key())[1])[0]
    return features, acting_features(agent, net, rollouts[-1]).reshape(features.shape)


class Contract(NamedTuple):
    kind: type
    replay: Callable = replayed_log_probs
    actions: str = "any"
    plain_values: Mapping = {}
    """Settings under which values are plain discounted returns, soon reached."""
    team: bool = False
    steady: Mapping = {}
    """Settings under which runners can be compared: no tied options, and batches that divide."""

    def settings(self, **changes):
        """A team of two takes no memory, so it stacks frames instead."""
        if self.kind is up.A3C and changes.get("num_envs") == 1:
            changes["gradient_workers"] = 1
        if not self.team:
            return drive.small(self.kind, **changes)
        changes |= {"frame_stack": 2} if changes.pop("memory", None) else {}
        return up.DiCE(
            drive.small(self.kind, **{**changes, "num_envs": 2 * changes.get("num_envs", 2)}), 2
        )

    def for_values(self, **changes):
        return self.settings(gamma=0.9, **{**self.plain_values, **changes})

    def env(self, probe):
        return probes.fitted(probe, self.actions)


FAST = {"learning_rate": up.Linear(0.2, 0)}
OFTEN, AT_RANDOM = {**FAST, "rollout_steps": 2}, {"epsilon": 1}
COLD = {**FAST, "initial_temperature": 1e-6, "temperature_learning_rate": 0}
CONTRACTS = {
    "ppo": Contract(up.PPO),
    "trpo": Contract(up.TRPO),
    "a2c": Contract(up.A2C),
    "impala": Contract(up.IMPALA),
    "a3c": Contract(up.A3C, steady={"num_envs": 8, "gradient_workers": 2}),
    "dqn": Contract(up.DQN, stored_features, "choices", FAST),
    "pqn": Contract(up.PQN, windowed_features, "choices", FAST),
    "ddpg": Contract(up.DDPG, stored_features, "boxes", FAST),
    "td3": Contract(up.TD3, stored_features, "boxes", FAST),
    "sac": Contract(up.SAC, stored_features, "boxes", COLD),
    "discrete sac": Contract(up.SAC, stored_features, "choices", COLD),
    # Batch normalization biases values by about 2% at a batch of 16, so CrossQ has its default.
    "crossq": Contract(up.CrossQ, stored_features, "boxes", COLD | {"batch_size": 256}),
    "tqc": Contract(up.TQC, stored_features, "boxes", COLD),
    "simba-v2": Contract(up.SimbaV2, stored_features, "boxes", COLD | {"max_value": 12.0}),
    "dice-ppo": Contract(up.PPO, team=True),
    "dice-sac": Contract(up.SAC, None, "boxes", COLD, team=True),
    "option-critic": Contract(up.OptionCritic, windowed_features, "any", OFTEN, steady=AT_RANDOM),
    "eigenoption-critic": Contract(
        up.EigenoptionCritic, windowed_features, "choices", OFTEN, steady=AT_RANDOM
    ),
}
OFFLINE = {"bc": 5, "iql": 6}
"""How many of the public contracts each has. BC has no values."""
PROBE_STEPS = 20_000


@pytest.fixture(params=drive.quick_only(CONTRACTS, "ppo", "trpo", "dqn", "pqn", "sac"))
def anyone(request):
    return CONTRACTS[request.param]


@pytest.fixture(params=drive.quick_only(CONTRACTS, "ppo", "dqn"))
def contract(request):
    """`make test` takes one agent of each feed through these, and `make test-slow` the rest."""
    return CONTRACTS[request.param]


def test_every_agent_has_joined():
    assert {contract.settings().name for contract in CONTRACTS.values()} == set(ONLINE_AGENTS)
    assert AGENTS.keys() - ONLINE_AGENTS.keys() == OFFLINE.keys()


@pytest.mark.agents
@pytest.mark.parametrize("name", ONLINE_AGENTS)
def test_every_agent_meets_the_public_contracts(name):
    agent = CONTRACTS[name].settings(learning_rate=up.Linear(5e-3, 5e-4))
    assert len(check_agent(agent, steps=8_000)) == 6


@pytest.mark.agents
@pytest.mark.parametrize("name", OFFLINE)
def test_every_offline_agent_meets_the_public_contracts(name):
    agent = AGENTS[name].changed(hidden=(16,), batch_size=32, learning_rate=up.Linear(5e-3, 5e-4))
    assert len(check_agent(agent)) == OFFLINE[name]


def vector(mode, env):
    return SyncVectorEnv([env] * 4, autoreset_mode=mode)


def wrapped(env):
    return gym.vector.VectorWrapper(vector(AutoresetMode.NEXT_STEP, env))


ADAPTERS = {
    "compiled": (probes.JaxConstant, lambda env: env(), {}),
    "in process": (probes.Constant, lambda env: env(), {}),
    "workers": (probes.Constant, lambda env: env(), {"env_workers": 2}),
    **{mode.name: (probes.Constant, partial(vector, mode), {}) for mode in AutoresetMode},
    "wrapped": (probes.Constant, wrapped, {}),
}


@pytest.mark.parametrize("adapter", drive.quick_only(ADAPTERS, "compiled", "NEXT_STEP"))
def test_values_bootstrap_through_a_time_limit(contract, adapter):
    probe, adapt, options = ADAPTERS[adapter]
    env = partial(adapt, contract.env(probe))
    learned = drive.learned(contract.for_values(), env, 8_000, **options)
    assert value_at(learned, 0) == pytest.approx(10, rel=0.03)


@pytest.mark.integration
def test_values_reach_the_same_level_by_gradient_alone(contract):
    settings = contract.for_values(scale_rewards=False, **FAST)
    learned = drive.learned(settings, contract.env(probes.Constant), PROBE_STEPS)
    assert value_at(learned, 0) == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize(
    ("env", "ending"),
    [
        (probes.Counter, ("terminated",)),
        (probes.Counter, ("terminated", "truncated")),
        (probes.JaxCounter, ("terminated", "truncated")),
    ],
)
def test_values_are_discounted_and_stop_at_a_termination(contract, env, ending):
    settings = contract.for_values(learning_rate=up.Linear(1e-2, 0))
    learned = drive.learned(settings, partial(contract.env(env), 3, ending), PROBE_STEPS)
    values = [value_at(learned, time) for time in range(3)]
    assert values == pytest.approx([2.71, 1.9, 1.0], abs=0.05)


@pytest.mark.integration
def test_the_action_follows_the_observation(anyone):
    run = drive.train(anyone.settings(gamma=0.5), anyone.env(probes.Lottery), steps=PROBE_STEPS)
    assert [run.policy.act([x]) > 0 for x in (-2, -0.5, 0.5, 2)] == [False, False, True, True]


@pytest.mark.parametrize("env", ["CartPole-v1", probes.Lottery])
@pytest.mark.exact
def test_a_seed_decides_the_run(contract, env):
    settings, env = contract.settings(), contract.env(env)
    together = drive.train(settings, env, seed=3, seeds=3)
    for index, policy in enumerate(together.policies):
        alone = drive.train(settings, env, seed=3 + index)
        assert drive.same_weights(alone.policy, policy)
        rows = [row for row in together.history if row["seed"] == 3 + index]
        assert drive.untimed(rows) == drive.untimed(alone.history)
    assert not drive.same_weights(*together.policies[:2])


@pytest.mark.parametrize("env", ["CartPole-v1", probes.Lottery])
def test_evaluating_and_saving_do_not_disturb_training(contract, env, tmp_path):
    env = contract.env(env)
    plain = drive.train(contract.settings(), env, steps=1_000)
    watched = drive.train(
        contract.settings(), env, steps=1_000, eval_every=300, checkpoint_every=200, out=tmp_path
    )
    assert drive.same_weights(plain.policy, watched.policy)


@pytest.mark.integration
@pytest.mark.parametrize("compiled", [True, False])
def test_each_program_is_traced_once(contract, compiled, tmp_path, monkeypatch):
    settings = contract.settings(hidden=(5 + compiled,))  # No other test has traced this shape.
    env = contract.env("CartPole-v1")
    agent = build(settings.resolved(None), resolve(env, None, None).spaces)
    traces = []

    def count(owner, method):
        original = getattr(type(owner), method)

        def counted(*args, **kwargs):
            traces.append(method)
            return original(*args, **kwargs)

        monkeypatch.setattr(type(owner), method, counted)

    monkeypatch.setattr("upslope.runners.compiled._PROFILE_AFTER_SECONDS", np.inf)
    count(agent, "learn")
    count(agent.actor, "act")
    drive.train(settings, env, compiled=compiled, steps=1_000, seeds=2, out=tmp_path)
    once = ["act", "learn"]
    assert sorted(traces) == once

    drive.resume(tmp_path, steps=1_500)
    other_numbers = contract.settings(hidden=settings.member.hidden, learning_rate=0.01, gamma=0.5)
    drive.train(other_numbers, env, compiled=compiled, steps=77, seed=9)
    assert sorted(traces) == once


@pytest.mark.integration
def test_a_saved_policy_acts_the_same(contract, tmp_path):
    env = contract.env(probes.Track)
    run = drive.train(contract.settings(memory="gru"), env)
    run.policy.save(tmp_path / "policy.safetensors")
    loaded = up.load(tmp_path / "policy.safetensors")
    assert loaded.agent == run.policy.agent
    for sample in (False, True):
        actions = [drive.play(policy, env(), sample) for policy in (run.policy, loaded)]
        drive.assert_trees_close(*actions)


@pytest.mark.integration
def test_a_stopped_run_resumes_to_the_same_weights(contract, tmp_path):
    settings = contract.settings(memory="lstm", learning_rate=up.Linear(1e-3, 0))
    env = contract.env(probes.CueAndRecall)()
    whole = drive.train(settings, env, steps=640)
    drive.train(settings, env, steps=640, out=tmp_path, callback=lambda row: row["steps"] >= 320)
    resumed = drive.resume(tmp_path, env=env)
    assert drive.same_weights(whole.policy, resumed.policy)
    assert drive.untimed(whole.history) == drive.untimed(resumed.history)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"memory": "gru", "see_last_action": True, "see_last_reward": True, "frame_stack": 3},
        {"memory": "lstm", "memory_steps": 6, "see_last_action": True},
    ],
    ids=["plain", "gru on stacked frames", "lstm in padded windows"],
)
def test_learning_sees_what_acting_saw(contract, changes):
    """Log-probabilities where the agent records them, and otherwise the encoder's features."""
    if contract.team:
        pytest.skip("A team has no memory, and test_dice.py checks its ratios.")
    settings = contract.settings(**changes)
    source, hyperparameters = (
        resolve(contract.env(probes.Track), None, None),
        drive.hyperparameters(settings),
    )
    agent, state = drive.fresh(settings, source.spaces)
    (warm_up,) = drive.rollouts(agent, state, source, 1)
    observe = jax.jit(
        lambda x: agent.observe(agent.actor.net(x, hyperparameters), warm_up, drive.key()).net.model
    )
    state = state._replace(model=observe(state.model))
    replay = jax.jit(
        lambda rollouts: contract.replay(agent, state.model, rollouts, hyperparameters)
    )
    for before, rollout in pairwise(drive.rollouts(agent, state, source, 4)):
        assert rollout.first[1:].any()
        replayed, recorded = replay([before, rollout])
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
    run = drive.train(contract.settings(**shape), contract.env(probes.Constant), steps=130)
    assert all(np.isfinite(x).all() for x in drive.weights(run.policy))
    assert all(np.isfinite(list(row.values())).all() for row in run.history)


@pytest.mark.integration
def test_every_kind_of_space_with_masks_and_memory(contract, tmp_path):
    settings = contract.settings(memory="lstm", see_last_action=True, see_last_reward=True)
    env = contract.env(probes.Everything)
    run = drive.train(settings, env, out=tmp_path, env_workers=0)
    loaded = up.load(tmp_path)
    assert loaded.action_space == env().action_space
    drive.assert_trees_close(*(drive.play(x, env(), True) for x in (run.policy, loaded)))


@pytest.mark.integration
@pytest.mark.exact
def test_both_collectors_give_the_same_weights_and_metrics(contract):
    settings = contract.settings(memory="gru", **contract.steady)
    host, compiled = (
        drive.train(settings, contract.env(x)) for x in (probes.Track, probes.JaxTrack)
    )
    assert (host.compiled, compiled.compiled) == (False, True)
    drive.assert_trees_close(drive.weights(compiled.policy), drive.weights(host.policy), 1e-4)
    assert "info/place" in host.history[0]
    for ours, theirs in zip(*map(drive.untimed, (compiled.history, host.history)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.integration
@pytest.mark.skipif(jax.local_device_count() < 4, reason="An accelerator has no spare devices.")
def test_one_device_and_four_agree(contract):
    settings = contract.settings(
        memory="gru", minibatch_size=64, learning_rate=1e-4, **contract.steady
    )
    env = contract.env(probes.JaxTrack)
    one, four = (drive.train(settings, env, steps=128, runner=up.Devices(n)) for n in (1, 4))
    drive.assert_trees_close(drive.weights(four.policy), drive.weights(one.policy), 1e-4)
    assert drive.untimed(four.history)[-1] == pytest.approx(
        drive.untimed(one.history)[-1], rel=1e-2, abs=1e-3
    )


@pytest.mark.integration
def test_a_learner_learns_and_goes_on_exactly_from_its_file(contract, tmp_path):
    env = contract.env(probes.Lottery)()
    settings = contract.settings(num_envs=1, rollout_steps=32, gamma=0.5, learning_rate=5e-3)
    learner = up.Learner(settings, env.observation_space, env.action_space, steps=4_000)
    if contract.team:
        env = SyncVectorEnv([type(env)] * 2, autoreset_mode=AutoresetMode.DISABLED)

    def go_on(learner, steps):
        obs, _ = env.reset(seed=steps)
        for _ in range(steps):
            obs, *step_result, _ = env.step(learner.act(obs))
            learner.observe(obs, *step_result)
            learner.update()
            obs = env.reset()[0] if np.any(step_result[1:]) else obs
        return learner.policy

    policy = go_on(learner, 4_005)
    assert [policy.act([x]) > 0 for x in (-1.5, 1.5)] == [False, True]
    learner.save(tmp_path / "learner.safetensors")
    loaded = up.Learner.load(tmp_path / "learner.safetensors")
    assert drive.same_weights(go_on(learner, 100), go_on(loaded, 100))
    assert not drive.same_weights(policy, loaded.policy)
