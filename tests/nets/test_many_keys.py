"""A Dict of many keys is read like one Box of the same numbers, and at the same cost."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load_file

import upslope as up
from tests.support import drive
from upslope.core.bundling import Bundling
from upslope.core.spaces import Space
from upslope.inference.policy import parts_of

SHAPES = [(), (1,), (2,), (2, 2)] * 3


class Gauges(gym.Env):
    """Readings of very different sizes, as one Box or as a key for each gauge."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, *, keys, broken=False):
        self.keys, self.broken = keys, broken
        parts = {f"g{i:02}": spaces.Box(-np.inf, np.inf, x) for i, x in enumerate(SHAPES)}
        self.parts = spaces.Dict(parts)
        self.observation_space = self.parts if keys else spaces.flatten_space(self.parts)

    def observe(self):
        flat = np.float32(self.np_random.normal(1, 1, 24) * np.arange(1, 25))
        flat[9] = np.nan if self.broken else flat[9]
        return spaces.unflatten(self.parts, flat) if self.keys else flat

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action[0]), self.np_random.random() < 0.1, False, {}


@pytest.mark.integration
def test_keys_give_the_policy_of_one_box_and_are_saved_one_by_one(tmp_path):
    envs = [Gauges(keys=x) for x in (False, True)]
    runs = [
        drive.train(drive.small(), Gauges, env_kwargs={"keys": x.keys}, steps=128) for x in envs
    ]
    flat, keyed = (run.policy for run in runs)
    assert len(jax.tree.leaves(parts_of(keyed).snapshot)) == len(
        jax.tree.leaves(parts_of(flat).snapshot)
    )
    keyed.save(tmp_path / "policy")
    expected = flat.act(envs[0].reset(seed=5)[0])
    for policy in (keyed, up.load(tmp_path / "policy")):
        np.testing.assert_allclose(policy.act(envs[1].reset(seed=5)[0]), expected, atol=1e-5)
    (mean,) = [x for name, x in load_file(tmp_path / "policy").items() if name.endswith("/3/mean")]
    np.testing.assert_allclose(mean, [[5, 6], [7, 8]], rtol=0.35)


def test_a_nan_among_many_keys_is_named():
    with pytest.raises(up.UpslopeError, match=r'non-finite observation\["g05"\]'):
        drive.train(drive.small(), Gauges, env_kwargs={"keys": True, "broken": True}, steps=1)


def test_bundling_has_an_array_for_each_dtype_or_large_leaf_and_loses_nothing():
    others = {
        "n": spaces.Discrete(3),
        "bits": spaces.MultiBinary(2),
        "none": spaces.Box(0, 1, (0,)),
    }
    images = {name: spaces.Box(0, 255, (20, 20), np.uint8) for name in "ab"}
    space = Space(spaces.Dict({**Gauges(keys=True).parts, **others, **images}), "observation")
    draw = np.random.default_rng(0)
    obs = space.map(lambda x: draw.integers(100, size=(3, *x.shape)).astype(x.stored))
    bundled = Bundling(space).bundled(obs)
    assert len(bundled) == 4
    drive.assert_trees_close(Bundling(space).apart(bundled), obs)
