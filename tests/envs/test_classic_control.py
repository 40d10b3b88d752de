"""Each JAX port against Gymnasium, step for step."""

import dataclasses

import gymnasium as gym
import jax
import numpy as np
import pytest
from scipy import stats

from upslope.envs.classic_control import JAX_PORTS, State
from upslope.envs.spec import has_jax_port, resolve


def pumping(env_id, env, obs):
    """A policy that reaches the goals, the walls and the speed limits, which chance does not."""
    speed = {"CartPole-v1": obs[-1] + obs[-2], "Acrobot-v1": obs[-1]}.get(env_id, obs[-1])
    if isinstance(env.action_space, gym.spaces.Discrete):
        return (env.action_space.n - 1) * int(speed > 0)
    return env.action_space.high * np.sign(speed or 1)


@pytest.mark.parametrize("env_id", JAX_PORTS)
def test_every_step_matches(env_id):
    """Both start each step from Gymnasium's state, since chaos would magnify float32's rounding."""
    port, env = JAX_PORTS[env_id], gym.make(env_id)
    assert (port.observation_space, port.action_space) == (env.observation_space, env.action_space)
    step, key = jax.jit(port.step), jax.random.key(0)
    env.action_space.seed(0)
    endings = set()
    for episode in range(8):
        obs, _ = env.reset(seed=episode)
        time, ended = np.int32(0), False
        while not ended:
            action = pumping(env_id, env, obs) if episode % 2 else env.action_space.sample()
            state = State(np.array(env.unwrapped.state, np.float32), time)
            obs, reward, terminated, truncated, _ = env.step(action)
            state, *ours, _ = step(key, state, np.asarray(action))
            np.testing.assert_allclose(ours[0], obs, rtol=1e-4, atol=1e-4 * port_scale(env_id))
            assert ours[1] == pytest.approx(reward, abs=1e-3)
            assert (ours[2], ours[3]) == (terminated, truncated)
            time, ended = state.time, terminated or truncated
        endings.add(bool(terminated))
    assert endings == ({False} if env_id == "Pendulum-v1" else {False, True})


def port_scale(env_id):
    return 0.01 if "MountainCar" in env_id else 1


@pytest.mark.parametrize("env_id", JAX_PORTS)
def test_free_running_ports_stay_together(env_id):
    port, env = JAX_PORTS[env_id], gym.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    state, step = State(np.array(env.unwrapped.state, np.float32), np.int32(0)), jax.jit(port.step)
    for _ in range(9):
        action = env.action_space.sample()
        state, obs, *_ = step(jax.random.key(0), state, np.asarray(action))
        np.testing.assert_allclose(obs, env.step(action)[0], atol=1e-4)


@pytest.mark.parametrize("env_id", ["MountainCar-v0", "MountainCarContinuous-v0"])
def test_the_left_wall_stops_the_car(env_id):
    action = np.zeros(JAX_PORTS[env_id].action_space.shape, np.int32)
    _, obs, *_ = JAX_PORTS[env_id].step(None, State(np.float32([-1.19, -0.05]), 0), action)
    assert obs.tolist() == pytest.approx([-1.2, 0])


@pytest.mark.parametrize("env_id", JAX_PORTS)
def test_starts_have_the_same_distribution(env_id):
    env = gym.make(env_id)
    theirs = np.array([env.reset(seed=seed)[0] for seed in range(1_000)])
    ours = resolve(env_id, None, True).open(1_000).reset(0).obs
    for column, other in zip(ours.T, theirs.T, strict=True):
        assert stats.ks_2samp(column, other).pvalue > 0.001


@pytest.mark.parametrize(
    "change",
    [
        {"max_episode_steps": 100},
        {"kwargs": {"sutton_barto_reward": True}},
        {"entry_point": "tests.support.probes:Constant"},
    ],
)
def test_a_port_stands_in_only_for_gymnasiums_own_registration(change, monkeypatch):
    assert has_jax_port("CartPole-v1")
    changed = dataclasses.replace(gym.spec("CartPole-v1"), **change)
    monkeypatch.setitem(gym.registry, "CartPole-v1", changed)
    assert resolve("CartPole-v1", None, None).compiled is None


@pytest.mark.parametrize(
    ("env_id", "name", "value"),
    [("Acrobot-v1", "dt", 0.1), ("CartPole-v1", "__init__", lambda self: None)],
)
def test_a_monkeypatch_rules_the_port_out(env_id, name, value, monkeypatch):
    kind = type(gym.make(env_id).unwrapped)
    gym.make_vec(env_id, vectorization_mode="sync").close()
    assert has_jax_port(env_id)
    monkeypatch.setattr(kind, name, value)
    assert not has_jax_port(env_id)


def test_arguments_rule_the_port_out():
    assert resolve("Pendulum-v1", {"g": 3.0}, None).compiled is None
