"""Parts of an observation by key: those that are ignored, and those that are sets of rows."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral
from typing import Any, NewType

import gymnasium as gym
import numpy as np

from upslope.core.errors import UpslopeError, brief, unknown_name

Key = NewType("Key", str)
"""A part of an observation or an action. Slashes join nested keys, and "" is the whole."""

Path = tuple[str | int, ...]

MAX_DEPTH = 100
MOST_ROWS = 4_096
GOALS = ("achieved_goal",), ("desired_goal",)
"""The paths of the two goals in Gymnasium-Robotics' interface."""
_ARRAYS = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


@dataclass(frozen=True)
class Set:
    """A part of the observation whose rows have no order, and whose count of rows may vary.

    Args:
        key: A Box of shape [rows, features], or a Sequence of vectors. "" is the whole observation.
        valid: The key whose entries flag the real rows. Without it, rows of zeros are padding.
        action: `True`, or the key of a Discrete action, if that action picks a row. Any choices
            after the last row are ordinary ones, such as to wait.
        most: The most rows of a Sequence.
        size: The features of each row's embedding.
        attention: Let rows attend to each other before they are pooled.
    """

    key: str = ""
    valid: str | None = None
    action: bool | str | None = None
    _: KW_ONLY
    most: int | None = None
    size: int = 64
    attention: bool = False

    def __post_init__(self) -> None:
        kinds = {"key": str, "valid": str | None, "action": bool | str | None, "attention": bool}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                wanted = "true or false" if kind is bool else "a key"
                raise UpslopeError(f"A set's {name} must be {wanted}, not {brief(value)}.")
        for name in ("size",) if self.most is None else ("size", "most"):
            if not (
                isinstance(value := getattr(self, name), Integral) and 0 < int(value) <= MOST_ROWS
            ):
                raise UpslopeError(
                    f"A set's {name} must be a whole number from 1 to {MOST_ROWS:,}, not "
                    f"{brief(value)}."
                )
            object.__setattr__(self, name, int(value))


def set_arguments(rows: Set) -> dict[str, Any]:
    """A set's key, and those of its other arguments that differ from their defaults."""
    usual = asdict(Set())
    return {name: x for name, x in asdict(rows).items() if name == "key" or x != usual[name]}


class PaddedRows(gym.spaces.Box):
    """A Sequence of vectors, padded with rows of zeros. An added last column is 1 in real rows."""

    @classmethod
    def of(cls, row: gym.spaces.Box, most: int) -> "PaddedRows":
        low, high = np.append(np.minimum(row.low, 0), 0), np.append(np.maximum(row.high, 0), 1)
        low, high = (np.tile(x.astype(row.dtype), (most, 1)) for x in (low, high))
        return cls(low, high, dtype=row.low.dtype.type)


@dataclass(frozen=True)
class ObservationKeys:
    """What an agent's settings say about the parts of an observation."""

    ignore: tuple[str, ...] = ()
    sets: tuple[Set, ...] = ()
    optional: tuple[str, ...] = ()
    """Keys that are ignored if they are there."""

    @classmethod
    def readable(cls, space: Any) -> "ObservationKeys":
        """Keys under which any observation can be stored, for as much as is made of arrays."""
        sets = tuple(Set(key, most=MOST_ROWS) for key in _unreadable(space, sequences=True))
        return cls(tuple(_unreadable(space, sequences=False)), sets)

    def applied(self, space: Any) -> Any:
        """A space without the ignored parts, and with each Sequence that is a set padded."""
        parts = {key_of(path): part for path, part in nodes(space)}
        for key in (x for x in (*self.ignore, *(x.key for x in self.sets)) if x not in parts):
            raise unknown_key(key, parts)
        space = without(space, (*self.ignore, *self.optional))
        for rows in self.sets:
            if isinstance(part := parts[rows.key], gym.spaces.Sequence):
                space = _replaced(space, (), {rows.key: _padded(rows, part)})
        self._refuse_unreadable(space)
        return space

    def _refuse_unreadable(self, space: Any) -> None:
        for key in _unreadable(space, sequences=True):
            raise UpslopeError(
                f"{_named(key)} is a Sequence. Say how long it can be, as in the agent's "
                f'sets=[up.Set("{key}", most=20)].'
            )
        if (keys := _unreadable(space, sequences=False)) and all(keys):
            kind = type(next(x for path, x in nodes(space) if key_of(path) == keys[0])).__name__
            listed = [*self.ignore, *keys]
            raise UpslopeError(
                f"{_named(keys[0])} is a {kind} space, which no agent can take. Leave it out with "
                f"the agent's ignore={json.dumps(listed, ensure_ascii=False)} (or --ignore "
                f"{shlex.join(listed)}), or express it with Box, Discrete, MultiDiscrete or "
                "MultiBinary."
            )


