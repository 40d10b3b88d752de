"""From a rollout to windows of consecutive steps, and from those to each epoch's minibatches."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.shuffle import permutations
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import ITEMS, Mean, MetricMeans, Metrics, Params
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate, shard
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import Epochs, Phase, check_unique, only_if


class Split(NamedTuple):
    """A number of `parts` of one `size`, which hold a total with at most one spare in each."""

    parts: int
    size: int

    @classmethod
    def evenly(cls, total: int, largest: int) -> "Split":
        """The fewest parts of at most `largest`."""
        count = math.ceil(total / max(1, largest))
        return cls(count, math.ceil(total / count))


class PhaseData(NamedTuple):
    """A phase with the windows that it learns from."""

    phase: Phase
    windows: Batch
    epochs: Epochs
    workers: int = 1
    """Above 1, the minibatches are the workers' shares of the environments, in turn."""
    is_rollout: bool = True


def cut_windows(net: Net, batch: Batch, longest: int) -> Batch:
    """Cut a rollout [T, B] into windows [size, parts * B], each with its hidden state."""
    steps, num_envs = batch.shape
    for name, tree in batch.fields.items():
        if any(jnp.shape(x)[:2] != batch.shape for x in jax.tree.leaves(tree)):
            raise UpslopeError(
                f"The field {name!r} must have a value for each row, {batch.shape}, so that it "
                "can be cut into minibatches."
            )
    windows = Split.evenly(steps, longest)
    padding, total = windows.parts * windows.size - steps, windows.parts * num_envs

    def cut(x: Array, mode: str = "edge") -> Array:
        if padding:
            x = jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), mode=mode)
        x = x.reshape(*windows, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(windows.size, total, *x.shape[3:])

    weight = cut(batch.weight, "constant") if padding or batch.row_weight is not None else None
    memory = _window_memory(net, batch, windows).reshape(total, batch.memory.shape[-1])
    return Batch(batch.space, jax.tree.map(cut, batch.fields), memory, weight)


def join_windows(items: Array, steps: int, num_envs: int) -> Array:
    """One value per row of the windows, back in the rollout's order [T, B]."""
    return items.reshape(len(items), -1, num_envs).swapaxes(0, 1).reshape(-1, num_envs)[:steps]


def minibatches(epochs: Epochs, workers: int, length: int, total: int) -> tuple[int, Split]:
    """How many of `total` windows of `length` an epoch uses, and how it splits them."""
    if workers > 1:
        return total, Split(workers, total // workers)
    used = math.ceil(total / epochs.subsample)
    largest = epochs.minibatch_size // length if epochs.minibatch_size else used
    return used, Split.evenly(used, largest)


def one_minibatch(data: PhaseData, key: Array) -> Batch:
    """As many windows as a step of the phase takes, chosen at random."""
    length, total = data.windows.shape
    size = minibatches(data.epochs, data.workers, length, total)[1].size
    batch = _select(data.windows, permutations(key, 1, total)[0, :size])
    return batch.replace(key=standard_keys(key, 1)[0])


def run_phases(
    net: Net,
    rules: dict[str, Any],
    phases: Sequence[PhaseData],
    metrics: Mapping[str, Array | Mean],
    shape: tuple[int, ...],
    key: Array,
    *,
    by_item: bool,
    adapt: Callable[[PhaseData, Params], Phase] = lambda data, _: data.phase,
) -> tuple[Params, dict[str, Any], MetricMeans]:
    """Run each phase on a rollout of `shape`. `adapt` may change it, given its first weights."""
    params, rules, metrics = net.params, dict(rules), dict(metrics)
    for index, given in enumerate(phases):
        data = given._replace(phase=given.phase.summed_over(shape[0]))
        data = data._replace(phase=adapt(data, params))
        phase, phase_key = data.phase, jax.random.fold_in(key, index)
        run = functools.partial(_run_phase, net, data, phase_key, by_item and data.is_rollout)
        (params, rules[phase.name]), (means, items) = only_if(
            phase.when, run, (params, rules[phase.name])
        )
        check_unique([*metrics, *means])
        ran = jnp.float32(True if phase.when is None else phase.when)
        metrics |= {name: Mean(x, ran) for name, x in means.items()}
        metrics |= {ITEMS + name: join_windows(x, *shape) for name, x in items.items()}
    return params, rules, metrics


class EpochsResult(NamedTuple):
    params: Params
    rule_state: Any
    metrics: Metrics
    """Means over the minibatches."""
    items: dict[str, Array]
    """If asked for: each loss at each row of the windows, as a mean over the row's uses."""


def run_epochs(
    net: Net, data: PhaseData, rule_state: Any, key: Array, *, by_item: bool
) -> EpochsResult:
    """Use every window once per epoch, in minibatches as equal as can be.

    A minibatch that would be a window short is filled with a repeat of weight 0.
    """
    phase, windows, epochs = data.phase, data.windows, data.epochs.epochs
    length, total = windows.shape
    used, (count, size) = minibatches(data.epochs, data.workers, length, total)
    shuffle_key, step_key = jax.random.split(key)
    if size == total:
        order = jnp.broadcast_to(jnp.arange(total), (epochs, total))
    else:
        slots = np.arange(size * count).reshape(size, count).T  # A spare falls last in its row.
        order = (
            jnp.broadcast_to(slots, (epochs, *slots.shape))
            if data.workers > 1
            else permutations(shuffle_key, epochs, total)[:, np.minimum(slots, used - 1)]
        )
        windows = replicate(windows)
    # Values leave the loop as arrays, which compiles faster than dicts. These are their names.
    metric_names: list[str] = []
    loss_names: list[str] = []

    def step(carry: tuple[Params, Any], turn: tuple[Array, Array]) -> tuple[Any, Any]:
        (number, picks), before = turn, net.with_params(carry[0])
        batch = windows if size == total else _select(windows, shard(picks, 0))
        if size * count > used:
            real = jnp.arange(size) * count + number % count < used
            batch = batch.add(weight=batch.weight * real[None])
        rule_key, loss_key = standard_keys(jax.random.fold_in(step_key, number), 2)
        batch = batch.replace(
            fields=shard(batch.fields, 1), memory=shard(batch.memory, 0), key=loss_key
        )
        params, rule_state, metrics = phase.step(before, carry[1], batch, rule_key)
        losses = phase.evaluate(before, batch).losses if by_item else {}
        metric_names[:], loss_names[:] = metrics, losses
        items = batch.table({**losses, "": jnp.ones(())}) * batch.weight[None] if by_item else None
        return replicate((params, rule_state)), (jnp.array([*metrics.values()], jnp.float32), items)

    turns = jnp.arange(epochs * count), order.reshape(-1, size)
    (params, rule_state), (table, items) = jax.lax.scan(step, (net.params, rule_state), turns)
    metrics = dict(zip(metric_names, table.mean(axis=0), strict=True))
    if not by_item:
        return EpochsResult(params, rule_state, metrics, {})
    sums = jnp.zeros((len(loss_names) + 1, length, total), jnp.float32)
    *sums_by_loss, uses = sums.at[:, :, turns[1]].add(jnp.moveaxis(items, 0, 2))
    means = [x / jnp.maximum(uses, 1) for x in sums_by_loss]
    return EpochsResult(params, rule_state, metrics, dict(zip(loss_names, means, strict=True)))


def _run_phase(
    net: Net, data: PhaseData, key: Array, by_item: bool, carry: tuple[Params, Any]
) -> tuple[tuple[Params, Any], tuple[Metrics, Metrics]]:
    result = run_epochs(net.with_params(carry[0]), data, carry[1], key, by_item=by_item)
    params = data.phase.finish(net.with_params(result.params), result.metrics)
    return (params, result.rule_state), (result.metrics, result.items)


def _window_memory(net: Net, batch: Batch, windows: Split) -> Array:
    """The hidden state before each window, [parts, B, ...]."""
    if windows.parts == 1 or not batch.memory.size:
        return jnp.broadcast_to(batch.memory, (windows.parts, *batch.memory.shape))

    def unroll(memory: Array, inputs: Any) -> tuple[Array, Array]:
        after = net.encode(inputs, memory, unroll=True)[1][-1]
        return after, after

    shape = windows.parts - 1, windows.size
    inputs = jax.tree.map(
        lambda x: x[: math.prod(shape)].reshape(shape + x.shape[1:]), batch.inputs
    )
    return jnp.concatenate([batch.memory[None], jax.lax.scan(unroll, batch.memory, inputs)[1]])


def _select(windows: Batch, picks: Array) -> Batch:
    return windows.map_columns(
        lambda tree, axis: jax.tree.map(lambda x: jnp.take(x, picks, axis, mode="clip"), tree)
    )
