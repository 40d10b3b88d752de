"""What a feed asks of an algorithm, and of an add-on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from upslope.core.protocols import Actor, Dials, Metrics, Params
from upslope.core.rollout import Rollout
from upslope.core.schedules import Linear
from upslope.learning.batching import Split
from upslope.learning.phases import Batch, Phase


class Model(NamedTuple):
    """What an algorithm has learned."""

    params: Params
    """By parameter group. Only phases change them by gradient."""
    statistics: Any


class Prepared(NamedTuple):
    """A rollout with its fixed targets."""

    rows: Any
    """[T, B, ...]."""
    memory: Array
    """The recurrent state before each window, [count, B, ...]."""
    metrics: Metrics


class Algorithm(Actor, Protocol):
    """Actions, targets and named losses, with no say in which batches come when."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""

    def init(self, key: Array, dials: Dials, snapshot: Any | None) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""

    def snapshot(self, model: Model) -> Any:
        """All that acting needs."""

    def observe(self, model: Model, rollout: Rollout) -> Model:
        """Update running statistics, once per fresh rollout."""

    def prepare(
        self, model: Model, rollout: Rollout, dials: Dials, windows: Split
    ) -> tuple[Model, Prepared]:
        """Work out the targets that stay fixed while the phases run."""

    def phases(self, statistics: Any, dials: Dials) -> Sequence[Phase]:
        """The phases, in the order in which they run. Listing them reads no statistics."""

    def expose(self, statistics: Any, params: Params, batch: Batch) -> tuple[Any, Any]:
        """The networks and the minibatch, as a user's own loss sees them."""


Expose = Callable[[Params, Batch], tuple[Any, Any]]


class Addon(ABC):
    """A change to an agent's phases."""

    @property
    @abstractmethod
    def label(self) -> str:
        """How a run's config names it."""

    def dials(self) -> dict[str, Linear]:
        """Its numbers, which reach `apply` among the dials."""
        return {}

    @abstractmethod
    def apply(self, phases: dict[str, Phase], expose: Expose, dials: Dials) -> Phase:
        """One of the phases, changed."""
