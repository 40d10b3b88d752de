"""Observation preprocessing: normalization, image layouts and one-hot encoding."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.observation_keys import GOALS
from upslope.core.spaces import Leaf, Space, Tree, has_goals
from upslope.maths.normalizer import Normalizer
from upslope.nets.set_rows import SetRows

ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]

_FLOAT64_ROUNDING = 1e-15


class Seen(NamedTuple):
    """The least and the greatest value of each entry of a discrete or binary leaf."""

    low: Array
    high: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Seen":
        limits = np.iinfo(np.int32)
        return cls(jnp.full(shape, limits.max, jnp.int32), jnp.full(shape, limits.min, jnp.int32))

    def including(self, batch: Array) -> "Seen":
        """The range, widened to hold a batch [..., *shape]."""
        axes, batch = tuple(range(batch.ndim - self.low.ndim)), batch.astype(jnp.int32)
        return Seen(jnp.minimum(self.low, batch.min(axes)), jnp.maximum(self.high, batch.max(axes)))

    def __call__(self, values: Array) -> Array:
        """The values, with each entry that has never varied as it always was."""
        return jnp.where(
            _to_rank_of(self.low == self.high, values), _to_rank_of(self.low, values), values
        )


class InputStatistics(NamedTuple):
    """The running statistics of the observations."""

    boxes: list[Normalizer]
    choices: list[Seen]


def layout_of(leaf: Leaf, wanted: ImageLayout) -> str | None:
    """How a leaf, or each frame of a stack, is laid out as an image. `None` is a vector."""
    if leaf.kind == "discrete" or leaf.is_flat or wanted == "flat":
        return None
    if len(leaf.shape) == 2:
        return "greyscale" if leaf.dtype == np.uint8 and min(leaf.shape) >= 16 else None
    if len(leaf.shape) not in (3, 4):
        return None
    if wanted != "auto":
        return wanted
    # The channels are the end axis that is the odd one out, or else the shorter one.
    first, middle, last = leaf.shape[-3:]
    channels_first = first != middle and (middle == last or first < last)
    sides = (middle, last) if channels_first else (first, middle)
    if min(sides) < 4:
        return None
    return "channels_first" if channels_first else "channels_last"


class Inputs:
    """Normalizes each Box leaf: a vector entry by entry, an image channel by channel.

    Images come out as [H, W, C], choices as indices from 0, and bits as floats. Stacked frames
    come oldest first: along an image's channels, and on a new first axis of any other leaf. An
    entry that has never varied is kept constant, since nothing has trained the weights on it.
    A set's real rows share their statistics, and its padding comes out as zeros. An achieved goal
    and a desired one share theirs too.
    """

    def __init__(
        self,
        space: Space,
        normalise: bool,
        image_layout: ImageLayout,
        frames: int = 1,
        sets: Sequence[SetRows] = (),
    ) -> None:
        self.space, self.frames = space, frames
        self.sets = {rows.leaf: rows for rows in sets}
        self.layouts = {
            leaf: None if leaf in self.sets else layout_of(leaf, image_layout)
            for leaf in space.leaves
        }
        tracked = space.leaves if normalise else ()
        self._boxes = [leaf for leaf in tracked if leaf.kind == "box"]
        self._choices = [leaf for leaf in tracked if leaf.kind != "box"]
        for leaf, layout in self.layouts.items():
            if len(leaf.shape) > 3 and leaf.size > 10_000 and image_layout != "flat" and not layout:
                raise UpslopeError(
                    f"{leaf.name} has shape {leaf.shape}, which is no image or stack of images. "
                    "Fold the extra axes into the channels, or set image_layout='flat'."
                )

    def shape(self, leaf: Leaf) -> tuple[int, ...]:
        """The shape in which a leaf comes out."""
        shape = self.frame_shape(leaf)
        if self.layouts[leaf]:
            return (*shape[:-1], shape[-1] * self.frames)
        return (self.frames, *shape) if self.frames > 1 else shape

    def frame_shape(self, leaf: Leaf) -> tuple[int, ...]:
        """The shape of one frame of a leaf."""
        if self.layouts[leaf] == "channels_first":
            return (*leaf.shape[-2:], math.prod(leaf.shape[:-2]))
        if self.layouts[leaf] == "channels_last":
            return (*leaf.shape[-3:-1], math.prod(leaf.shape[:-3]) * leaf.shape[-1])
        return (*leaf.shape, 1) if self.layouts[leaf] == "greyscale" else leaf.shape

    @property
    def notes(self) -> tuple[str, ...]:
        """The layout chosen for each leaf that is an image, or has the axes of one."""
        return tuple(
            f"{leaf.name} {leaf.shape} is read as a {_described(leaf, layout)}; image_layout "
            "overrides this."
            for leaf, layout in self.layouts.items()
            if layout or (len(leaf.shape) > 3 and leaf.kind != "discrete")
        )

    def init(self) -> InputStatistics:
        return InputStatistics(
            [
                Normalizer.empty(self.frame_shape(leaf)[-1 if self._is_pooled(leaf) else 0 :])
                for leaf in self._boxes
            ],
            [Seen.empty(self.frame_shape(leaf)) for leaf in self._choices],
        )

    def observe(self, statistics: InputStatistics, obs: Tree, before: Array) -> InputStatistics:
        """Add a batch to the statistics of a count of `before` earlier observations."""
        if has_goals(self.space):
            obs, before = _with_both_goals(self.space, obs), 2 * before
        boxes = dict(zip(self._boxes, statistics.boxes, strict=True))
        for leaf in (x for x in self._boxes if x in self.sets):
            samples, has_rows = self.sets[leaf].samples(obs)
            old, new = boxes[leaf], boxes[leaf].including(samples, leaf.shape[0] * before)
            boxes[leaf] = jax.tree.map(functools.partial(jnp.where, has_rows), new, old)
        for leaf in (x for x in self._boxes if self.layouts[x]):
            pixels = math.prod(self.frame_shape(leaf)[:2])
            boxes[leaf] = boxes[leaf].including(self._arrange(leaf, obs), pixels * before)
        if vectors := {
            leaf: x for leaf, x in boxes.items() if leaf.size and not self._is_pooled(leaf)
        }:
            boxes |= _including(vectors, obs, before)
        pairs = zip(self._choices, statistics.choices, strict=True)
        choices = [old.including(self._arrange(leaf, obs)) for leaf, old in pairs]
        return InputStatistics(list(boxes.values()), choices)

    def __call__(
        self, statistics: InputStatistics, obs: Tree, earlier: Sequence[Tree] = ()
    ) -> list[Array]:
        """Each leaf of a batch of observations, ready for a network. `earlier` is newest first."""
        frames = [self._frame(statistics, x) for x in reversed((obs, *earlier))]
        if not earlier:
            return frames[0]
        return [
            jnp.concatenate(parts, -1)
            if self.layouts[leaf]
            else jnp.stack(parts, -1 - len(leaf.shape))
            for leaf, *parts in zip(self.space.leaves, *frames, strict=True)
        ]

    def targets(self, statistics: InputStatistics, obs: Tree) -> list[Array]:
        """Each leaf of one frame as a decoder should give it: bounded images span -1 to 1."""
        leaves = []
        for leaf, value in zip(self.space.leaves, self._frame(statistics, obs), strict=True):
            if self.layouts[leaf] and leaf.bounded.all() and leaf.offset is None:
                low, high = float(leaf.low.min()), float(leaf.high.max())
                raw = self._arrange(leaf, obs).astype(jnp.float32)
                leaves.append(2 * (raw - low) / ((high - low) or 1) - 1)
            else:
                leaves.append(value if self.layouts[leaf] else flat_features(leaf, value))
        return leaves

    def pictures(self, real: Sequence[Array], predicted: Sequence[Array]) -> dict[str, Any]:
        """Two values [T, B, ...] for each leaf of `targets`, as images. A vector is one row."""
        pairs = {}
        for leaf, *pair in zip(self.space.leaves, real, predicted, strict=True):
            shape = self.frame_shape(leaf) if self.layouts[leaf] else (1, flat_size(leaf), 1)
            name = ".".join(map(str, ("obs", *leaf.path)))
            pairs[name] = tuple(x.reshape(*x.shape[:2], *shape) for x in pair)
        return {name: pair for name, pair in pairs.items() if pair[0].size}

    def _frame(self, statistics: InputStatistics, obs: Tree) -> list[Array]:
        normalizers = dict(zip(self._boxes, statistics.boxes, strict=True))
        seen = dict(zip(self._choices, statistics.choices, strict=True))
        leaves = []
        for leaf in self.space.leaves:
            value = self._arrange(leaf, obs)
            value = seen[leaf](value) if leaf in seen else value
            if leaf.kind == "discrete":
                value = value - _to_rank_of(leaf.low.astype(np.int32), value)
            elif leaf in normalizers:
                value = normalizers[leaf](value)
            elif self.layouts[leaf] and leaf.dtype == np.uint8:
                value = value.astype(jnp.float32) / max(int(leaf.high.max()), 1)
            else:
                value = value.astype(jnp.float32)
            if leaf in self.sets:
                value = jnp.where(self.sets[leaf].real(obs)[..., None], value, 0)
            leaves.append(value)
        return leaves

    def _is_pooled(self, leaf: Leaf) -> bool:
        """Whether it has statistics for its last axis alone."""
        return bool(self.layouts[leaf]) or leaf in self.sets

    def _arrange(self, leaf: Leaf, obs: Tree) -> Array:
        """A leaf in its `frame_shape`. A stack's frames go along the channels, oldest first."""
        value, layout = jnp.asarray(leaf.pick(obs)), self.layouts[leaf]
        lead = value.shape[: value.ndim - len(leaf.shape)]
        if layout == "channels_first":
            value = jnp.moveaxis(value, -3, -1)
        if layout and len(leaf.shape) == 4:
            value = jnp.moveaxis(value, -4, -2)
        return value.reshape(*lead, *self.frame_shape(leaf))


