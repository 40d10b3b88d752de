"""The parts of the encoder's output, which each head takes what it may read of."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from upslope.core.observation_keys import Path


class Pick(NamedTuple):
    """An action that picks a row of a set."""

    action: Path
    rows: int
    size: int
    """The features of a row."""


class FeatureLayout(NamedTuple):
    """Features are those for every head, those for critics alone, and each `Pick`'s rows."""

    common: int
    critic_only: int = 0
    picks: tuple[Pick, ...] = ()

    def rows(self, features: Array) -> Sequence[Array]:
        """Each pick's embeddings [..., rows, size]."""
        start, parts = self.common + self.critic_only, []
        for pick in self.picks:
            part = features[..., start : (start := start + pick.rows * pick.size)]
            parts.append(part.reshape(*part.shape[:-1], pick.rows, pick.size))
        return parts


class FeatureSize(int):
    """The number of features, with their `layout`, which `Layers` of that many inputs follow."""

    layout: FeatureLayout

    @classmethod
    def of(cls, layout: FeatureLayout) -> int:
        """A plain number, if every head reads all the features."""
        total = layout.common + layout.critic_only + sum(x.rows * x.size for x in layout.picks)
        if total == layout.common:
            return total
        size = cls(total)
        size.layout = layout
        return size
