"""Uniformly random legal actions."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import key_of
from upslope.core.spaces import Leaf, Spaces
from upslope.core.transitions import TimeStep
from upslope.core.validation import Validator, check_values
from upslope.envs.vector_env import VectorEnv, VectorStep


def random_steps(
    spaces: Spaces, batch: VectorEnv, timestep: TimeStep, seed: int
) -> Iterator[tuple[Any, VectorStep, float]]:
    """Random steps from `timestep` on: the observation before each, its result, and its seconds."""
    rng, validator = np.random.default_rng(seed), Validator(spaces)
    layout, space = MaskLayout(spaces.action), spaces.action

    def draw(leaf: Leaf, timestep: TimeStep) -> Any:
        mask = timestep.mask
        if leaf.kind == "box":
            return rng.uniform(-1, 1, (len(mask), *leaf.shape))
        legal = 2.0 * mask[:, layout.slices[leaf]]
        for rows in (x for x in spaces.observation.sets if _picks(leaf, x)):
            legal[:, : rows.shape[0]] -= ~spaces.observation.real_rows(rows, timestep.obs)
        entries = np.split(legal + rng.random(legal.shape), leaf.counts.cumsum()[:-1], axis=1)
        return np.stack([x.argmax(1) for x in entries], 1).reshape(len(mask), *leaf.shape)

    steps = np.zeros(batch.size, np.int64)
    while True:
        check_values(validator.in_timestep(timestep), steps)
        action = space.to_env(space.map(lambda leaf, now=timestep: draw(leaf, now)))
        started = time.perf_counter()
        stepped = batch.step(action)
        seconds = time.perf_counter() - started
        steps += stepped.real
        check_values(validator.in_step_result(stepped.step_result), steps)
        yield timestep.obs, stepped, seconds
        timestep = stepped.timestep


def _picks(action: Leaf, rows: Leaf) -> bool:
    """Whether an action picks a row of a set, and so should leave its padding alone."""
    is_named = rows.rows is not None and rows.rows.action in (True, key_of(action.path))
    return is_named and not action.shape and bool(action.counts >= rows.shape[0])
