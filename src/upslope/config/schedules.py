"""Schedules are data, so they can be saved, and changed without compiling again."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from upslope.core.errors import UpslopeError, brief


@dataclass(frozen=True)
class Linear:
    """Go from `start` to `end` over the first `fraction` of a run, then hold."""

    start: float
    end: float
    fraction: float = 1.0

    def __post_init__(self) -> None:
        for name in ("start", "end", "fraction"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise UpslopeError(f"Linear's {name} must be a finite number, not {brief(value)}.")
            object.__setattr__(self, name, float(value))
        if not 0 < self.fraction <= 1:
            raise UpslopeError(f"Linear's fraction must be in (0, 1], not {self.fraction}.")

    def __str__(self) -> str:
        fraction = "" if self.fraction == 1 else f", {self.fraction!r}"
        return f"Linear({self.start!r}, {self.end!r}{fraction})"


if TYPE_CHECKING:
    Scheduled = Any  # Inside an agent's methods it is an array.
else:
    Scheduled = float | Linear
"""The type of a hyperparameter that takes a number or a schedule."""


def as_schedule(value: float | Linear) -> Linear:
    """A number as the schedule that holds it."""
    return value if isinstance(value, Linear) else Linear(value, value)
