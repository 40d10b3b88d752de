"""Which weights of a layer are masked, and when that changes.

This is Dynamic Network Surgery (Guo et al. 2016). Without splicing, and with a target sparsity, it
is gradual magnitude pruning (Zhu and Gupta 2017).
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LOWER_EDGE, _UPPER_EDGE = 0.9, 1.1


class Cut(NamedTuple):
    """The state of one layer. Its lists hold the weights, and then any bias that is pruned too."""

    kept: list[Array]
    dense: list[Array]
    """The unmasked values. Read only where masked, so outside changes to live weights stand."""
    goal: Array
    """The layer's final sparsity, or its threshold."""
    steps: Array
    """The steps made while its mask could change."""
    periods: Array
    """The periods that have had their refresh."""
    masked: Array
    splices: Array


@dataclass(frozen=True, kw_only=True)
class Surgery:
    """One of `sparsity`, `threshold` and `deviations` is set. The four times share any unit."""

    sparsity: float | None
    threshold: float | None
    deviations: float | None
    splice: bool
    allocation: str
    start: float
    ramp: float
    stop: float
    period: float
    refresh_decay: float
    refresh_power: float

    def init(self, layers: dict[str, list[Array]]) -> dict[str, Cut]:
        """Masks of all ones."""
        goals = [self.sparsity or self.threshold or 0.0] * len(layers)
        if self.sparsity and self.allocation == "erk":
            goals = erk_sparsities([arrays[0].shape for arrays in layers.values()], self.sparsity)
        return {
            name: Cut(
                [jnp.ones(x.shape, bool) for x in arrays],
                [jnp.zeros_like(x) for x in arrays],
                jnp.float32(goal),
                jnp.int32(0),
                jnp.int32(0),
                jnp.int32(0),
                jnp.float32(0),
            )
            for (name, arrays), goal in zip(layers.items(), goals, strict=True)
        }

    def refreshed(self, cut: Cut, before: list[Array], time: Array, key: Array) -> Cut:
        """The layer after a step that ended at `time` and took it from `before` to `cut.dense`."""
        is_open = (self.start < time) & (time <= self.stop)
        due = is_open & (jax.random.uniform(key) < self.refresh_chance(cut.steps))
        if self.deviations is not None:
            measure = functools.partial(deviation_threshold, before, self.deviations)
            cut = cut._replace(goal=jax.lax.cond(cut.steps == 0, measure, lambda: cut.goal))
        if self.sparsity is not None:
            passed = (jnp.minimum(time, self.stop) - self.start) // self.period
            periods = jnp.where(time > self.start, 1 + passed + (time >= self.stop), 0)
            due = (due & self.splice) | (periods > cut.periods)
            cut = cut._replace(periods=periods.astype(jnp.int32))
        kept, masked, splices = jax.lax.cond(
            due, lambda: self._refresh(cut, time), lambda: (cut.kept, cut.masked, cut.splices)
        )
        return cut._replace(kept=kept, steps=cut.steps + is_open, masked=masked, splices=splices)

    def refresh_chance(self, steps: Any) -> Any:
        """The probability that a layer's mask is refreshed after `steps` steps.

        It starts at 1 because a masked weight feels no effect of its own growth. Left for long,
        thousands would overshoot together, and wreck the network when they came back.
        """
        return (1 + self.refresh_decay * steps) ** -self.refresh_power

    def _refresh(self, cut: Cut, time: Array) -> tuple[list[Array], Array, Array]:
        sizes = [abs(x).astype(jnp.float32) for x in cut.dense]
        if self.sparsity is None:
            kept = [
                x > jnp.where(old, _LOWER_EDGE, _UPPER_EDGE) * cut.goal
                for old, x in zip(cut.kept, sizes, strict=True)
            ]
        else:
            # Discounting masked weights gives the band [t, 1.1 t], and the very sparsity asked for.
            scores = sizes[0] * jnp.where(cut.kept[0], 1, self.splice / _UPPER_EDGE)
            share = cut.goal * cubic((time - self.start) / self.ramp if self.ramp else 1)
            count = jnp.minimum(jnp.round(share * scores.size).astype(jnp.int32), scores.size - 1)
            kept = [scores >= order_statistic(scores, count)]
        pairs = list(zip(cut.kept, kept, strict=True))
        if not self.splice:
            pairs = [(old, old & new) for old, new in pairs]
        masked = sum((~new).sum(dtype=jnp.int32) for _, new in pairs)
        spliced = sum((new & ~old).sum(dtype=jnp.int32) for old, new in pairs)
        return [new for _, new in pairs], jnp.asarray(masked), cut.splices + spliced


def cubic(progress: Any) -> Array:
    """The share of the final sparsity that is due at this fraction of the ramp."""
    return 1 - (1 - jnp.minimum(progress, 1)) ** 3


def deviation_threshold(arrays: Sequence[Array], deviations: Any) -> Array:
    """The mean magnitude of the nonzero entries plus `deviations` standard deviations, or 0."""
    sizes = jnp.concatenate([abs(x).ravel().astype(jnp.float32) for x in arrays])
    count = jnp.maximum((sizes > 0).sum(), 1)
    mean = sizes.sum() / count
    std = jnp.sqrt(jnp.where(sizes > 0, (sizes - mean) ** 2, 0).sum() / count)
    return jnp.maximum(mean + deviations * std, 0)


def order_statistic(sizes: Array, rank: Array) -> Array:
    """What sorting float32 values from 0 up would put at `rank`, at a fraction of the cost.

    Such floats are in the order of their bits, so the answer is found a bit at a time.
    """
    words = sizes.view(jnp.int32)

    def set_bit(bit: Array, found: Array) -> Array:
        trial = found | (jnp.int32(1 << 30) >> bit.astype(jnp.int32))
        return jnp.where((words < trial).sum() <= rank, trial, found)

    found: Array = jax.lax.fori_loop(jnp.int32(0), jnp.int32(31), set_bit, jnp.int32(0))
    return found.view(jnp.float32)


def erk_sparsities(shapes: Sequence[tuple[int, ...]], sparsity: float) -> list[float]:
    """A sparsity for each layer that makes `sparsity` in all (Evci et al. 2020).

    A layer keeps weights in proportion to the sum of its sides, or all of them if that is fewer.
    """
    sizes, sides = (np.array([total(x) for x in shapes], float) for total in (math.prod, sum))
    budget, is_dense = (1 - sparsity) * sizes.sum(), np.zeros(len(shapes), bool)
    while True:
        scale = (budget - sizes[is_dense].sum()) / max(sides[~is_dense].sum(), 1)
        if not (overfull := ~is_dense & (scale * sides > sizes)).any():
            return [float(x) for x in np.where(is_dense, 0, 1 - scale * sides / sizes)]
        is_dense |= overfull
