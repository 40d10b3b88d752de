"""Dense layers and stacks of them. Inputs may have any batch axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope import remat
from upslope.backend.matmul import matmul
from upslope.config.convert import Code
from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.interfaces import Params
from upslope.core.prng import standard_keys
from upslope.nets.module import Module, PytreeWeights, map_vectors

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
}


def init_dense(key: Array, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> Params:
    """Uniform weights of variance gain**2 / max(inputs, outputs), and zero biases.

    That is the scale of an orthogonal matrix with this gain, without compiling a QR factorisation.
    """
    limit = gain * math.sqrt(3 / max(inputs, outputs))
    shape = (inputs, outputs)
    weight = (
        jax.random.uniform(key, shape, jnp.float32, -limit, limit)
        if gain
        else jnp.zeros(shape, jnp.float32)
    )
    return {"weight": weight, "bias": jnp.zeros(outputs, jnp.float32)}


def dense(params: Params, x: Array) -> Array:
    """An affine map of the last axis."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y: Array = matmul(rows, params["weight"]) + params["bias"][None]
    return y.reshape(*x.shape[:-1], y.shape[-1])


def with_norm(layer: Params) -> Params:
    """A layer's weights, and those with which `normalize_layer` follows it."""
    return {**layer, "gain": jnp.ones_like(layer["bias"]), "offset": jnp.zeros_like(layer["bias"])}


def normalize_layer(layer: Params, x: Array) -> Array:
    """Layer normalisation of the last axis (Ba et al. 2016), if the layer has weights for it."""
    if "gain" not in layer:
        return x
    gain, offset = (jax.lax.broadcast_to_rank(layer[name], x.ndim) for name in ("gain", "offset"))
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(centred).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * gain + offset


@dataclass(frozen=True)
class Layers:
    """Dense layers, each followed by the activation."""

    inputs: int
    widths: tuple[int, ...]
    activation: str
    recompute: remat.Mode | None = None
    layer_norm: bool = False
    custom: Callable[..., Any] | None = None
    """The user's `network(inputs, outputs, key)`, which an `MLP` runs in place of any layers."""

    @property
    def size(self) -> int:
        """The number of outputs."""
        return (self.inputs, *self.widths)[-1]

    def init(self, key: Array) -> list[Params]:
        """Weights, by layer."""
        sizes = pairwise((self.inputs, *self.widths))
        layers = [init_dense(jax.random.fold_in(key, i), *size) for i, size in enumerate(sizes)]
        return list(map(with_norm, layers)) if self.layer_norm else layers

    def __call__(self, params: list[Params], x: Array) -> Array:
        """Outputs [..., size]."""
        activation = ACTIVATIONS[self.activation]
        blocks = [
            lambda x, layer=layer: activation(normalize_layer(layer, dense(layer, x)))
            for layer in params
        ]
        return jnp.asarray(remat.chain(blocks, x, self.recompute))


class Head(Module):
    """A network on features, whose hidden layers auxiliary losses can train."""

    layers: Layers
    hidden_paths: tuple[tuple[str, ...], ...] = (("hidden",),)
    """Where the weights of `layers` are in `params`, in order."""


class MLP(Head):
    """Hidden layers and a linear output, which starts at exactly 0 for every input."""

    def __init__(self, layers: Layers, outputs: int) -> None:
        self.layers, self.outputs = layers, outputs
        if layers.custom:
            self.hidden_paths, self._title = (), f"The network {Code.of(layers.custom).name}"

    def init_params(self, key: Array) -> Params:
        if not self.layers.custom:
            output = init_dense(key, self.layers.size, self.outputs, gain=0)
            return {"hidden": self.layers.init(key), "output": output}
        try:
            module = self.layers.custom(self.layers.inputs, self.outputs, standard_keys(key, 1)[0])
            self._weights = PytreeWeights(module, self._title)
            params = {"network": self._weights.params_of(module)}
            example = jnp.zeros((1, self.layers.inputs), jnp.float32)
            size = jax.eval_shape(lambda: map_vectors(module, example, (1,), self._title)).size
        except UpslopeError:
            raise
        except Exception as error:
            raise wrap_user_error(
                f"{self._title}, as network(inputs, outputs, key),", error
            ) from error
        if size != self.outputs:
            raise UpslopeError(f"{self._title} must return {self.outputs} numbers, not {size}.")
        return params

    def forward(self, x: Array) -> Array:
        """Outputs [..., outputs] for inputs [..., inputs]."""
        if not self.layers.custom:
            return dense(self.params["output"], self.layers(self.params["hidden"], x))
        module = self._weights.module(self.params["network"])
        block = lambda x: map_vectors(module, x, x.shape[:-1], self._title)  # noqa: E731
        return jnp.asarray(remat.chain([block], x, self.layers.recompute))

    __call__: Callable[..., Any] = forward
