"""A tree of arrays as two rows, so that reading a slot touches two places in memory at most."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MOST_FLAGS_AS_WORDS = 8


class Packed(NamedTuple):
    """Rows [..., width]."""

    words: Array
    """32-bit numbers, and short runs of flags."""
    octets: Array
    """Images and long masks, at one byte per entry."""


class Packing:
    """Packs trees like `example`, whose leaves have the shapes of one row."""

    def __init__(self, example: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(example)
        self._places: list[tuple[int, slice]] = []
        widths = [0, 0]
        for leaf in self._leaves:
            size = math.prod(leaf.shape)
            part = int(leaf.dtype.itemsize == 1 and size > _MOST_FLAGS_AS_WORDS)
            self._places.append((part, slice(widths[part], widths[part] + size)))
            widths[part] += size
        self._widths, self.row_bytes = widths, 4 * widths[0] + widths[1]

    def zeros(self, rows: int) -> Packed:
        words, octets = self._widths
        return Packed(jnp.zeros((rows, words), jnp.uint32), jnp.zeros((rows, octets), jnp.uint8))

    def pack(self, tree: Any, rows: int) -> Packed:
        """Flatten the batch axes of the leaves, and pack them as [rows, width]."""
        parts = [[jnp.zeros((rows, 0), dtype)] for dtype in (jnp.uint32, jnp.uint8)]
        for value, leaf, (part, span) in zip(
            jax.tree.leaves(tree), self._leaves, self._places, strict=True
        ):
            flat = jnp.asarray(value, leaf.dtype).reshape(rows, span.stop - span.start)
            is_float = leaf.dtype == np.float32
            parts[part].append(
                flat.view(jnp.uint32) if is_float else flat.astype(parts[part][0].dtype)
            )
        return Packed(*(jnp.concatenate(part, axis=1) for part in parts))

    def unpack(self, packed: Packed) -> Any:
        """The inverse of `pack`, with any batch axes."""
        values = []
        for leaf, (part, span) in zip(self._leaves, self._places, strict=True):
            flat = packed[part][..., span]
            flat = flat.view(jnp.float32) if leaf.dtype == np.float32 else flat.astype(leaf.dtype)
            values.append(flat.reshape(flat.shape[:-1] + leaf.shape))
        return jax.tree.unflatten(self._structure, values)
