"""What an add-on may change: an agent's phases, its parameter groups and its rewards."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jax import Array

from upslope.config.schedules import Linear
from upslope.core.interfaces import MetricMeans, Params
from upslope.core.transitions import Rollout
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import Phase
from upslope.replay.ring import Ring, Slots, Window

PROGRESS = "progress"
"""The hyperparameter of an add-on that needs to know what fraction of the run has passed."""
PROGRESS_SCHEDULE = {PROGRESS: Linear(0, 1)}


class Bonus(NamedTuple):
    """What an exploration bonus makes of a new rollout."""

    params: Params
    """New values for the add-on's own groups."""
    reward: Array
    """[T, B], in the units of the environment's rewards."""
    unit: Array
    """The typical reward, of which the bonus is a multiple. It is 1 until a reward is seen."""
    stored: dict[str, Array]
    """What replay must keep with each transition."""
    metrics: MetricMeans


class Addon(ABC):
    """A change to how an agent learns, of which the agent knows nothing."""

    stage: ClassVar[int]
    """Add-ons apply in this order, whichever way they were listed."""
    changes_rewards: ClassVar[bool] = False
    refuses_teams: ClassVar[str | None] = None
    """Why it cannot serve a team, if it cannot."""
    refuses_games: ClassVar[str | None] = None
    """Why it cannot serve the agents of a multi-agent game, if it cannot."""
    refuses_offline: ClassVar[str | None] = None
    """Why it cannot serve an agent that learns from data alone, if it cannot."""

    @property
    @abstractmethod
    def label(self) -> str:
        """How messages and saved files name it."""

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The entries of the environment's `info` that it reads."""
        return ()

    @property
    def cost_limits(self) -> dict[str, float]:
        """By key in `info`, the mean sum over an episode that the best policy must keep within."""
        return {}

    def schedules(self) -> dict[str, Linear]:
        """Its traced hyperparameters, which it finds in `net.hyperparameters`."""
        return {}

    @property
    def ready_share(self) -> float:
        """The fraction of the run that must pass before a policy is what the add-on promises."""
        return 0

    def require_time(self, warmup_share: float) -> None:  # noqa: B027
        """Raise if the warm-up, in which nothing learns, would leave it nothing to do."""

    def init(self, net: Net, key: Array) -> Params:
        """The parameter groups that it adds."""
        return {}

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        """The phases that it changes, and any new ones, which run last. `net` has no weights."""
        return []

    def shape_reward(self, net: Net, batch: Batch, reward: Array) -> Array:
        """If it `changes_rewards`: what to make of the rewards [T, B], before they are scaled."""
        return reward

    def track(self, net: Net, batch: Batch, rollout: Rollout) -> tuple[Params, MetricMeans]:
        """New values for its own groups, and metrics, once it has seen a new rollout."""
        return {}, {}

    def relabel(
        self, net: Net, ring: Ring, slots: Slots, indices: Array, window: Window, key: Array
    ) -> Window:
        """What to make of the windows [..., time, B] that were sampled at `indices` [..., B]."""
        return window

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """The batch with any fields that it adds, before the agent's own `prepare`."""
        return batch

    def final_warnings(self, rows: Sequence[Mapping[str, Any]]) -> Iterable[str]:
        """What the user must be told at the end, given a seed's rows of metrics."""
        return ()


class BonusAddon(Addon):
    """An exploration bonus: a reward that is learned from, and left out of the rewards' scale."""

    refuses_teams: ClassVar[str | None] = (
        "its members share their rewards, and each would find a bonus of its own. DiCE explores "
        "by its diversity reward"
    )
    refuses_offline: ClassVar[str | None] = "there is nothing to explore"

    @property
    @abstractmethod
    def stored_fields(self) -> dict[str, Any]:
        """One row of `Bonus.stored`. Such fields depend on the episode so far."""

    @abstractmethod
    def observe(
        self, net: Net, batch: Batch, rollout: Rollout, reward: Array, shrinkage: Array, key: Array
    ) -> Bonus:
        """Learn from a new rollout, whose clipped rewards are `reward`.

        `shrinkage` is the factor that earlier rewards need, if they have proved to be outliers.
        """

    @abstractmethod
    def replayed(self, net: Net, batch: Batch) -> Array:
        """The bonus [T, B] of stored transitions, as it is now."""
