"""One array of an observation or an action, and the conversions at the environment's boundary.

Inside the library a choice is an index from 0, and a bounded continuous action spans [-1, 1].
This module imports no JAX, so that environment workers start quickly; functions that serve both
collectors take the array module as `xp`.
"""

import dataclasses
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief
from upslope.core.observation_keys import Path, Set

Tree = Any
"""Arrays nested in dicts and tuples."""

_NO_BOUND = 1e15  # People write "no bound" as the largest float32 or as sys.maxsize.
INT32 = np.iinfo(np.int32)
_NUMBERS = Real, Decimal, np.bool_


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation or an action. `low` and `high` are inclusive."""

    name: str
    path: Path
    kind: Literal["box", "discrete", "binary"]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    offset: NDArray[np.float64] | None = None
    """What is taken off an observed Box before the cast to float32, which would erase changes."""
    is_flat: bool = False
    """Whether it is read as a vector, whatever its axes suggest."""
    is_precise: bool = False
    """Whether it is stored in float64, as it is while offsets are being chosen."""
    rows: Set | None = None
    """If it is a set: which rows are real, and what picks one. They all have the same offset."""
    is_sequence: bool = False
    """Whether it is a `PaddedRows`, whose values may come as a sequence of rows."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """The number of choices for each entry of a leaf that is not a Box."""
        return np.asarray(self.high - self.low + 1, np.int64)

    @cached_property
    def stored(self) -> np.dtype[Any]:
        """The dtype of this leaf in a stored observation."""
        if self.kind != "box":
            return np.dtype(np.int32)
        return np.dtype(np.uint8 if self.dtype == np.uint8 else "f8" if self.is_precise else "f4")

    @property
    def plain_shape(self) -> tuple[int, ...] | None:
        """The shape of an array that, in one of `plain_dtypes`, needs no `conform`."""
        return self.shape if self.offset is None else None

    @cached_property
    def plain_dtypes(self) -> frozenset[np.dtype[Any]]:
        """The dtypes whose every value the stored dtype holds."""
        return frozenset(x for x in map(np.dtype, "?bBhHiIefd") if np.can_cast(x, self.stored))

    def shifted(self, values: Any, sign: int) -> Any:
        """NumPy or JAX values [..., *shape], plus or minus any offset in their own precision."""
        if self.offset is None:
            return values
        offset = self.offset[(None,) * (values.ndim - self.offset.ndim)]
        if values.dtype.kind == "i" and (offset == offset.astype(values.dtype)).all():
            offset = offset.astype(values.dtype)
        return values + sign * offset

    @cached_property
    def _counts_from_zero(self) -> bool:
        return self.kind != "box" and not self.low.any()

    @cached_property
    def unit(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The centre and half-width that map [-1, 1] onto a Box.

        An entry that lacks a bound keeps its own units, centred as near 0 as leaves it room.
        """
        low, high = self._limits
        centre = np.where(self.bounded, (low + high) / 2, np.clip(0.0, low + 1, high - 1))
        return np.asarray(centre), np.where(self.bounded, (high - low) / 2, 1.0)

    @cached_property
    def bounded(self) -> NDArray[np.bool_]:
        """Which entries have both bounds."""
        low, high = self._limits
        return np.asarray((low > -_NO_BOUND) & (high < _NO_BOUND))

    @property
    def free(self) -> NDArray[np.bool_]:
        """Which entries of a Box can vary, [size]: false where the two bounds are equal."""
        return self.unit[1].ravel() > 0

    @cached_property
    def _limits(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        return (
            np.where((low > -_NO_BOUND) & (low != INT32.min), low, -_NO_BOUND),
            np.where((high < _NO_BOUND) & (high != INT32.max), high, _NO_BOUND),
        )

    def pick(self, tree: Tree) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                tree = tree[key]
        except (LookupError, TypeError):
            raise UpslopeError(
                f"{self.name} is declared in the space but missing from the value, "
                f"a {type(tree).__name__}: {brief(tree)}."
            ) from None
        return tree

    def conform(self, value: Any, lead: tuple[int, ...] = ()) -> NDArray[Any]:
        """A fresh copy of an observed value in the stored dtype, with `lead` as batch axes."""
        is_plain = type(value) is np.ndarray and value.dtype is self.stored and self.offset is None
        if is_plain and value.shape == lead + self.shape:
            return value.copy()  # type: ignore[no-any-return]
        try:
            given = self._padded(value, lead) if self.is_sequence else np.asarray(value)
            if given.dtype == object and all(isinstance(x, _NUMBERS) for x in given.flat):
                given = given.astype(np.float64)  # As a row of a table with mixed columns is.
            if given.dtype.kind not in "biuf":
                raise ValueError(given.dtype)
        except (TypeError, ValueError):
            raise UpslopeError(f"{self.name} must be numeric, but is {brief(value)}.") from None
        self.check_shape(given.shape, lead)
        given = given.reshape(lead + self.shape)
        with np.errstate(all="ignore"):  # An overflow is reported later, as a non-finite value.
            stored = np.asarray(self.shifted(given, -1)).astype(self.stored)
        if self.stored.kind != "f" and given.dtype != self.stored and (stored != given).any():
            raise UpslopeError(
                f"{self.name} holds {given[stored != given].flat[0]}, which is not a value of its "
                f"space, with dtype {self.dtype}. Correct the value or the space."
            )
        return stored

    def _padded(self, rows: Any, lead: tuple[int, ...]) -> NDArray[Any]:
        if getattr(rows, "shape", None) == lead + self.shape:
            return np.asarray(rows)
        if lead:
            return np.stack([self._padded(x, lead[1:]) for x in rows])
        (most, width), padded = self.shape, np.zeros(self.shape)
        if len(rows) > most:
            raise UpslopeError(
                f"{self.name} has {len(rows):,} rows, and its Set has most={most}. Raise that."
            )
        if shapes := {np.shape(row) for row in rows} - {(width - 1,)}:
            raise UpslopeError(f"{self.name} has a row of shape {min(shapes)}, not ({width - 1},).")
        padded[: len(rows), :-1], padded[: len(rows), -1] = np.reshape(rows, (-1, width - 1)), 1
        return padded

    def check_shape(self, shape: tuple[int, ...], lead: tuple[int, ...] = ()) -> None:
        """Raise if a shape differs from the declared one. One number may come in any shape."""
        lone_number = self.size == 1 == math.prod(shape[len(lead) :]) and shape[: len(lead)] == lead
        if shape != lead + self.shape and not lone_number:
            raise UpslopeError(
                f"{self.name} has shape {shape}, but its space calls for {lead + self.shape}. "
                "Correct the value or the space."
            )

    def from_env(self, action: Any, lead: tuple[int, ...]) -> NDArray[Any]:
        """The inverse of `to_env`, for a batch of actions. A Box action may be out of bounds."""
        if self.kind == "box":
            given = dataclasses.replace(self, dtype=np.dtype(np.float32)).conform(action, lead)
            centre, half_width = self.unit
            if not np.isfinite(given).all():
                raise UpslopeError(f"{self.name} is not finite.")
            scaled = (given - centre) / np.where(half_width > 0, half_width, np.inf)
            return np.asarray(scaled, np.float32)
        given = self.conform(action, lead)
        if ((given < self.low) | (given > self.high)).any():
            raise UpslopeError(f"{self.name} is outside its space, {self.low} to {self.high}.")
        return np.asarray(given - self.low, np.int32)

    def to_env(self, action: Any, xp: ModuleType) -> Any:
        """An internal action as the environment takes it: in its units, bounds and dtype."""
        dtype = self.dtype if xp is np else _narrowed(self.dtype)
        if self._counts_from_zero:
            return xp.array(action, dtype)
        lead = (None,) * (action.ndim - len(self.shape))
        if self.kind != "box":
            return xp.asarray(action + self.low.astype(np.int32)[lead], dtype)
        centre, half_width = self.unit[0][lead], self.unit[1][lead]
        value = centre + half_width * action
        if self.dtype.kind != "f":
            value = xp.round(value)
        low, high = self.low.astype(np.float64)[lead], self.high.astype(np.float64)[lead]
        return xp.asarray(xp.minimum(xp.maximum(value, low), high), dtype)


def _narrowed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype as JAX holds it: in at most 32 bits."""
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype
