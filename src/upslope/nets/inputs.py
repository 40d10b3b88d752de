"""From raw observations to numbers of a size that a network can learn from."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.spaces import Leaf, Space, Tree
from upslope.maths.moments import Moments

ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]

_MAX_DEVIATIONS = 10.0
_MAX_COUNTED_DEVIATIONS = 100.0


def layout_of(leaf: Leaf, wanted: ImageLayout) -> str | None:
    """How a leaf is laid out as an image, or `None` if it is read as a vector."""
    if leaf.kind == "discrete" or wanted == "flat":
        return None
    if len(leaf.shape) == 2:
        return "greyscale" if leaf.dtype == np.uint8 and min(leaf.shape) >= 16 else None
    if len(leaf.shape) != 3:
        return None
    if wanted != "auto":
        return wanted
    # The channels are the end axis that is the odd one out, or else the shorter one.
    first, middle, last = leaf.shape
    channels_first = first != middle and (middle == last or first < last)
    sides = (middle, last) if channels_first else (first, middle)
    if min(sides) < 4:
        return None
    return "channels_first" if channels_first else "channels_last"


class Inputs:
    """Normalises each Box leaf: a vector entry by entry, an image channel by channel.

    Images come out as [H, W, C], choices as indices from 0, and bits as floats. Stacked frames
    come oldest first: along an image's channels, and on a new first axis of any other leaf.
    """

    def __init__(
        self, space: Space, normalise: bool, image_layout: ImageLayout, frames: int = 1
    ) -> None:
        self.space, self.frames = space, frames
        self.layouts = {leaf: layout_of(leaf, image_layout) for leaf in space.leaves}
        self._tracked = [leaf for leaf in space.leaves if normalise and leaf.kind == "box"]
        for leaf in space.leaves:
            if len(leaf.shape) > 3 and leaf.size > 10_000 and image_layout != "flat":
                raise UpslopeError(
                    f"{leaf.name} has shape {leaf.shape}, and an image has at most three axes. "
                    "Fold stacked frames into the channels, or set image_layout='flat'."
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
            return (*leaf.shape[1:], leaf.shape[0])
        return (*leaf.shape, 1) if self.layouts[leaf] == "greyscale" else leaf.shape

    @property
    def notes(self) -> tuple[str, ...]:
        """The layout chosen for each image."""
        return tuple(
            f"{leaf.name} {leaf.shape} is read as a {layout} image; image_layout overrides this."
            for leaf, layout in self.layouts.items()
            if layout
        )

    def init(self) -> list[Moments]:
        """Empty statistics."""
        return [
            Moments.empty(self.frame_shape(leaf)[-1:] if self.layouts[leaf] else leaf.shape)
            for leaf in self._tracked
        ]

    def observe(self, moments: list[Moments], obs: Tree) -> list[Moments]:
        """The statistics with a batch of observations added."""
        return [
            old.including(_without_outliers(old, self._arrange(leaf, leaf.pick(obs))))
            for leaf, old in zip(self._tracked, moments, strict=True)
        ]

    def __call__(
        self, moments: list[Moments], obs: Tree, earlier: Sequence[Tree] = ()
    ) -> list[Array]:
        """Each leaf of a batch of observations, ready for a network. `earlier` is newest first."""
        frames = [self._frame(moments, x) for x in reversed((obs, *earlier))]
        if not earlier:
            return frames[0]
        return [
            jnp.concatenate(parts, -1)
            if self.layouts[leaf]
            else jnp.stack(parts, -1 - len(leaf.shape))
            for leaf, *parts in zip(self.space.leaves, *frames, strict=True)
        ]

    def targets(self, moments: list[Moments], obs: Tree) -> list[Array]:
        """Each leaf of one frame as a decoder should give it: bounded images span -1 to 1."""
        leaves = []
        for leaf, value in zip(self.space.leaves, self._frame(moments, obs), strict=True):
            if self.layouts[leaf] and leaf.bounded.all():
                low, high = float(leaf.low.min()), float(leaf.high.max())
                raw = self._arrange(leaf, leaf.pick(obs)).astype(jnp.float32)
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

    def _frame(self, moments: list[Moments], obs: Tree) -> list[Array]:
        by_leaf = dict(zip(self._tracked, moments, strict=True))
        leaves = []
        for leaf in self.space.leaves:
            value = self._arrange(leaf, leaf.pick(obs))
            if leaf.kind == "discrete":
                value = value - _like(leaf.low.astype(np.int32), value)
            elif leaf in by_leaf:
                value = bounded_score(by_leaf[leaf], value)
            elif self.layouts[leaf] and leaf.dtype == np.uint8:
                value = value.astype(jnp.float32) / max(int(leaf.high.max()), 1)
            else:
                value = value.astype(jnp.float32)
            leaves.append(value)
        return leaves

    def _arrange(self, leaf: Leaf, value: Any) -> Array:
        if self.layouts[leaf] == "channels_first":
            return jnp.moveaxis(value, -3, -1)
        return jnp.asarray(value[..., None] if self.layouts[leaf] == "greyscale" else value)


def bounded_score(moments: Moments, values: Array) -> Array:
    """Standard scores, cut off so that one outlier cannot swamp a layer."""
    scores = (values.astype(jnp.float32) - _like(moments.mean, values)) * _like(
        1 / moments.scale, values
    )
    return jnp.clip(scores, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


def _without_outliers(moments: Moments, values: Array) -> Array:
    """One wild reading would otherwise inflate a scale, and flatten its entry for the whole run."""
    unknown = moments.is_empty | (moments.variance == 0)
    reach = jnp.where(unknown, jnp.inf, _MAX_COUNTED_DEVIATIONS * moments.scale)
    return jnp.clip(
        values, _like(moments.mean - reach, values), _like(moments.mean + reach, values)
    )


def flat_features(leaf: Leaf, value: Array) -> Array:
    """A leaf [..., *shape] as floats [..., n], with choices (given as indices) one-hot."""
    lead = value.shape[: value.ndim - len(leaf.shape)]
    entries = value.reshape(*lead, leaf.size)
    if leaf.kind != "discrete":
        return entries.astype(jnp.float32)
    counts = leaf.counts.ravel()
    choices = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    repeated = entries if leaf.size == 1 else entries[..., np.repeat(np.arange(leaf.size), counts)]
    return (repeated == _like(choices, repeated)).astype(jnp.float32)


def flat_size(leaf: Leaf) -> int:
    """The number of features that `flat_features` gives."""
    return int(leaf.counts.sum()) if leaf.kind == "discrete" else leaf.size


def _like(trailing: Any, values: Array) -> Array:
    return jax.lax.broadcast_to_rank(jnp.asarray(trailing), values.ndim)
