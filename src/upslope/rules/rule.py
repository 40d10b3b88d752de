"""What a rule is given and what it gives back."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError, brief
from upslope.core.interfaces import Metrics

Losses = dict[str, Array]


class Objective(NamedTuple):
    """What to minimize. The rule does the differentiating, so it sees every loss by name."""

    losses: Callable[[Any], Any]
    """From parameters to a dict of scalar losses, or to that and a dict of diagnostics."""
    divergence: Callable[[Any], Array] | None = None
    """For trust regions: from parameters to their distance from those the step starts at."""

    def total(self, params: Any) -> tuple[Array, tuple[Losses, Metrics]]:
        """The sum of the losses, with the losses and the diagnostics."""
        result = self.losses(params)
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses, diagnostics = result if is_pair else (result, {})
        if not isinstance(losses, Mapping) or not losses:
            raise UpslopeError(
                f"An objective must return a dict of named losses, not {type(result).__name__}."
            )
        for name, loss in losses.items():
            if jnp.shape(loss):
                raise UpslopeError(f"The loss {name!r} must be a scalar, not {jnp.shape(loss)}.")
        return jnp.asarray(sum(losses.values())), (dict(losses), diagnostics)


class Report(NamedTuple):
    """One step. Losses and diagnostics are those of the parameters it started from."""

    losses: Losses
    diagnostics: Metrics
    """What the objective returned beside its losses."""
    metrics: Metrics
    """The rule's own scalars, such as gradient norms."""


class Rule(Protocol):
    """Turns an objective into new parameters. Both methods are pure."""

    def init(self, params: Any) -> Any:
        """The rule's state before its first step."""

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array | None = None
    ) -> tuple[Any, Any, Report]:
        """New parameters, the new state, and what happened."""


def require_objective(objective: Any) -> None:
    """Raise if given anything but an `Objective`, such as its bare loss function."""
    if not isinstance(objective, Objective):
        raise UpslopeError(f"A rule takes Objective(losses), not a {type(objective).__name__}.")


def require_range(name: str, value: Any, holds: Callable[[Any], bool], expected: str) -> None:
    """Check a rule's hyperparameter. A traced one comes from a setting, which has been checked."""
    if not isinstance(value, Array) and not (isinstance(value, Real) and holds(value)):
        raise UpslopeError(f"{name} must be {expected} (a plain number), not {brief(value)}.")
