"""Offsets for readings, such as a Unix time, whose changes float32 is too coarse to hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from upslope.core.leaf import Leaf, Tree
from upslope.core.observation_keys import GOALS
from upslope.core.spaces import Space, has_goals

_MIN_RATIO = 1e3
"""A reading's level over its typical deviation, above which it gets an offset.

Below this, float32 resolves the deviation in 8,000 steps or more.
"""
_ROUNDING_RATIO = 1e14
_MOST_ROWS = 256
_MIN_CONSTANT_LEVEL = 2**16
_MIN_SENTINEL = 1e19
"""Past any 64-bit integer, and so past a time in nanoseconds."""


def precise(space: Space) -> Space:
    """The space in which to store observations for `with_offsets`."""
    return space.changed(lambda _: {"is_precise": True, "offset": None})


def with_offsets(space: Space, batches: Sequence[Tree]) -> Space:
    """The space with the offsets that batches of precise observations call for."""
    samples = space.map(lambda _, *parts: np.concatenate(parts), *batches)
    values = {leaf.path: leaf.pick(samples) for leaf in space.leaves}
    for leaf in space.sets:  # In each of its samples, one real row stands for all the rows.
        real = space.real_rows(dataclasses.replace(leaf, offset=None), samples)
        rows = values[leaf.path][real][:_MOST_ROWS] if real.any() else np.zeros(leaf.shape)
        values[leaf.path] = np.broadcast_to(rows[:, None], (len(rows), *leaf.shape))
    if has_goals(space):
        values |= dict.fromkeys(GOALS, np.concatenate([values[path] for path in GOALS]))
    return space.changed(lambda leaf: {"offset": _offset(leaf, values[leaf.path])})


def is_wide(leaf: Leaf, values: Any) -> bool:
    """Whether a leaf's dtype, or its precise values, hold more digits than float32."""
    if leaf.kind != "box" or leaf.dtype == np.uint8:
        return False
    with np.errstate(over="ignore"):
        is_declared = not np.can_cast(leaf.dtype, np.float32)
        return is_declared or bool((values.astype(np.float32) != values).any())


def _offset(leaf: Leaf, values: Any) -> Any:
    """A leaf's offset: the median, where it dwarfs the deviations or is large and fixed."""
    if not (leaf.size and is_wide(leaf, values) and np.isfinite(values).all()):
        return None
    median = np.quantile(values, 0.5, axis=0, method="lower")
    level, gaps = abs(median), abs(values - median)
    deviation = np.quantile(gaps, 0.75, axis=0, method="lower")
    is_constant = _ROUNDING_RATIO * gaps.max(axis=0) <= level
    is_large = np.where(is_constant, level >= _MIN_CONSTANT_LEVEL, level > _MIN_RATIO * deviation)
    is_large &= (deviation > 0) | ~_is_sentinel(leaf, level)
    is_large &= (
        (deviation > 0) | (level >= _MIN_CONSTANT_LEVEL) | (level > _MIN_RATIO * gaps.max(0))
    )
    if leaf.offset is not None:  # One that still fits stays, which spares a compilation.
        median = np.where(_MIN_RATIO * abs(median - leaf.offset) < level, leaf.offset, median)
    return np.asarray(np.where(is_large, median, 0.0)) if is_large.any() else None


def _is_sentinel(leaf: Leaf, level: Any) -> Any:
    """Whether a level is a code for "no reading", such as 1e9, 999999 or 2**32 - 1.

    As an offset, it would erase the small readings that the bounds allow.
    """
    power = 10 ** np.round(np.log10(np.clip(level, 1, _MIN_SENTINEL)))
    is_round = (0.999 * power <= level) & (level <= power)
    is_round |= (np.frexp(level)[0] == 0.5) | (np.frexp(level + 1)[0] == 0.5)
    may_be_small = (leaf.low < level / 2) & (leaf.high > -level / 2)
    return (is_round | (level >= _MIN_SENTINEL)) & may_be_small
