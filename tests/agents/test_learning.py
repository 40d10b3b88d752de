"""Learning over several seeds, each beside a control that lacks the mechanism."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from benchmarks.tasks import TASKS, rescaled
from tests.support import drive, probes
from upslope.runs.presets import PRESETS

pytestmark = pytest.mark.slow

GOALS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200}


def scores(agent, env, steps, seeds=5):
    run = drive.train(agent, env, steps=steps, seeds=seeds)
    return np.array([up.evaluate(policy, env, episodes=200).mean for policy in run.policies])


@pytest.mark.parametrize(("agent", "env"), PRESETS)
def test_a_preset_reaches_its_goal_on_gymnasiums_own_environment(agent, env):
    assert (scores(agent, env, None) >= GOALS[env]).all()


def test_nothing_is_learned_at_a_learning_rate_of_zero():
    assert (scores(up.PPO(learning_rate=0), "CartPole-v1", 100_000) < 50).all()


@pytest.mark.parametrize("name", TASKS)
def test_raw_units_are_learned_as_well_as_rescaled_ones(name):
    task = TASKS[name]
    raw = np.median(scores("ppo", task, 200_000, 3))
    expert = np.median(scores("ppo", lambda: rescaled(task), 200_000, 3)) * task.typical_reward
    unscaled = up.PPO(normalize_observations=False, scale_rewards=False)
    control = np.median(scores(unscaled, task, 200_000, 3))
    assert control < expert - 0.1 * abs(expert)
    assert raw >= expert - 0.05 * abs(expert)


@pytest.mark.parametrize(
    ("memory", "least", "most"), [("gru", 0.99, 1), ("lstm", 0.99, 1), (None, 0.4, 0.6)]
)
def test_a_cue_is_recalled_after_twenty_steps(memory, least, most):
    results = scores(up.PPO(memory=memory), probes.CueAndRecall(delay=20), 100_000)
    assert ((least <= results) & (results <= most)).all()


class HiddenArm(up.JaxEnv):
    """One of two arms pays for ten pulls. Only the last action and reward can tell which."""

    observation_space, action_space = probes.UNIT, gym.spaces.Discrete(2)

    def reset(self, key):
        return (jax.random.randint(key, (), 0, 2), 0), jnp.zeros(1), {}

    def step(self, key, state, action):
        arm, time = state
        return (arm, time + 1), jnp.zeros(1), action == arm, time == 9, False, {}


@pytest.mark.parametrize(("seen", "least", "most"), [(True, 9.3, 9.7), (False, 3.5, 6.5)])
def test_the_last_action_and_reward_reveal_a_hidden_arm(seen, least, most):
    agent = up.PPO(memory="gru", see_last_action=seen, see_last_reward=seen)
    results = scores(agent, HiddenArm(), 30_000)
    assert ((least <= results) & (results <= most)).all()
