"""Uniformly random legal actions."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from upslope.core.leaf import Leaf
from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import key_of
from upslope.core.spaces import Spaces
from upslope.core.transitions import TimeStep
from upslope.core.validation import Validator, check_values
from upslope.envs.vector_env import VectorEnv, VectorStep


def random_steps(
    spaces: Spaces, batch: VectorEnv, timestep: TimeStep, seed: int
) -> Iterator[tuple[Any, VectorStep, float]]:
    """Random steps from `timestep` on: the observation before each, its result, and its seconds."""
    rng, validator = np.random.default_rng(seed), Validator(spaces)
    layout, space = MaskLayout(spaces.action), spaces.action

    def draw(timestep: TimeStep) -> Any:
        legal = 2.0 * timestep.mask
        for leaf, span in layout.slices.items():
            for rows in (x for x in spaces.observation.sets if _picks(leaf, x)):
                is_padding = ~spaces.observation.real_rows(rows, timestep.obs)
                legal[:, span.start : span.start + rows.shape[0]] -= is_padding
        return layout.drawn(legal, rng.random)

    steps = np.zeros(batch.size, np.int64)
    while True:
        check_values(validator.in_timestep(timestep), steps)
        action = space.to_env(draw(timestep))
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
