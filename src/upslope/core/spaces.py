"""Gymnasium spaces as trees of leaves, and the conversions at their boundary.

Inside the library a choice is an index from 0, and a bounded continuous action spans [-1, 1].
This module imports no JAX, so that environment workers start quickly; functions that serve both
collectors take the array module as `xp`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from types import ModuleType
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import MisfitError, UpslopeError, brief
from upslope.core.observation_keys import (
    ALL_KEYS,
    GOALS,
    MAX_DEPTH,
    ObservationKeys,
    PaddedRows,
    Set,
    children,
    is_under,
    key_of,
    without,
)

Tree = Any
"""Arrays nested in dicts and tuples."""

_NO_BOUND = 1e15  # People write "no bound" as the largest float32 or as sys.maxsize.
_INT32 = np.iinfo(np.int32)
_NUMBERS = Real, Decimal, np.bool_


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation or an action. `low` and `high` are inclusive."""

    name: str
    path: tuple[str | int, ...]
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
        """Those whose every value the stored dtype holds."""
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

    @cached_property
    def _limits(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        return (
            np.where((low > -_NO_BOUND) & (low != _INT32.min), low, -_NO_BOUND),
            np.where((high < _NO_BOUND) & (high != _INT32.max), high, _NO_BOUND),
        )

    def pick(self, tree: Tree) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                tree = tree[key]
        except (LookupError, TypeError):
            raise UpslopeError(
                f"{self.name} is declared in the space but missing from the value {brief(tree)}."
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
                f"declared dtype {self.dtype}. Correct the value or the space."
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


class Space:
    """A Gymnasium space as its leaves, in JAX's order: dict keys sorted, tuple slots in turn."""

    def __init__(self, space: Any, name: str, leaves: Sequence[Leaf] = ()) -> None:
        self.gym: gym.Space[Any] = space
        self.name = name
        self.declared_leaves = tuple(leaves or _walk(space, name, ()))
        self.leaves = tuple(sorted(self.declared_leaves, key=lambda leaf: leaf.path))
        if not any(leaf.size for leaf in self.leaves):
            raise UpslopeError(f"The {name} space {space} is empty. Give it at least one value.")
        self._build = _builder(space, (), {leaf.path: i for i, leaf in enumerate(self.leaves)})

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.gym, self.name, self.declared_leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return repr(self.gym), *(
            (x.path, x.low.tobytes(), x.high.tobytes(), x.is_flat, x.is_precise)
            + (() if x.offset is None else (x.offset.tobytes(),))
            for x in self.declared_leaves
        )

    def changed(self, changes: Callable[[Leaf], Mapping[str, Any]]) -> "Space":
        """A copy with the fields that `changes` gives for each leaf."""
        leaves = [dataclasses.replace(leaf, **changes(leaf)) for leaf in self.declared_leaves]
        return Space(self.gym, self.name, leaves)

    def without(self, keys: tuple[str, ...]) -> "Space":
        """The space less the parts under some keys."""
        kept = [leaf for leaf in self.declared_leaves if not is_under(leaf.path, keys)]
        return Space(without(self.gym, keys), self.name, kept) if keys else self

    def real_rows(self, leaf: Leaf, obs: Tree) -> Any:
        """Which rows of a set are not padding, [batch, rows], in a batch of NumPy observations."""
        values, valid = leaf.pick(obs), leaf.rows and leaf.rows.valid
        for flags in (
            x for x in self.leaves if key_of(x.path) == valid and x.size >= leaf.shape[0]
        ):
            return flags.pick(obs).reshape(len(values), -1)[:, : leaf.shape[0]] != 0
        return (values != leaf.shifted(np.zeros(leaf.shape), -1).astype(values.dtype)).any(axis=-1)

    @property
    def sets(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.rows and len(leaf.shape) == 2]

    @property
    def stored_bytes(self) -> int:
        """The size of one stored observation."""
        return sum(leaf.size * leaf.stored.itemsize for leaf in self.leaves)

    def blank(self, *lead: int) -> Tree:
        """Stored observations of all zeros, with these batch axes."""
        return self.map(lambda leaf: np.zeros((*lead, *leaf.shape), leaf.stored))

    def nest(self, values: Sequence[Any]) -> Tree:
        """Arrange one value per leaf in the shape of the space."""
        return self._build(values)

    def map(self, function: Callable[..., Any], *trees: Tree) -> Tree:
        """Call `function(leaf, *parts)` for each leaf and nest the results."""
        if not self.leaves[0].path:  # The common case, which a host loop meets at every step.
            return function(self.leaves[0], *trees)
        return self._build(
            [function(leaf, *[leaf.pick(tree) for tree in trees]) for leaf in self.leaves]
        )

    def to_env(self, action: Tree, xp: ModuleType = np) -> Tree:
        """Internal actions, with any batch axes, as the environment takes them."""
        return self.map(lambda leaf, part: leaf.to_env(part, xp), action)

    def unbatch(self, actions: Tree) -> list[Tree]:
        """Split a batch of environment-ready actions into values that the space contains."""
        if not self.leaves[0].path and (self.leaves[0].kind != "box" or self.leaves[0].shape):
            return list(actions)
        columns = []
        for leaf in self.leaves:
            batch = leaf.pick(actions)
            scalars_as_arrays = leaf.kind == "box" and not leaf.shape
            columns.append([np.array(x) for x in batch] if scalars_as_arrays else list(batch))
        return [self._build(values) for values in zip(*columns, strict=True)]


class Spaces(NamedTuple):
    """The observation space and the action space."""

    observation: Space
    action: Space

    @classmethod
    def of(
        cls, observation_space: Any, action_space: Any, keys: ObservationKeys | None = ALL_KEYS
    ) -> "Spaces":
        """Read two Gymnasium spaces. Every leaf that the `keys` keep must be an array.

        With `None`, whatever is not made of arrays is left out.
        """
        keys = keys or ObservationKeys.readable(observation_space)
        observation = Space(keys.applied(observation_space), "observation")
        if sets := {x.key: {"rows": x} for x in keys.sets}:
            observation = observation.changed(lambda x: sets.get(key_of(x.path), {}))
        return cls(observation, Space(action_space, "action"))

    def read_like(self, other: "Spaces") -> "Spaces":
        """These spaces, with observations stored and read as those of matching ones are."""
        theirs = {leaf.path: leaf for leaf in other.observation.leaves}
        space = self.observation.changed(
            lambda x: {"offset": theirs[x.path].offset, "is_flat": theirs[x.path].is_flat}
        )
        return self._replace(observation=space)

    def require_match(self, other: "Spaces", owner: str) -> None:
        """Raise unless weights made for these spaces fit the `other` ones."""
        for ours, theirs in zip(self, other, strict=True):
            if [_fit(leaf, ours) for leaf in ours.leaves] != [
                _fit(leaf, theirs) for leaf in theirs.leaves
            ]:
                raise MisfitError(
                    f"{owner} was made for the {ours.name} space {ours.gym}, but the environment "
                    f"has {theirs.gym}. Use an environment with the same spaces."
                )


def has_goals(space: Space) -> bool:
    """Whether an observation has an achieved goal and a desired one, stored alike."""
    forms = [(x.kind, x.shape, x.stored) for x in space.leaves if x.path in GOALS]
    return len(forms) == len(GOALS) and len(set(forms)) == 1


def _narrowed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype as JAX holds it: in at most 32 bits."""
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype


def _fit(leaf: Leaf, space: Space) -> tuple[Any, ...]:
    if leaf.kind != "box":
        values = leaf.low.tolist(), leaf.high.tolist()
    elif space.name == "action":
        values = leaf.unit[0].astype(np.float32).tolist(), leaf.unit[1].astype(np.float32).tolist()
    else:
        values = None, None
    return leaf.path, leaf.kind, leaf.shape, values


def _walk(space: Any, name: str, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if (parts := children(space)) is None:
        yield _leaf(space, name, path)
        return
    if len(path) >= MAX_DEPTH:
        raise UpslopeError(f"A space is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if {type(key) for key in parts} not in (set(), {str}, {int}):
        raise UpslopeError(
            f"The keys of {name} must be all strings or all integers, but are {list(parts)}."
        )
    for key, child in parts.items():
        shown = f'"{key}"' if isinstance(key, str) else key
        yield from _walk(child, f"{name}[{shown}]", (*path, key))


def _leaf(space: Any, name: str, path: tuple[str | int, ...]) -> Leaf:
    kinds = gym.spaces
    if isinstance(space, kinds.Box):
        form = space.shape, np.dtype(space.dtype), space.low, space.high
        return Leaf(name, path, "box", *form, is_sequence=isinstance(space, PaddedRows))
    if isinstance(space, kinds.MultiBinary):
        zeros = np.zeros(space.shape, np.int64)
        shape = tuple(map(int, space.shape))
        return Leaf(name, path, "binary", shape, np.dtype(space.dtype), zeros, np.array(zeros + 1))
    if isinstance(space, kinds.Discrete | kinds.MultiDiscrete):
        low = np.array(space.start, np.int64)
        high = np.array(low + (space.n if isinstance(space, kinds.Discrete) else space.nvec) - 1)
        if (low < _INT32.min).any() or (high > _INT32.max).any():
            raise UpslopeError(f"{name} has choices beyond 32-bit integers. Use a Box for it.")
        return Leaf(name, path, "discrete", low.shape, np.dtype(space.dtype), low, high)
    if type(space).__module__.startswith("gym."):
        raise UpslopeError(f"{name} is a space of the old gym package. Port it to gymnasium.")
    raise UpslopeError(
        f"{name} is a {type(space).__name__} space, which no agent can take. Express it with Box, "
        "Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple as needed."
    )


def _builder(
    space: Any, path: tuple[str | int, ...], positions: Mapping[tuple[str | int, ...], int]
) -> Callable[[Sequence[Any]], Tree]:
    if (nested := children(space)) is None:
        position = positions[path]
        return lambda values: values[position]
    parts = {key: _builder(child, (*path, key), positions) for key, child in nested.items()}
    if isinstance(space, gym.spaces.Dict):
        return lambda values: {key: part(values) for key, part in parts.items()}
    return lambda values: tuple(part(values) for part in parts.values())
