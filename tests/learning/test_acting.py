"""Held noise and snapshots. A new policy ignores its input, so its actions show the noise."""

import functools

import jax
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope.envs.spec import resolve

NUM_ENVS, STEPS = 64, 150
DISCRETE, CONTINUOUS = "MountainCar-v0", "Pendulum-v1"


def first_rollout(kind, env, hold, **changes):
    sizes = {"num_envs": NUM_ENVS, "rollout_steps": STEPS, "replay_capacity": None}
    settings = drive.small(kind, noise_hold_steps=hold, **sizes, **changes)
    source = resolve(env, None, None)
    return drive.rollouts(*drive.fresh(settings, source.spaces, shaken=False), source, 1)[0]


@pytest.mark.parametrize("hold", [1, 5])
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.DQN, up.PQN, up.SAC], up.DQN))
def test_a_choice_repeats_as_long_as_its_key_lasts_and_stays_uniform(kind, hold):
    actions = first_rollout(kind, DISCRETE, hold).action
    assert (actions[1:] == actions[:-1]).mean() == pytest.approx(1 - 2 / 3 / hold, abs=0.02)
    assert (actions[:, 1:] == actions[:, :-1]).mean() == pytest.approx(1 / 3, abs=0.04)
    assert np.bincount(actions.ravel()) / actions.size == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize("hold", [1, 5])
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.SAC, up.TD3, up.DDPG], up.PPO))
def test_noise_in_a_box_fades_geometrically_and_keeps_its_std(kind, hold):
    actions = first_rollout(kind, CONTINUOUS, hold).action[..., 0]
    for lag in (1, 4):
        correlation = np.corrcoef(actions[lag:].ravel(), actions[:-lag].ravel())[0, 1]
        assert correlation == pytest.approx((1 - 1 / hold) ** lag, abs=0.05)
    std = up.PPO.initial_std if kind is up.PPO else 3**-0.5  # Warm-up is uniform.
    assert actions.std() == pytest.approx(std, rel=0.06)


@pytest.mark.parametrize("kind", drive.quick_only([up.DDPG, up.TD3, up.SAC], up.DDPG))
def test_past_the_warm_up_holding_leaves_the_std_as_it_was(kind):
    fresh, held = (first_rollout(kind, CONTINUOUS, x, warmup_steps=0).action[50:] for x in (1, 8))
    assert held.std() == pytest.approx(fresh.std(), rel=0.1)
    assert np.diff(held, axis=0).std() < 0.6 * np.diff(fresh, axis=0).std()


@pytest.mark.integration
def test_a_sample_after_a_greedy_start_takes_a_new_key():
    policy = drive.train(drive.small(noise_hold_steps=100_000), CONTINUOUS).policy
    obs, samples = np.zeros(3, np.float32), set()
    for seed in range(3):
        policy.reset(seed=seed)
        policy.act(obs)
        samples.add(policy.act(obs, sample=True).item())
    assert len(samples) == 3


def test_an_episode_starts_with_a_new_key():
    held, first = np.ones((4, 2), np.uint32), np.array([True, False, True, False])
    settings = drive.small(noise_hold_steps=100_000)
    agent, state = drive.fresh(settings, drive.spaces_of(CONTINUOUS), shaken=False)
    timestep = drive.timestep_of(agent.spaces, np.zeros((4, 3), np.float32))._replace(first=first)
    act = jax.jit(functools.partial(agent.actor.act, explore=True))
    carry = agent.actor.init_carry(4)._replace(noise_key=held)
    actions, after, _ = act(agent.snapshot(state), carry, timestep, drive.key())
    assert ((after.noise_key != held).any(axis=1) == first).all()
    assert len(set(actions.ravel().tolist())) == 3  # The two that go on have one key.


@pytest.mark.integration
def test_a_resumed_run_keeps_its_keys(tmp_path):
    agent = drive.small(noise_hold_steps=50)
    whole = drive.train(agent, CONTINUOUS)
    drive.train(agent, CONTINUOUS, out=tmp_path, callback=lambda row: row["steps"] >= 128)
    assert drive.same_weights(drive.resume(tmp_path).policy, whole.policy)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("agent", [up.TD3, up.IMPALA, up.A3C, "dice-ppo", "dice-sac"])
def test_a_policy_samples_with_it_and_exports_without_it(agent, compiled, tmp_path):
    base = {"dice-ppo": up.PPO, "dice-sac": up.SAC}.get(agent)
    settings = drive.small(base or agent, noise_hold_steps=100_000)
    run = drive.train(up.DiCE(settings, 2) if base else settings, CONTINUOUS, compiled=compiled)
    obs = np.zeros(3, np.float32)
    assert len({run.policy.act(obs, sample=True).item() for _ in range(5)}) == 1
    run.policy.reset()
    assert run.policy.act(obs, sample=True) != run.policy.act(obs)
    assert list(up.export(run.policy, tmp_path / "policy.onnx").inputs) == ["obs"]


def test_a_model_made_from_a_snapshot_has_it_as_its_target_and_skips_random_actions():
    settings = drive.small(up.TD3)
    agent, state = drive.fresh(settings, drive.spaces_of(CONTINUOUS))
    snapshot = agent.snapshot(state)
    model = jax.jit(agent.init)(drive.key(1), drive.hyperparameters(settings), snapshot).model
    for params in (model.params, model.params["target"]):
        drive.assert_trees_close({name: params[name] for name in snapshot.params}, snapshot.params)
    assert snapshot.normalizer.is_warming_up
    assert not model.normalizer.is_warming_up
