"""A batch of observations as few arrays: each argument of a jitted call costs microseconds."""

import itertools
from typing import Any

import numpy as np

from upslope.core.leaf import Leaf, Tree
from upslope.core.spaces import Space

_MOST_ENTRIES = 256
"""Larger leaves are not worth copying."""


class Bundling:
    """Puts the small leaves of each dtype side by side."""

    def __init__(self, space: Space) -> None:
        groups: dict[Any, list[Leaf]] = {}
        for leaf in space.leaves:
            groups.setdefault(leaf.stored if leaf.size <= _MOST_ENTRIES else leaf, []).append(leaf)
        self._space, self._groups = space, list(groups.values())

    def bundled(self, obs: Tree) -> list[Any]:
        """NumPy observations with one batch axis, as one array for each group of leaves."""
        return [_joined(group, obs) if group[1:] else group[0].pick(obs) for group in self._groups]

    def apart(self, arrays: list[Any]) -> Tree:
        """The inverse of `bundled`, for NumPy or JAX."""
        values = {}
        for group, array in zip(self._groups, arrays, strict=True):
            for leaf, end in zip(group, itertools.accumulate(x.size for x in group), strict=True):
                part = array[:, end - leaf.size : end] if group[1:] else array
                values[leaf] = part.reshape(len(array), *leaf.shape)
        return self._space.map(values.__getitem__)


def _joined(leaves: list[Leaf], obs: Tree) -> Any:
    parts = [(leaf.pick(obs), leaf.size) for leaf in leaves]
    return np.concatenate([x if x.ndim == 2 else x.reshape(len(x), n) for x, n in parts], axis=1)
