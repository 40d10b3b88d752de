"""A feed that gives most phases the fresh rollout, and some of them batches from a replay."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from upslope.core.interfaces import Hyperparameters, MetricMeans
from upslope.core.sharding import replicate
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model, RecallAlgorithm
from upslope.learning.phases import Batch, Phase
from upslope.learning.storing import add_rollout
from upslope.learning.workers import State, WorkerAgent
from upslope.replay.buffer import ReplayBuffer, ReplayState


class Review(NamedTuple):
    """When the algorithm is shown stored states, and which."""

    period_rollouts: int
    states: int
    newest: bool
    """Otherwise they are drawn from the whole replay."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RecallAgent(WorkerAgent):
    """Phases that recall pull before every step, so they always see the shared parameters."""

    actor: RecallAlgorithm = dataclasses.field(kw_only=False)
    store: ReplayBuffer
    batch_size: int
    updates_per_step: float
    review: Review | None = None

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        """The sizes that devices would have to share equally."""
        return super().batch_sizes(hyperparameters) | {"samples per batch": self.batch_size}

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> State:
        """A fresh state has a review after its first rollout, and a trained one a period later."""
        state = super().init(key, hyperparameters, snapshot)
        return state._replace(rollouts=state.rollouts + (snapshot is not None))

    def init_replay(self) -> ReplayState:
        """An empty replay."""
        return self.store.init()

    def forget(self, replay: ReplayState, transitions: int) -> ReplayState:
        """The replay without the rollout that was added last."""
        return self.store.without_newest(replay, transitions)

    def learn(
        self,
        state: State,
        replay: ReplayState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[State, ReplayState, MetricMeans]:
        """Store the rollout, run the phases, and hold any review that is due."""
        slots = functools.partial(self.actor.slots, state.model)
        replay, _ = add_rollout(self.store, slots, replay, rollout, hyperparameters)
        after, _, metrics = super().learn(
            state, replay, rollout, hyperparameters, key, by_item=by_item
        )
        if self.review:
            review = functools.partial(self._reviewed, self.review, replay, key)
            due = state.rollouts % self.review.period_rollouts == 0
            after = after._replace(model=jax.lax.cond(due, review, lambda x: x, after.model))
        return after, replay, metrics

    def turns(
        self,
        model: Model,
        windows: Batch | None,
        replay: Any,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> list[tuple[Phase, Batch]]:
        """A phase that recalls is given stored windows instead."""
        return [
            (phase, batch)
            for phase in self.phases(model.statistics, hyperparameters)
            if (
                batch := self._recalled(model, replay, hyperparameters, key)
                if phase.recalls
                else windows
            )
        ]

    def _reviewed(self, review: Review, replay: ReplayState, key: Array, model: Model) -> Model:
        ring, slots = self.store.ring, replay.slots
        indices = (
            ring.newest(slots, review.states)
            if review.newest
            else ring.draw(slots, jax.random.fold_in(key, 2**20 + 1), (review.states,))
        )
        return self.actor.reviewed(model, replicate(ring.windows(slots, indices, after=0)))

    def _recalled(
        self, model: Model, replay: Any, hyperparameters: Hyperparameters, key: Array
    ) -> Batch:
        updates = math.ceil(self.updates_per_step * math.prod(self.rollout_shape))
        ring, shape = self.store.ring, (updates * self.batch_size,)
        indices = ring.draw(replay.slots, jax.random.fold_in(key, 2**20), shape)
        return self.actor.recalled(
            model.statistics, hyperparameters, ring.windows(replay.slots, indices)
        )

    def phases(self, statistics: Any, hyperparameters: Hyperparameters) -> list[Phase]:
        """Those that recall take `batch_size` windows at a step."""
        rows = self.batch_size * self.window_steps
        phases = super().phases(statistics, hyperparameters)
        return [dataclasses.replace(x, minibatch_size=rows) if x.recalls else x for x in phases]
