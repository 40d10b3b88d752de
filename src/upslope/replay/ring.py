"""A ring buffer for each stream of experience, in which each observation is stored once.

A slot holds an observation and, if it was acted on, the action and what that led to. So a
transition's next observation is the next slot, and an episode of n steps takes n + 1 slots.

A gap of slots that count as not acted on runs ahead of each stream's head. It is as long as a
window, so that no window joins the newest slots to the oldest.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.replay.packing import Packed, Packing

_SEARCH_STEPS = 32


class Slots(NamedTuple):
    """The contents of a ring. Slot `row * streams + stream` is at that index."""

    packed: Packed
    acted: Array
    heads: Array
    """Each stream's row that holds its newest observation."""
    is_open: Array
    """Whether that observation is the one that the stream will act on next."""
    used_rows: Array


class Written(NamedTuple):
    """The slots that an `add` changed."""

    acted: Array
    """[T, B]: where each transition starts."""
    idle: Array
    """The slots that now start no transition, unless they are also in `acted`."""


class Window(NamedTuple):
    """Consecutive slots [..., time, B] of single streams."""

    slots: Any
    acted: Array


@dataclass(frozen=True)
class Ring:
    """Pure operations on `Slots`. A window spans `before` slots, its own, and `after` more."""

    packing: Packing
    streams: int
    depth: int
    """Slots per stream, apart from the head and the gap."""
    before: int
    after: int

    @property
    def rows(self) -> int:
        """Slots per stream."""
        return self.depth + 1 + self._gap

    @property
    def size(self) -> int:
        """Slots in all."""
        return self.rows * self.streams

    @property
    def slot_bytes(self) -> int:
        return self.packing.row_bytes + 1

    def init(self) -> Slots:
        """An empty ring, which is all zeros."""
        return Slots(
            self.packing.zeros(self.size),
            jnp.zeros(self.size, bool),
            jnp.zeros(self.streams, jnp.int32),
            jnp.zeros(self.streams, bool),
            jnp.int32(0),
        )

    def add(
        self,
        slots: Slots,
        now: Any,
        following: Any,
        first: Array,
        ended: Array,
        streams: Array | None = None,
    ) -> tuple[Slots, Written]:
        """Store transitions [T, B] from the slots `now` to the slots `following`.

        The columns go to all the streams in order, or to these distinct `streams` [B].
        """
        steps, own = len(first), slice(None) if streams is None else streams
        if 2 * steps > self.depth:
            raise UpslopeError(
                f"{first.size:,} transitions at once are more than half of the replay buffer. "
                "Give them in smaller batches, or raise replay_capacity."
            )
        skips = jnp.asarray(first).at[0].set(first[0] | ~slots.is_open[own]).astype(jnp.int32)
        rows = slots.heads[own][None] + jnp.arange(steps)[:, None] + skips.cumsum(axis=0)
        heads = (rows[-1] + 1).astype(jnp.int32)
        gap = heads[None] + 1 + jnp.arange(self._gap)[:, None]
        stream = jnp.arange(self.streams)[own][None]
        starts, ends, gap = (x % self.rows * self.streams + stream for x in (rows, rows + 1, gap))
        packed = self.overwritten(self.overwritten(slots, ends, following), starts, now).packed
        idle = jnp.concatenate([ends, gap]).ravel()
        acted = slots.acted.at[idle].set(False).at[starts.ravel()].set(True)
        used_rows = jnp.clip(heads.max(), slots.used_rows, self.rows)
        heads = slots.heads.at[own].set(heads % self.rows)
        is_open = slots.is_open.at[own].set(~ended[-1])
        return Slots(packed, acted, heads, is_open, used_rows), Written(starts, idle)

    def overwritten(self, slots: Slots, indices: Array, contents: Any) -> Slots:
        """The inverse of `at`, for distinct indices."""
        pairs = zip(slots.packed, self.packing.pack(contents, indices.size), strict=True)
        parts = (old.at[indices.ravel()].set(new, unique_indices=True) for old, new in pairs)
        return slots._replace(packed=Packed(*parts))

    def without_newest(self, slots: Slots, steps: int) -> Slots:
        """As if each stream's last `steps` transitions had been a gap."""
        rows = (slots.heads[None] - 1 - jnp.arange(2 * steps)[:, None]) % self.rows
        indices = rows * self.streams + jnp.arange(self.streams)[None]
        acted = slots.acted[indices]
        acted = slots.acted.at[indices].set(acted & (acted.cumsum(axis=0) > steps))
        return slots._replace(acted=acted, is_open=jnp.zeros_like(slots.is_open))

    def draw(
        self, slots: Slots, key: Array, shape: tuple[int, ...], part: Any = 0, parts: int = 1
    ) -> Array:
        """Sample indices uniformly over the stored transitions, by rejection sampling.

        With the streams in several equal `parts`, each index is from the `part` given for it.
        """
        width = self.streams // parts

        def resample(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            attempt, indices, found = loop
            fresh = jax.random.randint(
                jax.random.fold_in(key, attempt),
                shape,
                0,
                slots.used_rows * self.streams,
                jnp.int32,
            )
            if parts > 1:
                fresh += ((part - fresh % self.streams // width) * width).astype(jnp.int32)
            return attempt + 1, jnp.where(found, indices, fresh), found | slots.acted[fresh]

        start = jnp.int32(0), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool)
        indices: Array = jax.lax.while_loop(lambda loop: ~loop[2].all(), resample, start)[1]
        return indices

    def newest(self, slots: Slots, count: int) -> Array:
        """About `count` of the latest slots, evenly from the streams. Some start no transition."""
        back = jnp.arange(min(-(-count // self.streams), self.depth))
        rows = (slots.heads[None] - 1 - back[:, None]) % self.rows
        return (rows * self.streams + jnp.arange(self.streams)[None]).ravel()

    def windows(self, slots: Slots, indices: Array, after: int | None = None) -> Window:
        """The windows [..., time, B] around indices [..., B], or only up to `after` slots on."""
        after = self.after if after is None else after
        offsets = jnp.arange(-self.before, after + 1)[:, None]
        offsets = jax.lax.broadcast_to_rank(offsets, indices.ndim + 1)
        indices = self.shifted(indices[..., None, :], offsets)
        return Window(self.at(slots, indices), _taken(slots.acted, indices))

    def at(self, slots: Slots, indices: Array) -> Any:
        """The contents of the slots at any indices."""
        return self.packing.unpack(Packed(*(_taken(x, indices) for x in slots.packed)))

    def shifted(self, indices: Array, steps: Array) -> Array:
        """The indices that are some steps later in the same streams."""
        return (indices + self.streams * steps) % self.size

    def episode_steps(self, slots: Slots, indices: Array, direction: int, most: int) -> Array:
        """How many stored transitions of its episode follow each one (1) or precede it (-1)."""
        ahead = jax.lax.broadcast_to_rank(jnp.arange(_SEARCH_STEPS), indices.ndim + 1)

        def search(loop: tuple[Array, Array]) -> tuple[Array, Array]:
            seen, count = loop
            acted = _taken(
                slots.acted, self.shifted(indices[..., None], direction * (seen + 1 + ahead))
            )
            more = jnp.where(acted, _SEARCH_STEPS, ahead).min(axis=-1).astype(jnp.int32)
            return seen + _SEARCH_STEPS, count + jnp.where(count == seen, more, 0)

        def goes_on(loop: tuple[Array, Array]) -> Array:
            return (loop[0] < most) & (loop[1] == loop[0]).any()

        start = jnp.int32(0), jnp.zeros(indices.shape, jnp.int32)
        return jnp.minimum(jax.lax.while_loop(goes_on, search, start)[1], most)

    @property
    def _gap(self) -> int:
        return max(self.before, self.after)


def _taken(rows: Array, indices: Array) -> Array:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
