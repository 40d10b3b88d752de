"""From a rollout to windows, and from windows to each epoch's minibatches."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.shuffle import permutations
from upslope.core.interfaces import Metrics, Params
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate, shard
from upslope.learning.phases import Batch, Phase


class Split(NamedTuple):
    """So many `parts` of one `size`, which hold a total with at most one spare in each."""

    parts: int
    size: int

    @classmethod
    def evenly(cls, total: int, largest: int) -> "Split":
        """The fewest parts of at most `largest`."""
        count = math.ceil(total / max(1, largest))
        return cls(count, math.ceil(total / count))


def cut_windows(rows: Any, memory: Array, windows: Split, weight: Array | None = None) -> Batch:
    """Cut rows [T, B] into windows [size, parts * B], given the memory [parts, B] before each."""
    steps, num_envs = jax.tree.leaves(rows)[0].shape[:2]
    padding = windows.parts * windows.size - steps
    total = windows.parts * num_envs

    def cut(x: Array, mode: str = "edge") -> Array:
        if padding:
            x = jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), mode=mode)
        x = x.reshape(*windows, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(windows.size, total, *x.shape[3:])

    if padding or weight is not None:
        weight = cut(
            jnp.ones((steps, num_envs), jnp.float32) if weight is None else weight, "constant"
        )
    return Batch(jax.tree.map(cut, rows), memory.reshape(total, *memory.shape[2:]), weight)


def join_windows(items: Array, steps: int, num_envs: int) -> Array:
    """One value per row of the windows, back in the rollout's order [T, B]."""
    return items.reshape(len(items), -1, num_envs).swapaxes(0, 1).reshape(-1, num_envs)[:steps]


def minibatches(phase: Phase, length: int, total: int) -> tuple[int, Split]:
    """How many of `total` windows of `length` an epoch uses, and how it splits them."""
    if phase.workers > 1:
        return total, Split(phase.workers, total // phase.workers)
    used = math.ceil(total / phase.subsample)
    return used, Split.evenly(
        used, phase.minibatch_size // length if phase.minibatch_size else used
    )


def one_minibatch(phase: Phase, windows: Batch, key: Array) -> Batch:
    """As many windows as a step of the phase takes, chosen at random."""
    length, total = windows.shape
    picks = permutations(key, 1, total)[0, : minibatches(phase, length, total)[1].size]
    return _select(windows, picks)._replace(key=standard_keys(key, 1)[0])


class Epochs(NamedTuple):
    """What a phase made of a rollout."""

    params: Params
    rule_state: Any
    metrics: Metrics
    """Means over the minibatches."""
    items: dict[str, Array]
    """If asked for: each loss at each row of the windows, as a mean over the row's uses."""


def run_epochs(
    phase: Phase, params: Params, rule_state: Any, windows: Batch, key: Array, *, by_item: bool
) -> Epochs:
    """Use every window once per epoch, in minibatches as equal as can be.

    A minibatch that would be a window short is filled with a repeat of weight 0.
    """
    length, total = windows.shape
    used, (count, size) = minibatches(phase, length, total)
    shuffle_key, step_key = jax.random.split(key)
    if size == total:
        order = jnp.broadcast_to(jnp.arange(total), (phase.epochs, total))
    else:
        slots = np.arange(size * count).reshape(size, count).T  # A spare falls last in its row.
        order = (
            jnp.broadcast_to(slots, (phase.epochs, *slots.shape))
            if phase.workers > 1
            else permutations(shuffle_key, phase.epochs, total)[:, np.minimum(slots, used - 1)]
        )
        windows = replicate(windows)
    # Values leave the loop as arrays, which compiles faster than dicts. These are their names.
    metric_names: list[str] = []
    loss_names: list[str] = []

    def step(carry: tuple[Params, Any], turn: tuple[Array, Array]) -> tuple[Any, Any]:
        number, picks = turn
        batch = windows if size == total else _select(windows, shard(picks, 0))
        if size * count > used:
            real = jnp.arange(size) * count + number % count < used
            batch = batch._replace(weight=batch.weights * real[None])
        rule_key, loss_key = standard_keys(jax.random.fold_in(step_key, number), 2)
        batch = Batch(shard(batch.rows, 1), shard(batch.memory, 0), batch.weight, loss_key)
        params, rule_state, metrics = phase.step(*carry, batch, rule_key)
        losses = phase.losses(carry[0], batch)[0] if by_item else {}
        metric_names[:], loss_names[:] = metrics, losses
        items = batch.table({**losses, "": jnp.ones(())}) * batch.weights[None] if by_item else None
        return replicate((params, rule_state)), (
            jnp.array([*metrics.values()], jnp.float32),
            items,
        )

    turns = jnp.arange(phase.epochs * count), order.reshape(-1, size)
    (params, rule_state), (table, items) = jax.lax.scan(step, (params, rule_state), turns)
    metrics = dict(zip(metric_names, table.mean(axis=0), strict=True))
    if not by_item:
        return Epochs(params, rule_state, metrics, {})
    sums = jnp.zeros((len(loss_names) + 1, length, total), jnp.float32)
    *sums_by_loss, uses = sums.at[:, :, turns[1]].add(jnp.moveaxis(items, 0, 2))
    means = [x / jnp.maximum(uses, 1) for x in sums_by_loss]
    return Epochs(params, rule_state, metrics, dict(zip(loss_names, means, strict=True)))


def _select(windows: Batch, picks: Array) -> Batch:
    rows, weight = jax.tree.map(
        lambda x: jnp.take(x, picks, axis=1, mode="clip"), (windows.rows, windows.weight)
    )
    return Batch(rows, jnp.take(windows.memory, picks, axis=0, mode="clip"), weight)
