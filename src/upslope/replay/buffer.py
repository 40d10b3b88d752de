"""The replay buffer, with uniform or prioritized sampling behind one interface."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Hyperparameters
from upslope.replay.ring import Ring, Slots
from upslope.replay.sum_tree import NOWHERE, SumTree

_MIN_PRIORITY = 1e-6


class ReplayState(NamedTuple):
    """The buffer's contents. Donate it to a compiled program, or the program copies it."""

    slots: Slots
    priorities: SumTree | None
    data: Any = None
    """Logged transitions, which are sampled beside these and never overwritten."""


@dataclass(frozen=True)
class ReplayBuffer:
    """Pure operations on a `ReplayState`. Add and then sample, or the compiler copies the ring."""

    ring: Ring
    prioritized: bool

    def init(self) -> ReplayState:
        priorities = SumTree.empty(self.ring.size) if self.prioritized else None
        return ReplayState(self.ring.init(), priorities)

    def add(
        self,
        replay: ReplayState,
        now: Any,
        following: Any,
        first: Array,
        ended: Array,
        streams: Array | None = None,
    ) -> tuple[ReplayState, Array]:
        """As `Ring.add`, with the indices [T, B] of the new transitions."""
        slots, written = self.ring.add(replay.slots, now, following, first, ended, streams)
        priorities = replay.priorities
        if priorities:
            changed = jnp.concatenate([written.idle, written.acted.ravel()])
            priorities = priorities.set(changed, jnp.where(slots.acted[changed], priorities.top, 0))
        return replay._replace(slots=slots, priorities=priorities), written.acted

    def without_newest(self, replay: ReplayState, transitions: int) -> ReplayState:
        """Drop the last transitions, and make all priorities equal, since those shaped them."""
        slots = self.ring.without_newest(replay.slots, transitions // self.ring.streams)
        if not replay.priorities:
            return replay._replace(slots=slots)
        masses, size = slots.acted.astype(jnp.float32), self.ring.size
        priorities = SumTree.empty(size).set(jnp.arange(size), masses)
        return replay._replace(slots=slots, priorities=priorities)

    def draw(
        self,
        replay: ReplayState,
        key: Array,
        shape: tuple[int, ...],
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, Array]:
        """Sample indices, and give their importance-sampling weights."""
        if not replay.priorities:
            return self.ring.draw(replay.slots, key, shape), jnp.ones(shape, jnp.float32)
        indices, weights = replay.priorities.draw(
            key, math.prod(shape), hyperparameters["priority_beta"]
        )
        return indices.reshape(shape), weights.reshape(shape)

    def update_priorities(
        self, replay: ReplayState, indices: Array, errors: Array, hyperparameters: Hyperparameters
    ) -> ReplayState:
        """Set priorities from TD errors. An error that is not finite leaves the old priority."""
        if not replay.priorities:
            return replay
        known = jnp.isfinite(errors)
        masses = jnp.where(
            known, (abs(errors) + _MIN_PRIORITY) ** hyperparameters["priority_alpha"], 0
        )
        indices = jnp.where(known, indices, NOWHERE)
        return replay._replace(priorities=replay.priorities.set(indices.ravel(), masses.ravel()))
