"""What a rule is given and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from upslope.core.protocols import Metrics

Losses = dict[str, Array]


class Objective(NamedTuple):
    """What to minimise. The rule does the differentiating, so it sees every loss by name."""

    losses: Callable[[Any], tuple[Losses, Metrics]]
    """From parameters to scalar losses, and to diagnostics that are only reported."""


class Rule(Protocol):
    """Turns an objective into new parameters, for any pytree of float arrays."""

    def init(self, params: Any) -> Any:
        """The rule's state before its first step."""

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array
    ) -> tuple[Any, Any, "Report"]:
        """New parameters, the new state, and what happened."""


class Report(NamedTuple):
    """One step, measured at the parameters it started from."""

    losses: Losses
    diagnostics: Metrics
    """The objective's."""
    metrics: Metrics
    """The rule's own, such as gradient norms."""
