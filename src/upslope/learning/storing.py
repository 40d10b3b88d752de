"""From a rollout into replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters
from upslope.core.sharding import replicate
from upslope.core.transitions import Rollout
from upslope.replay.buffer import ReplayBuffer, ReplayState


class Sent(NamedTuple):
    """The extras [T, B] of columns that came from workers, in the order of their arrival."""

    copy: Array
    """The environment that made each row, and so its stream in replay."""
    errors: Array | None = None
    """What its first priority is made from."""

    @classmethod
    def on(cls, rollout: Rollout, copies: Array, errors: Array | None = None) -> Rollout:
        """A worker's rollout, ready to be stored."""
        return rollout._replace(extras=cls(jnp.broadcast_to(copies, rollout.reward.shape), errors))


def add_rollout(
    store: ReplayBuffer,
    slots: Callable[[Rollout], Any],
    replay: ReplayState,
    rollout: Rollout,
    hyperparameters: Hyperparameters,
) -> tuple[ReplayState, Array]:
    """The replay, and where each row went. Extra streams are laid end to end in the ring's."""
    if isinstance(rollout.extras, Sent):
        return _add_sent(store, slots, replay, rollout, hyperparameters)
    steps, given = rollout.reward.shape
    streams = store.ring.streams
    if given % streams:
        raise UpslopeError(
            f"Replay keeps num_envs={streams} streams, so a batch must have a multiple of "
            f"{streams}, not {given}. Reshape it, or learn with num_envs=1."
        )

    def in_streams(x: Array) -> Array:
        x = x.reshape(steps, given // streams, streams, *x.shape[2:]).swapaxes(0, 1)
        return x.reshape(steps * given // streams, *x.shape[2:])

    rows = _rows(slots, rollout, jnp.tile(replay.slots.is_open, given // streams))
    replay, indices = store.add(replay, *jax.tree.map(in_streams, replicate(rows)))
    indices = indices.reshape(-1, steps, streams).swapaxes(0, 1).reshape(steps, given)
    return replicate(replay), indices


def _rows(slots: Callable[[Rollout], Any], rollout: Rollout, is_open: Array) -> tuple[Any, ...]:
    """After a break in a stream, the slots before a row hold no frames or memory of its own."""
    rollout = rollout._replace(first=jnp.asarray(rollout.first).at[0].max(~is_open))
    return *slots(rollout), rollout.first, rollout.terminated | rollout.truncated


def _add_sent(
    store: ReplayBuffer,
    slots: Callable[[Rollout], Any],
    replay: ReplayState,
    rollout: Rollout,
    hyperparameters: Hyperparameters,
) -> tuple[ReplayState, Array]:
    """Column by column, since a quick worker's copy may be there twice."""

    def follow(is_open: Array, column: tuple[Array, Array]) -> tuple[Array, Array]:
        copy, ended = column
        return is_open.at[copy].set(~ended), is_open[copy]

    def add(replay: ReplayState, column: tuple[Any, Sent]) -> tuple[ReplayState, Array]:
        (now, following, first, ended), (copy, errors) = column
        replay, indices = store.add(replay, now, following, first, ended, copy[0])
        return replay if errors is None else store.update_priorities(
            replay, indices, errors, hyperparameters
        ), indices

    last = rollout.extras.copy[-1], (rollout.terminated | rollout.truncated)[-1]
    rows = _rows(slots, rollout, jax.lax.scan(follow, replay.slots.is_open, last)[1])
    columns = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], (rows, rollout.extras))
    replay, indices = jax.lax.scan(add, replay, columns)
    return replay, indices[..., 0].T
