"""Gymnasium spaces as trees of leaves. Like `leaf`, it imports no JAX."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upslope.core.errors import MisfitError, UpslopeError
from upslope.core.leaf import INT32, Leaf, Tree
from upslope.core.observation_keys import (
    ALL_KEYS,
    GOALS,
    MAX_DEPTH,
    ObservationKeys,
    PaddedRows,
    Path,
    children,
    is_under,
    key_of,
    without,
)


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


def _fit(leaf: Leaf, space: Space) -> tuple[Any, ...]:
    """What must be equal in two leaves for the same weights to fit both."""
    if leaf.kind != "box":
        values = leaf.low.tolist(), leaf.high.tolist()
    elif space.name == "action":
        values = leaf.unit[0].astype(np.float32).tolist(), leaf.unit[1].astype(np.float32).tolist()
    else:
        values = None, None
    return leaf.path, leaf.kind, leaf.shape, values


def _walk(space: Any, name: str, path: Path) -> Iterator[Leaf]:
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


def _leaf(space: Any, name: str, path: Path) -> Leaf:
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
        if (low < INT32.min).any() or (high > INT32.max).any():
            raise UpslopeError(f"{name} has choices beyond 32-bit integers. Use a Box for it.")
        return Leaf(name, path, "discrete", low.shape, np.dtype(space.dtype), low, high)
    if type(space).__module__.startswith("gym."):
        raise UpslopeError(f"{name} is a space of the old gym package. Port it to gymnasium.")
    raise UpslopeError(
        f"{name} is a {type(space).__name__} space, which no agent can take. Express it with Box, "
        "Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple as needed."
    )


def _builder(
    space: Any, path: Path, positions: Mapping[Path, int]
) -> Callable[[Sequence[Any]], Tree]:
    if (nested := children(space)) is None:
        position = positions[path]
        return lambda values: values[position]
    parts = {key: _builder(child, (*path, key), positions) for key, child in nested.items()}
    if isinstance(space, gym.spaces.Dict):
        return lambda values: {key: part(values) for key, part in parts.items()}
    return lambda values: tuple(part(values) for part in parts.values())
