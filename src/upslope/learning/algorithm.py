"""What a feed asks of an algorithm, and of an add-on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
from jax import Array

from upslope.config.schedules import Linear
from upslope.core.interfaces import Actor, Hyperparameters, Mean, Params
from upslope.core.transitions import Rollout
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
    metrics: Mapping[str, Array | Mean]
    weight: Array | None = None
    """[T, B]: 0 for a row that is not to be learned from."""
    adjust: Any = None
    """If preparing changed the model: a pytree that does the same to another one when called.

    It takes that model and the rollout's share of an iteration, and gives the new model first.
    """


class Algorithm(Actor, Protocol):
    """Actions, targets and named losses, with no say in which batches come when."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""

    @property
    def representation(self) -> Any:
        """The features that auxiliary losses shape, as a `nets.representation.Representation`."""

    @property
    def rewritten(self) -> tuple[str, ...]:
        """The paths of layers that it also sets outside any phase, which a mask would undo."""

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""

    def snapshot(self, model: Model) -> Any:
        """All that acting needs."""

    def observe(self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters) -> Model:
        """Update running statistics, once per fresh rollout."""

    def phases(self, statistics: Any, hyperparameters: Hyperparameters) -> Sequence[Phase]:
        """The phases, in the order in which they run. Listing them reads no statistics."""

    def expose(
        self, statistics: Any, hyperparameters: Hyperparameters, params: Params, batch: Batch
    ) -> tuple[Any, Any]:
        """The networks and the minibatch, as a user's own loss sees them."""


class EpochAlgorithm(Algorithm, Protocol):
    """One that learns from each rollout while it is fresh."""

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """Work out the targets that stay fixed while the phases run."""


class RecallAlgorithm(EpochAlgorithm, Protocol):
    """One that also has phases which learn from stored windows."""

    def slots(self, model: Model, rollout: Rollout) -> tuple[Any, Any]:
        """What to store of each row, and of its successor."""

    def recalled(self, statistics: Any, hyperparameters: Hyperparameters, window: Window) -> Batch:
        """Stored windows, as those phases read them."""

    def reviewed(self, model: Model, states: Window) -> Model:
        """The model after a look at many stored states, which are windows one row long."""


class ReplayAlgorithm(Algorithm, Protocol):
    """One that learns from stored windows."""

    def warmed(self, model: Model, is_warming: Array) -> Model:
        """The model, told whether warm-up is still going on."""

    def varied(self, snapshot: Any, rank: Array) -> Any:
        """The snapshot as one of several actors explores with it. Ranks run from 0 to 1."""

    def slots(self, model: Model, rollout: Rollout) -> tuple[Any, Any]:
        """What to store of each row, and of its successor."""

    def cut(
        self,
        statistics: Any,
        hyperparameters: Hyperparameters,
        window: Window,
        importance: Array,
        /,
    ) -> Any:
        """A sample: all that can be worked out from windows without weights."""

    def batch(
        self, model: Model, sample: Any, hyperparameters: Hyperparameters, key: Array
    ) -> Batch:
        """A sample with the targets that stay fixed while the phases run."""

    def errors(self, model: Model, batch: Batch, hyperparameters: Hyperparameters) -> Array:
        """What each row's priority is made from."""


class Host(NamedTuple):
    """The algorithm that an add-on is put on, at one point in a run."""

    algorithm: Algorithm
    statistics: Any
    hyperparameters: Hyperparameters


class Addon(ABC):
    """A change to an agent's phases."""

    stage: ClassVar[int]
    """Add-ons apply in this order, whichever way they were listed."""

    @property
    @abstractmethod
    def label(self) -> str:
        """How messages and saved files name it."""

    def schedules(self) -> dict[str, Linear]:
        """Its numbers, which reach `apply` among the dials."""
        return {}

    @property
    def ready_share(self) -> float:
        """How much of the run must pass before a policy is what the add-on promises."""
        return 0

    def require_time(self, warmup_share: float) -> None:
        """Refuse a run whose warm-up, in which nothing learns, leaves it nothing to do."""
        del warmup_share

    def init(self, params: Params, host: Host, key: Array) -> Params:
        """The groups that it adds to `params`."""
        del params, host, key
        return {}

    @abstractmethod
    def apply(self, phases: dict[str, Phase], host: Host) -> list[Phase]:
        """The phases that it changes, and any new ones, which run last."""


PROGRESS = {"progress": Linear(0, 1)}
"""The dial of an add-on that needs to know how much of the run has passed."""


def model_with(
    addons: Sequence[Addon],
    algorithm: Algorithm,
    key: Array,
    hyperparameters: Hyperparameters,
    snapshot: Any | None,
) -> Model:
    """A fresh model, which is the algorithm's own, with each add-on's groups beside it."""
    params, statistics = algorithm.init(key, hyperparameters, snapshot)
    host = Host(algorithm, statistics, hyperparameters)
    for addon in addons:
        params = params | addon.init(params, host, jax.random.fold_in(key, 2**30 + addon.stage))
    return Model(params, statistics)


def phases_with(
    addons: Sequence[Addon], algorithm: Algorithm, statistics: Any, hyperparameters: Hyperparameters
) -> list[Phase]:
    """An algorithm's phases, changed by each add-on in turn."""
    phases = {phase.name: phase for phase in algorithm.phases(statistics, hyperparameters)}
    for addon in addons:
        changed = addon.apply(phases, Host(algorithm, statistics, hyperparameters))
        phases = phases | {phase.name: phase for phase in changed}
    return list(phases.values())
