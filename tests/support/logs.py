"""Small data sets whose answers are known."""

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete

import upslope as up
from upslope.data.dataset import contents_of

LINE, TWO, UNIT = Box(-9, 9, (1,)), Discrete(2), Box(-1, 1, (1,))
SMALL = {"hidden": (16,), "batch_size": 256, "learning_rate": up.Linear(2e-2, 0)}
WHOLE = {"validation_share": 0, "patience_steps": 5_000}


def log(obs, action, reward, terminated, next_obs, space=TWO, obs_space=LINE, **more):
    """Transitions, of which each is an episode unless the next starts where it ends."""
    count = len(action)
    obs, next_obs = (np.resize(x, (count, *obs_space.shape)) for x in (obs, next_obs))
    flags = {"terminated": np.resize(terminated, count), "truncated": np.zeros(count, bool)}
    rows = {"obs": obs, "action": action, "reward": np.resize(reward, count), "next_obs": next_obs}
    trajectory = up.Trajectory(**rows, **flags | more)
    return up.Dataset.read(trajectory, observation_space=obs_space, action_space=space)


def one_step(action, reward=0.0, space=TWO, **more):
    return log(0.0, np.array(action), reward, True, 0.0, space, **more)


def assert_same(one, other):
    (ours, steps, has_rewards), (theirs, others, also) = map(contents_of, (one, other))
    ours.require_match(theirs, "One")
    assert has_rewards == also
    assert jax.tree.structure(steps) == jax.tree.structure(others)
    for x, y in zip(*map(jax.tree.leaves, (steps, others)), strict=True):
        np.testing.assert_allclose(np.float64(x), np.float64(y), atol=1e-6)
