"""What every batch of environments stepped from Python looks like, whatever is behind it."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief
from upslope.core.masks import MASK_KEYS
from upslope.core.rollout import Outcome, View
from upslope.core.spaces import Tree

_MAX_INFO_DEPTH = 3


class Stepped(NamedTuple):
    """One step of every copy. Copies whose episode ended have been reset."""

    outcome: Outcome
    view: View
    infos: dict[int, dict[str, float]]
    """The numbers in the last info of each copy whose episode ended."""
    real: NDArray[np.bool_] | bool = True
    """False for a copy that spent this step on its reset, and made no transition."""


class HostBatch(Protocol):
    """Copies of one environment, stepped together."""

    @property
    def size(self) -> int:
        """The number of copies."""

    def reset(self, seed: int | None) -> View:
        """Start new episodes everywhere. Copy i is seeded with `seed + i`."""

    def step(self, actions: Tree) -> Stepped:
        """Apply a batch of environment-ready actions."""

    def close(self) -> None:
        """Release whatever the batch itself opened."""


class Episode(NamedTuple):
    """A finished episode."""

    copy: int
    total_reward: float
    length: int
    info: dict[str, float]


class Ledger:
    """Keeps each copy's return and length until its episode ends."""

    def __init__(self, size: int) -> None:
        self.returns = np.zeros(size)
        self.lengths = np.zeros(size, np.int64)

    def record(self, stepped: Stepped) -> list[Episode]:
        """Count a step and return the episodes that it ended."""
        self.returns += stepped.outcome.reward
        self.lengths += stepped.real
        return [self.close(copy, info) for copy, info in stepped.infos.items()]

    def close(self, copy: int, info: dict[str, float]) -> Episode:
        """End a copy's episode."""
        episode = Episode(copy, float(self.returns[copy]), int(self.lengths[copy]), info)
        self.returns[copy] = self.lengths[copy] = 0
        return episode


def info_entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of an info, with the keys of nested dicts joined by slashes."""
    if isinstance(info, Mapping) and prefix.count("/") < _MAX_INFO_DEPTH:
        for key, value in info.items():
            if isinstance(value, Mapping):
                yield from info_entries(value, f"{prefix}{key}/")
            elif key not in MASK_KEYS:
                yield f"{prefix}{key}", value


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers and flags of an info."""
    numbers = {}
    for name, value in info_entries(info):
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()  # noqa: PLW2901
        if isinstance(value, Real) and math.isfinite(value):
            numbers[name] = float(value)
    return numbers


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Refuse anything but Gymnasium's five values."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise UpslopeError(
            "step must return 5 values (observation, reward, terminated, truncated, info), but "
            f"returned {describe_count(result)}. The old Gym API's `done` cannot tell a time limit "
            "from a true ending: split it into terminated and truncated."
        )
    return result[0], result[1], result[2], result[3], result[4]


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """Refuse anything but Gymnasium's observation and info."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise UpslopeError(
            f"reset must return (observation, info), but returned {describe_count(result)}. "
            "Returning the observation alone is the old Gym API."
        )
    if not isinstance(result[1], Mapping | None):
        raise UpslopeError(
            f"reset must return (observation, info), with a dict as info, not {brief(result[1])}."
        )
    return result[0], result[1]


def describe_count(result: Any) -> str:
    """How many values a call returned, for a message."""
    if isinstance(result, tuple | list):
        return f"{len(result)} values"
    return f"one {type(result).__name__}"