ALL_KEYS = ObservationKeys()


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def is_under(path: Path, keys: tuple[str, ...]) -> bool:
    """Whether a path is that of one of the keys, or of a part of one."""
    return any(key_of(path[:length]) in keys for length in range(len(path) + 1))


def unknown_key(key: str, known: Any, kind: str = "observation") -> UpslopeError:
    """The error for a key that a space lacks."""
    keys = [x for x in known if x]
    return unknown_name(f"{kind} key", key, keys, "" if keys else f"The {kind} has no keys.")


def children(space: Any) -> Mapping[Any, Any] | None:
    """The parts of a Dict or a Tuple."""
    if isinstance(space, gym.spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, gym.spaces.Tuple) else None


def nodes(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A space and all its parts, parents first."""
    if len(path) > MAX_DEPTH:
        raise UpslopeError(f"A space is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    yield path, space
    for key, child in (children(space) or {}).items():
        yield from nodes(child, (*path, key))


def without(space: Any, keys: tuple[str, ...]) -> Any:
    """A space less some keys. A Tuple keeps an empty place for each."""
    return _replaced(space, (), dict.fromkeys(keys)) if keys else space


def _replaced(space: Any, path: Path, changes: Mapping[str, Any]) -> Any:
    if key_of(path) in changes:
        return gym.spaces.Tuple([]) if changes[key_of(path)] is None else changes[key_of(path)]
    if (parts := children(space)) is None:
        return space
    new = {key: _replaced(child, (*path, key), changes) for key, child in parts.items()}
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(new.values())
    is_kept = {key: changes.get(key_of((*path, key)), True) is not None for key in new}
    return gym.spaces.Dict([(key, child) for key, child in new.items() if is_kept[key]])


def _padded(rows: Set, space: gym.spaces.Sequence) -> PaddedRows:
    if not _is_vectors(space):
        raise UpslopeError(
            f"{_named(rows.key)} must be a Sequence of Boxes with one axis, not of "
            f"{space.feature_space}."
        )
    if not rows.most:
        raise UpslopeError(
            f"{_named(rows.key)} is a Sequence. Give its Set most=, the most rows; or on the "
            f"command line, --sets '{{key: \"{rows.key}\", most: 20}}'."
        )
    assert isinstance(space.feature_space, gym.spaces.Box)
    return PaddedRows.of(space.feature_space, rows.most)


def _is_vectors(space: Any) -> bool:
    row = space.feature_space if isinstance(space, gym.spaces.Sequence) else None
    return isinstance(row, gym.spaces.Box) and len(row.shape) == 1


def _unreadable(space: Any, *, sequences: bool) -> list[str]:
    """The keys of the Sequences of vectors, or else of the other spaces that are not arrays."""
    return [
        key_of(path)
        for path, part in nodes(space)
        if isinstance(part, gym.Space) and not isinstance(part, _ARRAYS) and children(part) is None
        if _is_vectors(part) == sequences
    ]


def _named(key: str) -> str:
    return "observation" + "".join(f'["{part}"]' for part in key.split("/") if key)
