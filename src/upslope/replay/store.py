"""A ring, with or without priorities, behind one set of operations."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Dials
from upslope.replay.priorities import NOWHERE, Priorities
from upslope.replay.ring import Ring, Slots

_LEAST_PRIORITY = 1e-6


class Replay(NamedTuple):
    """All that is stored. Programs must be given it as a donated argument, or they copy it."""

    slots: Slots
    priorities: Priorities | None


@dataclass(frozen=True)
class Store:
    """Add and then draw: in the other order, the compiler copies the ring."""

    ring: Ring
    prioritized: bool

    def init(self) -> Replay:
        """An empty replay."""
        priorities = Priorities.empty(self.ring.size) if self.prioritized else None
        return Replay(self.ring.init(), priorities)

    def add(
        self,
        replay: Replay,
        now: Any,
        following: Any,
        first: Array,
        ended: Array,
        streams: Array | None = None,
    ) -> tuple[Replay, Array]:
        """As `Ring.add`, with the anchors [T, B] of the new transitions."""
        slots, written = self.ring.add(replay.slots, now, following, first, ended, streams)
        priorities = replay.priorities
        if priorities:
            changed = jnp.concatenate([written.idle, written.acted.ravel()])
            priorities = priorities.set(changed, jnp.where(slots.acted[changed], priorities.top, 0))
        return Replay(slots, priorities), written.acted

    def without_newest(self, replay: Replay, transitions: int) -> Replay:
        """Less its last transitions, and with all priorities equal, since those shaped them."""
        slots = self.ring.without_newest(replay.slots, transitions // self.ring.streams)
        if not replay.priorities:
            return Replay(slots, None)
        masses, size = slots.acted.astype(jnp.float32), self.ring.size
        return Replay(slots, Priorities.empty(size).set(jnp.arange(size), masses))

    def draw(
        self, replay: Replay, key: Array, shape: tuple[int, ...], dials: Dials
    ) -> tuple[Array, Array]:
        """Anchors, and their importance weights."""
        if not replay.priorities:
            return self.ring.draw(replay.slots, key, shape), jnp.ones(shape, jnp.float32)
        anchors, weights = replay.priorities.draw(key, math.prod(shape), dials["priority_beta"])
        return anchors.reshape(shape), weights.reshape(shape)

    def ranked(self, replay: Replay, anchors: Array, errors: Array, dials: Dials) -> Replay:
        """With new priorities. An error that is not finite leaves the old one."""
        if not replay.priorities:
            return replay
        known = jnp.isfinite(errors)
        masses = jnp.where(known, (abs(errors) + _LEAST_PRIORITY) ** dials["priority_alpha"], 0)
        indices = jnp.where(known, anchors, NOWHERE)
        return replay._replace(priorities=replay.priorities.set(indices.ravel(), masses.ravel()))
