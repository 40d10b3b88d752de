"""Ape-X (Horgan et al. 2018): actors fill the learner's replay buffer, and set first priorities."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import ActorLearnerSplit, ActorOutput, BuiltAgent, Hyperparameters
from upslope.core.transitions import Rollout
from upslope.learning.normalizers import Model
from upslope.learning.replay_batches import ReplayBatches, from_actor, window_priorities
from upslope.replay.buffer import ReplayState


class _Weights(NamedTuple):
    snapshot: Any
    model: Model | None
    """The whole model, critics and targets included, if the actor must compute priorities."""
    has_learned: Array
    """Before the first update, TD errors mean nothing, so new rows keep the highest priority."""


class _ActorState(NamedTuple):
    envs: Array
    recent: ReplayState | None
    """The actor's last steps, which its windows reach back into."""


class ApeXSplit(ActorLearnerSplit):
    """Splits an off-policy learner into actors that collect and set priorities, and the learner.

    An actor's TD errors are those that the learner would find with the weights that it sent.
    """

    def __init__(self, learner: BuiltAgent, replay: ReplayBatches) -> None:
        super().__init__(learner)
        self._replay = replay

    def weights_for_actor(self, state: Any) -> _Weights:
        model = state.model if self._replay.prioritized else None
        return _Weights(self.learner.snapshot(state), model, state.updates > 0)

    def init_worker(self, weights: _Weights, envs: Array) -> _ActorState:
        return _ActorState(envs, self._local(len(envs)).buffer.init() if weights.model else None)

    def acting(self, weights: _Weights, state: _ActorState, rank: Array) -> Any:
        agent: Any = self._replay.learner.agent
        normalizer = weights.snapshot.normalizer
        exploration = agent.actor_exploration(normalizer.exploration, rank)
        return weights.snapshot._replace(normalizer=normalizer._replace(exploration=exploration))

    def report(
        self,
        weights: _Weights,
        state: _ActorState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> ActorOutput:
        """The rollout with its priorities. An n-step sum that would pass its end is cut there."""
        if not (weights.model and state.recent):
            return ActorOutput(state, from_actor(rollout, state.envs))
        replay, learner = self._local(len(state.envs)), self._replay.learner
        net = learner.actor.net(weights.model, hyperparameters)
        recent, indices = replay.add(net, state.recent, rollout)
        net, batch = replay.prepared_at(
            learner.observe(net, rollout, key).net, recent, indices, key
        )
        priority = window_priorities(net, batch).reshape(indices.shape)
        priority = jnp.where(weights.has_learned, priority, jnp.nan)
        return ActorOutput(
            _ActorState(state.envs, recent), from_actor(rollout, state.envs, priority)
        )

    def _local(self, streams: int) -> ReplayBatches:
        """A buffer that holds an actor's last rollout."""
        depth = 2 * self.learner.rollout_shape[0] + self._replay.buffer.ring.before
        return dataclasses.replace(
            self._replay, streams=streams, capacity=depth * streams, prioritized=False
        )
