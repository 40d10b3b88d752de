"""What a feed asks of an algorithm, and of an add-on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from upslope.core.protocols import Actor, Dials, Metrics, Params
from upslope.core.rollout import Rollout
from upslope.core.schedules import Linear
from upslope.learning.batching import Split
from upslope.learning.phases import Batch, Phase
from upslope.replay.ring import Window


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

    def observe(self, model: Model, rollout: Rollout, dials: Dials) -> Model:
        """Update running statistics, once per fresh rollout."""

    def phases(self, statistics: Any, dials: Dials) -> Sequence[Phase]:
        """The phases, in the order in which they run. Listing them reads no statistics."""

    def expose(
        self, statistics: Any, dials: Dials, params: Params, batch: Batch
    ) -> tuple[Any, Any]:
        """The networks and the minibatch, as a user's own loss sees them."""


class EpochAlgorithm(Algorithm, Protocol):
    """One that learns from each rollout while it is fresh."""

    def prepare(
        self, model: Model, rollout: Rollout, dials: Dials, windows: Split
    ) -> tuple[Model, Prepared]:
        """Work out the targets that stay fixed while the phases run."""


class ReplayAlgorithm(Algorithm, Protocol):
    """One that learns from stored windows."""

    def warmed(self, model: Model, is_warming: Array) -> Model:
        """The model, told whether warm-up is still going on."""

    def slots(self, model: Model, rollout: Rollout) -> tuple[Any, Any]:
        """What to store of each row, and of its successor."""

    def cut(self, statistics: Any, dials: Dials, window: Window, importance: Array, /) -> Any:
        """A sample: all that can be worked out from windows without weights."""

    def batch(self, model: Model, sample: Any, dials: Dials, key: Array) -> Batch:
        """A sample with the targets that stay fixed while the phases run."""

    def errors(self, model: Model, batch: Batch, dials: Dials) -> Array:
        """What each row's priority is made from."""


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


def phases_with(
    addons: Sequence[Addon], algorithm: Algorithm, statistics: Any, dials: Dials
) -> list[Phase]:
    """An algorithm's phases, changed by each add-on in turn."""
    phases = {phase.name: phase for phase in algorithm.phases(statistics, dials)}
    for addon in addons:
        changed = addon.apply(phases, functools.partial(algorithm.expose, statistics, dials), dials)
        phases = {**phases, changed.name: changed}
    return list(phases.values())
