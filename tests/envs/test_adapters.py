"""The table of adapters, and what any compiled environment can ask for."""

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.envs import jax_vector
from upslope.envs.adapters.table import ADAPTERS
from upslope.envs.spec import resolve


class Foreign:
    def __init__(self, name, level=1):
        self.name, self.level = name, level


@pytest.fixture
def lab():
    def adapt(env):
        return probes.Constant(limit=len(env.name) * env.level)

    up.register_adapter("lab", Foreign, accepts=lambda x: isinstance(x, Foreign), adapt=adapt)
    yield
    del ADAPTERS["lab"]


@pytest.mark.integration
@pytest.mark.usefixtures("lab")
def test_a_users_adapter_takes_ids_objects_and_factories():
    for env, kwargs in (
        ("lab/abc", {"level": 2}),
        (Foreign("abc", 2), None),
        (Foreign, {"name": "sixsix"}),
    ):
        assert up.evaluate(lambda _: 0, env, env_kwargs=kwargs, episodes=1).mean == 6
    run = drive.train(drive.small(), "lab/ab", env_workers=2)
    assert run.history[-1]["episode/return"] == 2


def test_a_missing_suite_or_a_bad_adapter_is_named():
    with pytest.raises(up.UpslopeError, match="pip install jumanji dm-tree"):
        drive.train("ppo", "jumanji/Snake-v1")
    with pytest.raises(up.UpslopeError, match="one word"):
        up.register_adapter("lab/", Foreign)
    with pytest.raises(up.UpslopeError, match="together"):
        up.register_adapter("lab", Foreign, adapt=Foreign)
    with pytest.raises(up.UpslopeError, match=r"isinstance\(x, Foreign\)"):
        up.register_adapter("lab", Foreign, accepts=Foreign, adapt=Foreign)
    with pytest.raises(up.UpslopeError, match=r"envpool, gymnax, .* up\.register_adapter"):
        drive.train("ppo", "lab/abc")


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize(
    ("accepts", "adapt", "words"),
    [
        (lambda x: x.is_mine, str, "adapter lab's accepts raised AttributeError"),
        (lambda _: True, lambda x: x.size, "adapter lab raised AttributeError"),
        (
            lambda _: True,
            lambda _: None,
            "adapter lab must return an environment.* not None",
        ),
    ],
)
def test_a_mistake_in_an_adapter_names_it(accepts, adapt, words):
    up.register_adapter("lab", Foreign, accepts=accepts, adapt=adapt)
    with pytest.raises(up.UpslopeError, match=words):
        resolve(Foreign("abc"), None, None)


def test_an_environment_may_name_one_critic_only_key_as_text():
    class One(Dear):
        critic_only = "coin"

    assert resolve(One, None, None).critic_only == ["coin"]


class Dear(up.JaxEnv):
    """Each episode draws a hidden coin among many, and lasts for a random time."""

    observation_space = spaces.Dict(level=spaces.Box(0, 1e3, (1,)), coin=spaces.Box(0, 1, (1,)))
    action_space, critic_only = spaces.Discrete(2), ("coin",)

    def __init__(self):
        self.resets = []

    def reset(self, key, level=0.0):
        coin = jax.random.uniform(key, (10_000,))[:1]
        jax.debug.callback(self.resets.append, coin)
        state = {"level": jnp.reshape(level, (1,)), "coin": coin}
        return state, state, {}

    def restart(self, key, state):
        return self.reset(key, state["level"] + 1)

    def step(self, key, state, action):
        return state, state, state["coin"][0], jax.random.uniform(key) < 0.2, False, {}


def test_a_dear_reset_is_computed_only_where_an_episode_ended_with_the_same_results(monkeypatch):
    def rollout_of(env):
        source = resolve(env, None, None)
        return drive.rollouts(*drive.fresh(drive.small(), source.spaces), source, 1)[0]

    lazily = rollout_of(lazy := Dear())
    monkeypatch.setattr(jax_vector, "_MOST_CHEAP_VALUES", 10**9)
    drive.assert_trees_close(lazily, rollout_of(eager := Dear()))
    assert lazily.terminated.sum(axis=1).max() > 1
    assert (len(lazy.resets), len(eager.resets)) == (4 + lazily.terminated.sum(), 4 + 64)


def test_a_compiled_environment_can_be_sent_to_a_worker_once_it_has_been_traced():
    env = resolve("CartPole-v1", None, None).compiled
    jax.eval_shape(lambda: env.reset(drive.key(), 2))
    assert cloudpickle.loads(cloudpickle.dumps(env)).spaces == env.spaces


def test_an_environment_can_keep_a_key_from_the_actor():
    policy = drive.train(drive.small(), Dear).policy
    assert policy.agent.critic_only == ("coin",)
    assert list(policy.observation_space) == ["level"]
    assert policy.value({"level": [1], "coin": [0]}) != policy.value({"level": [1], "coin": [1]})
    with pytest.raises(up.UpslopeError, match="critic_only"):
        drive.train(drive.small(up.DQN), Dear)


class TwoStates(up.JaxEnv):
    """State 0 pays 0 and leads to state 1, which pays 1 and stays, for ten steps in all."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, terminates=False, shows_reset=False):
        self.terminates, self.shows_reset = terminates, shows_reset

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0), {}

    def step(self, key, time, action):
        is_last = time == 9
        obs = 1 - (is_last & self.shows_reset)
        flags = is_last & self.terminates, is_last & (not self.terminates)
        return time + 1, obs, jnp.minimum(time, 1), *flags, {}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "value"),
    [
        ({}, 10),
        pytest.param({"shows_reset": True}, 9.0909, marks=pytest.mark.slow),
        pytest.param({"terminates": True}, 5, marks=pytest.mark.slow),
    ],
)
def test_the_value_at_a_time_limit_comes_from_the_final_observation(fault, value):
    rate = up.Linear(1e-2, 0)
    agent = drive.small(up.A2C, gamma=0.9, gae_lambda=0, rollout_steps=10, learning_rate=rate)
    run = drive.train(agent, TwoStates(**fault), steps=80_000)
    assert run.policy.value(1) == pytest.approx(value, abs=0.05)
