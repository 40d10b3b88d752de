"""Batch renormalization (Ioffe 2017), with its running statistics kept among the weights."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.nets.layers import ACTIVATIONS, Layers, dense, init_dense
from upslope.nets.module import Module

MOMENTUM, EPSILON = 0.99, 1e-3
RENORMALIZE_AFTER_UPDATES = 100_000

Network = TypeVar("Network", bound=Module)
Result = TypeVar("Result")


class BatchStatistics(NamedTuple):
    """What a layer normalizes by outside training. No gradient reaches it."""

    mean: Array
    variance: Array
    updates: Array


class _Training:
    """Stands in for a layer's `BatchStatistics` during one pass, and takes the new ones."""

    def __init__(self, running: BatchStatistics, valid: Array | None) -> None:
        self.running, self.valid = running, valid


class BatchNormLayers(Layers):
    """CrossQ's body: batch normalization of the input, and after each dense layer's activation.

    It uses its running statistics, except inside `with_batch_statistics`.
    """

    def init(self, key: Array) -> list[Params]:
        if self.recompute:
            raise UpslopeError("Batch normalization cannot be rematerialized. Leave remat out.")
        sizes = enumerate(pairwise((self.inputs, *self.widths)))
        layers = [init_dense(jax.random.fold_in(key, i), *x) | _init_norm(x[1]) for i, x in sizes]
        return list(self.project([_init_norm(self.inputs), *layers])) if layers else []

    def __call__(self, params: list[Params], x: Array) -> Array:
        for layer in params:
            x = ACTIVATIONS[self.activation](dense(layer, x)) if "weight" in layer else x
            if isinstance(mode := layer["statistics"], _Training):
                x, mode.running = batch_normalize(x, mode.running, mode.valid)
            else:
                mean, variance = (_like(y, x) for y in jax.lax.stop_gradient(mode[:2]))
                x = (x - mean) * jax.lax.rsqrt(variance + EPSILON)
            x = x * _like(layer["gain"], x) + _like(layer["offset"], x)
        return x


def with_batch_statistics(
    network: Network, function: Callable[[Network], Result], valid: Array | None = None
) -> tuple[Result, Network]:
    """`function(network)` in training mode, and the network with its running statistics moved.

    A loss returns that network as state. `valid` flags the rows that count, as `batch.valid` does.
    """
    params = _map_statistics(lambda x: _Training(x, valid), network.params)
    result = function(network.with_params(params))
    return result, network.with_params(_map_statistics(lambda x: x.running, params))


def batch_normalize(
    x: Array, running: BatchStatistics, valid: Array | None = None, epsilon: float = EPSILON
) -> tuple[Array, BatchStatistics]:
    """Standard scores [..., n] by the statistics of the batch, and the new running statistics."""
    axes, where = tuple(range(x.ndim - 1)), None if valid is None else valid[..., None]
    mean = jnp.mean(x, axes, where=where)
    centered = x - _like(mean, x)
    variance = jnp.square(centered).mean(axes, where=where)
    (now, spread), old = jax.lax.stop_gradient(((mean, variance), running))
    is_on, inverse = old.updates >= RENORMALIZE_AFTER_UPDATES, jax.lax.rsqrt(old.variance + epsilon)
    ratio = jnp.where(is_on, (jnp.sqrt(spread + epsilon) * inverse).clip(1 / 3, 3), 1)
    shift = jnp.where(is_on, ((now - old.mean) * inverse).clip(-5, 5), 0)
    scores = centered * _like(ratio * jax.lax.rsqrt(variance + epsilon), x) + _like(shift, x)
    moved = (MOMENTUM * a + (1 - MOMENTUM) * b for a, b in zip(old, (now, spread), strict=False))
    return scores, BatchStatistics(next(moved), next(moved), old.updates + 1)


def has_statistics(params: Any) -> bool:
    return any(map(_is_statistics, jax.tree.leaves(params, _is_statistics)))


def with_statistics_of(params: Any, other: Any) -> Any:
    """A network's weights, with the running statistics of another copy of it."""
    return jax.tree.map(
        lambda own, new: new if _is_statistics(own) else own, params, other, is_leaf=_is_statistics
    )


def _map_statistics(function: Callable[[Any], Any], params: Any) -> Any:
    return jax.tree.map(
        lambda x: function(x) if _is_statistics(x) else x, params, is_leaf=_is_statistics
    )


def _is_statistics(node: Any) -> bool:
    return isinstance(node, BatchStatistics | _Training)


def _init_norm(size: int) -> Params:
    zeros = jnp.zeros(size, jnp.float32)
    statistics = BatchStatistics(zeros, zeros + 1, jnp.float32(0))
    return {"gain": zeros + 1, "offset": zeros, "statistics": statistics}


def _like(vector: Array, x: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector, x.ndim)
