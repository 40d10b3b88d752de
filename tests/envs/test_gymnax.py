"""Against the real gymnax, in an environment of its own: `make test-gymnax`."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope.envs.spec import resolve

pytestmark = pytest.mark.gymnax


@pytest.fixture(autouse=True)
def gymnax():
    with jax.numpy_rank_promotion("allow"):
        yield importlib.import_module("gymnax")


def test_a_time_limit_keeps_the_true_successor(gymnax):
    env, params = gymnax.make("MountainCar-v0")
    source = resolve((env, params.replace(max_steps_in_episode=4)), None, None)
    (rows,) = drive.rollouts(*drive.fresh(drive.small(), source.spaces), source, 1)
    assert rows.truncated[:, 0].tolist() == [False, False, False, True] * 4
    assert not rows.terminated.any()
    position, speed = np.moveaxis(rows.next_obs, -1, 0)
    np.testing.assert_allclose(position, rows.obs[..., 0] + speed, atol=1e-6)
    assert speed.all()
    assert not rows.obs[rows.first][:, 1].any()


def test_wrappers_apply(gymnax):
    class Doubled:
        def __init__(self, env):
            self.env = env

        def __getattr__(self, name):
            return getattr(self.env, name)

        def step(self, *args):
            obs, state, reward, *rest = self.env.step(*args)
            return obs, state, jnp.multiply(2, reward), *rest

    row = drive.train(drive.small(), Doubled(gymnax.make("CartPole-v1")[0])).history[-1]
    assert row["episode/return"] == 2 * row["episode/length"]


def test_a_policy_learned_there_solves_gymnasiums_cartpole():
    run = drive.train("ppo", "gymnax/CartPole-v1", steps=100_000, seeds=3)
    assert run.compiled
    assert all(up.evaluate(x, "CartPole-v1", episodes=20).mean >= 475 for x in run.policies)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "Pendulum-v1", "MemoryChain-bsuite"])
def test_other_spaces_train_and_evaluate(name, tmp_path):
    drive.train(drive.small(), f"gymnax/{name}", out=tmp_path)
    policy = drive.resume(tmp_path, steps=512).policy
    assert np.isfinite(up.evaluate(policy, f"gymnax/{name}", episodes=4).mean)


@pytest.mark.slow
@pytest.mark.learning
def test_pqn_learns_breakout_from_pixels():
    """Its control is the first rollout, in which every action is random."""
    run = drive.train("pqn", "gymnax/Breakout-MinAtar", steps=5_000_000 - 4_096, seeds=2)
    results = [up.evaluate(x, "gymnax/Breakout-MinAtar").mean for x in run.policies]
    print(f"Breakout after {run.steps:,} steps: {results}")
    assert run.history[0]["episode/return"] < 1
    assert min(results) >= 20


@pytest.mark.parametrize("is_thorough", [False, True])
def test_a_wrapper_that_changes_observations_applies_or_is_refused(gymnax, is_thorough):
    class Shifted(importlib.import_module("gymnax.wrappers.purerl").GymnaxWrapper):
        def reset(self, *args):
            obs, state = self._env.reset(*args)
            return obs + 100, state

        def step(self, *args):
            obs, *rest, info = self._env.step(*args)
            final = {"final_observation": info["final_observation"] + 100} if is_thorough else {}
            return obs + 100, *rest, info | final

    env = Shifted(gymnax.make("CartPole-v1")[0])
    if not is_thorough:
        with pytest.raises(up.UpslopeError, match=r"Shifted changes .*final_observation"):
            resolve(env, None, None)
        return
    source = resolve(env, None, None)
    (rows,) = drive.rollouts(*drive.fresh(drive.small(), source.spaces), source, 1)
    assert min(rows.obs.min(), rows.next_obs.min()) > 90
