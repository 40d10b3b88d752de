"""An on-policy learner that also keeps a replay buffer, for the phases that ask for one."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from upslope.core.interfaces import Hyperparameters, MetricMeans
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.addon import Addon
from upslope.learning.async_gradients import AsyncGradientLearner, AsyncGradientState
from upslope.learning.minibatches import PhaseData
from upslope.learning.net import Net
from upslope.learning.normalizers import Model
from upslope.learning.on_policy import OnPolicy
from upslope.learning.phase import Epochs, Phase
from upslope.learning.replay_batches import ReplayBatches
from upslope.replay.buffer import ReplayState

_SAMPLE_STREAM = 2**20


class Refresh(NamedTuple):
    """A periodic call of the agent's `refresh(net, step, is_stored)`, which returns a net."""

    period_rollouts: int
    states: int
    """How many stored observations it is shown."""
    newest: bool
    """Whether those are the newest, and not a sample of the whole buffer."""


class AuxiliaryReplayLearner(AsyncGradientLearner):
    """Adds a replay buffer, whose `Replay` phases run on the shared weights, with no `prepare`."""

    def __init__(
        self,
        agent: OnPolicy,
        spaces: Spaces,
        workers: int = 1,
        pull_periods: Mapping[str, int] | None = None,
        *,
        capacity: int,
        batch_size: int,
        updates_per_step: float,
        refresh: Refresh | None = None,
    ) -> None:
        super().__init__(agent, spaces, workers, pull_periods)
        self.replay = ReplayBatches(self, self.rollout_shape[1], capacity, keeps_extras=False)
        self.batch_size, self.refresh = batch_size, refresh
        self._updates = math.ceil(updates_per_step * math.prod(self.rollout_shape))

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        learner = super().with_addons(addons)
        learner.replay = dataclasses.replace(self.replay, learner=learner)
        return learner

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        return super().batch_sizes(hyperparameters) | {"samples per batch": self.batch_size}

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        """A new agent is refreshed after its first rollout, and a trained one a period later."""
        state = super().init(key, hyperparameters, snapshot)
        return state._replace(rollouts=state.rollouts + (snapshot is not None))

    def init_replay(self) -> ReplayState:
        return self.replay.buffer.init()

    def forget(self, replay: ReplayState, transitions: int) -> ReplayState:
        return self.replay.buffer.without_newest(replay, transitions)

    def learn(
        self,
        state: AsyncGradientState,
        replay: ReplayState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[AsyncGradientState, ReplayState, MetricMeans]:
        net = self.actor.net(state.model, hyperparameters)
        replay, _ = self.replay.add(net, replay, rollout)
        after, _, metrics = super().learn(
            state, replay, rollout, hyperparameters, key, by_item=by_item
        )
        if self.refresh:
            refresh = functools.partial(self._refreshed, self.refresh, net, replay, key)
            due = state.rollouts % self.refresh.period_rollouts == 0
            after = after._replace(model=jax.lax.cond(due, refresh, lambda x: x, after.model))
        return after, replay, metrics

    def replayed(self, phase: Phase, net: Net, replay: Any, key: Array) -> PhaseData:
        ring, shape = self.replay.buffer.ring, (self._updates * self.batch_size,)
        indices = ring.draw(replay.slots, jax.random.fold_in(key, _SAMPLE_STREAM), shape)
        batch = self.replay.batch(net, ring.windows(replay.slots, indices)).replace(bootstrap=None)
        epochs = Epochs(1, self.batch_size * self.agent.window_steps)
        return PhaseData(
            phase, batch.add(value_target=batch.n_step_return), epochs, is_rollout=False
        )

    def _refreshed(
        self, refresh: Refresh, net: Net, replay: ReplayState, key: Array, model: Model
    ) -> Model:
        ring, key = self.replay.buffer.ring, jax.random.fold_in(key, _SAMPLE_STREAM + 1)
        indices = (
            ring.newest(replay.slots, refresh.states)
            if refresh.newest
            else ring.draw(replay.slots, key, (refresh.states,))
        )
        refreshed: Net = net.agent.refresh(
            net.with_model(model), *self.replay.steps(replay, indices)
        )
        return refreshed.model
