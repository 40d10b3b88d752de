"""Observation preprocessing: normalization, image layouts and one-hot encoding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.joined import Joined
from upslope.core.leaf import Leaf, Tree
from upslope.core.observation_keys import GOALS
from upslope.core.spaces import Space, has_goals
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

    boxes: Any
    """A `Joined` of a `Normalizer` for each Box."""
    choices: Any
    """A `Joined` of a `Seen` for each other leaf."""


class _Group:
    """Leaves whose statistics are one `Joined`: vectors are in its `flat`, and others apart."""

    def __init__(self, leaves: Sequence[Leaf], is_pooled: Callable[[Leaf], bool]) -> None:
        self.shapes = tuple(x.shape if x.size and not is_pooled(x) else None for x in leaves)
        pairs = list(zip(leaves, self.shapes, strict=True))
        self.vectors = [leaf for leaf, shape in pairs if shape is not None]
        self.others = [leaf for leaf, shape in pairs if shape is None]

    def empty(self, make: Callable[[Any], Any], shape_of: Callable[[Leaf], Any]) -> Joined:
        flat = make((sum(x.size for x in self.vectors),)) if self.vectors else None
        return Joined(self.shapes, flat, [make(shape_of(x)) for x in self.others])

    def join(self, obs: Tree, dtype: Any) -> Array:
        """The vectors of a batch of observations, side by side."""
        parts = [jnp.asarray(leaf.pick(obs)).astype(dtype) for leaf in self.vectors]
        lead = parts[0].shape[: parts[0].ndim - len(self.vectors[0].shape)]
        pairs = zip(self.vectors, parts, strict=True)
        return jnp.concatenate([x.reshape(*lead, leaf.size) for leaf, x in pairs], axis=-1)

    def split(self, values: Array) -> dict[Leaf, Array]:
        """The inverse of `join`. XLA drops the pair where the parts are only joined again."""
        ends = np.cumsum([leaf.size for leaf in self.vectors])
        return {
            leaf: jax.lax.slice_in_dim(values, end - leaf.size, end, axis=-1).reshape(
                values.shape[:-1] + leaf.shape
            )
            for leaf, end in zip(self.vectors, ends.tolist(), strict=True)
        }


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
        normalize: bool,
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
        tracked = space.leaves if normalize else ()
        self._boxes = _Group([leaf for leaf in tracked if leaf.kind == "box"], self._is_pooled)
        self._choices = _Group([leaf for leaf in tracked if leaf.kind != "box"], self._is_pooled)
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
        def tracked(leaf: Leaf) -> tuple[int, ...]:
            return self.frame_shape(leaf)[-1 if self._is_pooled(leaf) else 0 :]

        return InputStatistics(
            self._boxes.empty(Normalizer.empty, tracked),
            self._choices.empty(Seen.empty, self.frame_shape),
        )

    def observe(self, statistics: InputStatistics, obs: Tree, before: Array) -> InputStatistics:
        """Add a batch to the statistics of a count of `before` earlier observations."""
        if has_goals(self.space):
            obs, before = _with_both_goals(self.space, obs), 2 * before
        boxes, choices = statistics
        pooled = [
            self._pooled_including(*pair, obs, before)
            for pair in zip(self._boxes.others, boxes.others, strict=True)
        ]
        pairs = zip(self._choices.others, choices.others, strict=True)
        seen = [old.including(self._arrange(leaf, obs)) for leaf, old in pairs]
        vector = boxes.flat and boxes.flat.including(
            self._boxes.join(obs, jnp.float32), before, _rounding(self._boxes.vectors)
        )
        ranges = choices.flat and choices.flat.including(self._choices.join(obs, jnp.int32))
        return InputStatistics(
            Joined(boxes.shapes, vector, pooled), Joined(choices.shapes, ranges, seen)
        )

    def _pooled_including(self, leaf: Leaf, old: Normalizer, obs: Tree, before: Array) -> Any:
        if leaf in self.sets:
            samples, has_rows = self.sets[leaf].samples(obs)
            new = old.including(samples, leaf.shape[0] * before)
            return jax.tree.map(functools.partial(jnp.where, has_rows), new, old)
        pixels = math.prod(self.frame_shape(leaf)[:2])
        return old.including(self._arrange(leaf, obs), pixels * before) if leaf.size else old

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
        tracked: dict[Leaf, Array] = {}
        groups = zip((self._boxes, self._choices), statistics, ("float32", "int32"), strict=True)
        for group, own, dtype in groups:
            tracked |= group.split(own.flat(group.join(obs, dtype))) if group.vectors else {}
            pairs = zip(group.others, own.others, strict=True)
            tracked |= {leaf: apply(self._arrange(leaf, obs)) for leaf, apply in pairs}
        leaves = []
        for leaf in self.space.leaves:
            value = tracked[leaf] if leaf in tracked else self._arrange(leaf, obs)
            if leaf.kind == "discrete":
                value = value - _to_rank_of(leaf.low.astype(np.int32), value)
            elif self.layouts[leaf] and leaf.dtype == np.uint8 and leaf not in tracked:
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


def _rounding(leaves: Sequence[Leaf]) -> Any:
    """For each entry, the differences that taking off its offset may have made."""
    offsets = [np.zeros(x.size) if x.offset is None else abs(x.offset).ravel() for x in leaves]
    return np.float32(_FLOAT64_ROUNDING * (1 + np.concatenate(offsets)))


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
