"""Bodies of residual blocks: SimBa's (Lee et al. 2024) and SimbaV2's (Lee et al. 2025)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope import remat
from upslope.backend.matmul import matmul
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.nets.layers import (
    ACTIVATIONS,
    Layers,
    dense,
    init_dense,
    l2_normalize,
    normalize_layer,
    project_weights,
)

_EXPANSION = 4
"""How much wider a block is inside."""
_SHIFT = 3.0


@dataclass(frozen=True)
class _Blocks(Layers):
    """One block for each of the `widths`."""

    def __post_init__(self) -> None:
        if len(set(self.widths)) > 1:
            raise UpslopeError(
                f"Residual blocks add to their input, so all need one width, not {self.widths}."
            )


class ResidualLayers(_Blocks):
    """A linear layer, blocks x + W2 relu(W1 LayerNorm(x)), and a last layer normalization."""

    def init(self, key: Array) -> list[Params]:
        if not self.widths:
            return []
        size, keys = self.size, iter(jax.random.split(key, 1 + 2 * len(self.widths)))
        norm = {"gain": jnp.ones(size, jnp.float32), "offset": jnp.zeros(size, jnp.float32)}
        first = init_dense(next(keys), self.inputs, size, gain=1)
        blocks = [
            {
                **norm,
                "expand": init_dense(next(keys), size, _EXPANSION * size, (2 * _EXPANSION) ** 0.5),
                "contract": init_dense(next(keys), _EXPANSION * size, size),
            }
            for _ in self.widths
        ]
        return list(self.project([first, *blocks, norm]))

    def __call__(self, params: list[Params], x: Array) -> Array:
        def block(layer: Params, x: Array) -> Array:
            inner = dense(layer["expand"], normalize_layer(layer, x))
            return x + dense(layer["contract"], ACTIVATIONS[self.activation](inner))

        if not params:
            return x
        blocks = [partial(block, layer) for layer in params[1:-1]]
        return normalize_layer(params[-1], remat.chain(blocks, dense(params[0], x), self.recompute))


class SphericalLayers(_Blocks):
    """Features and weights on the unit sphere. Every layer is projected, the output's too.

    A learned gain vector is stored at a scale that sets how fast Adam moves it.
    """

    def init(self, key: Array) -> list[Params]:
        if not self.widths:
            return []
        size, keys = self.size, iter(jax.random.split(key, 1 + 2 * len(self.widths)))
        inner = _EXPANSION * size
        first = _init_linear(next(keys), self.inputs + 1, size, math.sqrt(2 / size))
        blocks = [
            {
                "expand": _init_linear(next(keys), size, inner, math.sqrt(2 / inner)),
                "contract": _init_linear(next(keys), inner, size),
                "step": jnp.full(size, size**-0.5, jnp.float32),
            }
            for _ in self.widths
        ]
        return [first, *blocks]

    def __call__(self, params: list[Params], x: Array) -> Array:
        def block(layer: Params, x: Array) -> Array:
            inner = ACTIVATIONS[self.activation](_linear(layer["expand"], x)) + 1e-8
            step = layer["step"] * (self.size**0.5 / (len(self.widths) + 1))
            return interpolate(x, l2_normalize(_linear(layer["contract"], inner)), step)

        if not params:
            return x
        x = l2_normalize(_linear(params[0], embed(x)))
        return jnp.asarray(remat.chain([partial(block, y) for y in params[1:]], x, self.recompute))

    def project(self, params: Any) -> Any:
        return project_weights(params)

    project_output = project

    def init_output(self, key: Array, sizes: tuple[int, ...]) -> Any:
        """A head W2 (g * W1 x) + b for each part."""
        keys = iter(jax.random.split(jax.random.fold_in(key, 2**16), 2 * len(sizes)))
        return [
            {
                "inner": _init_linear(next(keys), self.size, self.size, 1.0),
                **_init_linear(next(keys), self.size, size),
                "bias": jnp.zeros(size, jnp.float32),
            }
            for size in sizes
        ]

    def output(self, params: Any, x: Array) -> Array:
        return jnp.concatenate([dense(head, _linear(head["inner"], x)) for head in params], axis=-1)


def embed(x: Array) -> Array:
    """Inputs [..., n] as unit vectors [..., n + 1]. A constant last entry preserves their size."""
    return l2_normalize(jnp.concatenate([x, jnp.full((*x.shape[:-1], 1), _SHIFT, x.dtype)], -1))


def interpolate(start: Array, end: Array, step: Array) -> Array:
    """A `step` [n] of the way between unit vectors [..., n], and back onto the sphere."""
    return l2_normalize(start + jax.lax.broadcast_to_rank(step, start.ndim) * (end - start))


def _init_linear(key: Array, inputs: int, outputs: int, gain: float | None = None) -> Params:
    weight = l2_normalize(jax.random.orthogonal(key, inputs, m=outputs, dtype=jnp.float32), axis=0)
    gains = {} if gain is None else {"gain": jnp.full(outputs, gain, jnp.float32)}
    return {"weight": weight, **gains}


def _linear(layer: Params, x: Array) -> Array:
    y = matmul(jax.lax.collapse(x[None], 0, -1), layer["weight"]).reshape(*x.shape[:-1], -1)
    return y * jax.lax.broadcast_to_rank(layer["gain"], y.ndim) if "gain" in layer else y
