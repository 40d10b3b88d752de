"""Statistics of many small arrays, held as those of one vector so that they cost no more."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

Shapes = tuple[tuple[int, ...] | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joined:
    """Stands for a list of like pytrees, as which it is saved, and can be read outside `jit`."""

    shapes: Shapes = field(metadata={"static": True})
    """For each item, its shape if that is a part of `flat`, or else `None`."""
    flat: Any
    """Arrays whose last axis holds those items' entries in turn; `None` if there are none."""
    others: list[Any]

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Any]:
        flat, others, end = jax.tree.map(_on_host, self.flat), iter(self.others), 0
        for shape in self.shapes:
            if shape is None:
                yield next(others)
            else:
                span = slice(end, end := end + math.prod(shape))
                yield jax.tree.map(lambda x, s=span, to=shape: _part(x, s, to), flat)

    def holding(self, items: Sequence[Any]) -> "Joined":
        """One of the same form, with these items of NumPy arrays."""
        pairs = list(zip(items, self.shapes, strict=True))

        def join(like: Any, *parts: Any) -> Any:
            return np.concatenate([x.reshape(*like.shape[:-1], -1) for x in parts], axis=-1)

        flat = jax.tree.map(join, self.flat, *(x for x, shape in pairs if shape is not None))
        return Joined(self.shapes, flat, [x for x, shape in pairs if shape is None])


def as_lists(tree: Any) -> Any:
    """A pytree with a list for each `Joined`."""
    return jax.tree.map(lambda x: list(x) if _is_joined(x) else x, tree, is_leaf=_is_joined)


def joined_like(template: Any, tree: Any) -> Any:
    """The inverse of `as_lists`."""
    return jax.tree.map(
        lambda like, x: like.holding(x) if _is_joined(like) else x,
        template,
        tree,
        is_leaf=_is_joined,
    )


def _is_joined(node: Any) -> bool:
    return isinstance(node, Joined)


def _on_host(array: Any) -> NDArray[Any]:
    is_shape = isinstance(array, jax.ShapeDtypeStruct)
    return np.zeros(array.shape, array.dtype) if is_shape else np.asarray(array)


def _part(array: NDArray[Any], span: slice, shape: tuple[int, ...]) -> NDArray[Any]:
    return array[..., span].reshape(array.shape[:-1] + shape).copy()