def _with_both_goals(space: Space, obs: Tree) -> Tree:
    """A batch twice over, so that each goal is given the values of both, in the same order."""
    both = jnp.concatenate([obs[key] for (key,) in GOALS])
    return space.map(lambda leaf, x: both if leaf.path in GOALS else jnp.concatenate([x, x]), obs)


def _including(
    normalizers: dict[Leaf, Normalizer], obs: Tree, before: Array
) -> dict[Leaf, Normalizer]:
    """Leaves are updated as one vector, since each update takes half a second to compile."""

    def joined(*parts: Array) -> Array:
        return jnp.concatenate(
            [
                x.astype(jnp.float32).reshape(*x.shape[: x.ndim - len(leaf.shape)], leaf.size)
                for leaf, x in zip(normalizers, parts, strict=True)
            ],
            axis=-1,
        )

    offsets = [np.zeros(x.size) if x.offset is None else abs(x.offset).ravel() for x in normalizers]
    rounding = np.float32(_FLOAT64_ROUNDING * (1 + np.concatenate(offsets)))
    values = joined(*(leaf.pick(obs) for leaf in normalizers))
    new = jax.tree.map(joined, *normalizers.values()).including(values, before, rounding)
    ends = np.cumsum([leaf.size for leaf in normalizers])
    return {
        leaf: Normalizer(
            *(x[..., end - leaf.size : end].reshape(x.shape[:-1] + leaf.shape) for x in new)
        )
        for leaf, end in zip(normalizers, ends, strict=True)
    }


def _described(leaf: Leaf, layout: str | None) -> str:
    if not layout:
        return "vector"
    return f"stack of {layout} images" if len(leaf.shape) == 4 else f"{layout} image"


def flat_features(leaf: Leaf, value: Array) -> Array:
    """A leaf [..., *shape] as floats [..., n], with choices (given as indices) one-hot."""
    lead = value.shape[: value.ndim - len(leaf.shape)]
    entries = value.reshape(*lead, leaf.size)
    if leaf.kind != "discrete":
        return entries.astype(jnp.float32)
    counts = leaf.counts.ravel()
    choices = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    repeated = entries if leaf.size == 1 else entries[..., np.repeat(np.arange(leaf.size), counts)]
    return (repeated == _to_rank_of(choices, repeated)).astype(jnp.float32)


def flat_size(leaf: Leaf) -> int:
    """The number of features that `flat_features` gives."""
    return int(leaf.counts.sum()) if leaf.kind == "discrete" else leaf.size


def _to_rank_of(trailing: Any, values: Array) -> Array:
    return jax.lax.broadcast_to_rank(jnp.asarray(trailing), values.ndim)
