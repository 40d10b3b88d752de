"""Actors who feed a learner's replay, and rank what they send (Horgan et al. 2018)."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import ActorLearnerSplit, ActorOutput, Hyperparameters
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model
from upslope.learning.storing import Sent, add_rollout
from upslope.replay.buffer import ReplayBuffer, ReplayState

if TYPE_CHECKING:
    from upslope.learning.replaying import ReplayAgent


class _Orders(NamedTuple):
    snapshot: Any
    model: Model | None
    """With its targets and critics, if there are priorities to work out."""
    has_learned: Array
    """Until it has, errors mean nothing, and new transitions keep the highest priority."""


class _Held(NamedTuple):
    copies: Array
    recent: ReplayState | None
    """The actor's last steps, which its windows reach back into."""


class ReplayActors(ActorLearnerSplit):
    """An actor's errors are those that the learner would find with the weights that it sent."""

    def __init__(self, agent: "ReplayAgent") -> None:
        super().__init__(agent)
        self._agent = agent

    def weights_for_actor(self, state: Any) -> _Orders:
        """The policy, and whatever ranking needs."""
        is_ranked = self._agent.store.prioritized
        return _Orders(
            self._agent.snapshot(state), state.model if is_ranked else None, state.updates > 0
        )

    def init_worker(self, weights_for_actor: _Orders, copies: Array) -> _Held:
        """No steps yet."""
        return _Held(
            copies, self._narrowed(len(copies)).init_replay() if weights_for_actor.model else None
        )

    def acting(self, weights_for_actor: _Orders, held: _Held, rank: Array) -> Any:
        """The policy, with this actor's own exploration."""
        del held
        return self._agent.actor.varied(weights_for_actor.snapshot, rank)

    def report(
        self,
        weights_for_actor: _Orders,
        held: _Held,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> ActorOutput:
        """The rollout with its errors. An n-step sum that would pass its end is cut there."""
        if not (weights_for_actor.model and held.recent):
            return ActorOutput(held, Sent.on(rollout, held.copies))
        agent, model = self._narrowed(len(held.copies)), weights_for_actor.model
        slots = functools.partial(agent.actor.slots, model)
        recent, indices = add_rollout(agent.store, slots, held.recent, rollout, hyperparameters)
        model = agent.actor.observe(model, rollout, hyperparameters)
        batch = agent.batch_at(model, recent, indices, hyperparameters, key)
        errors = agent.window_errors(model, batch, hyperparameters).reshape(indices.shape)
        errors = jnp.where(weights_for_actor.has_learned, errors, jnp.nan)
        return ActorOutput(_Held(held.copies, recent), Sent.on(rollout, held.copies, errors))

    def _narrowed(self, streams: int) -> "ReplayAgent":
        ring = self._agent.store.ring
        depth = 2 * self._agent.rollout_shape[0] + ring.before
        ring = dataclasses.replace(ring, streams=streams, depth=depth)
        return dataclasses.replace(self._agent, store=ReplayBuffer(ring, prioritized=False))
