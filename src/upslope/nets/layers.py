"""Dense layers and stacks of them. Inputs may have any batch axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from upslope import remat
from upslope.backend.matmul import matmul
from upslope.core.interfaces import Params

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
    """A layer's weights, and those with which `layer_norm_of` follows it."""
    return {**layer, "gain": jnp.ones_like(layer["bias"]), "offset": jnp.zeros_like(layer["bias"])}


def layer_norm_of(layer: Params, x: Array) -> Array:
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
            lambda x, layer=layer: activation(layer_norm_of(layer, dense(layer, x)))
            for layer in params
        ]
        return jnp.asarray(remat.chain(blocks, x, self.recompute))


@dataclass(frozen=True)
class MLP:
    """Hidden layers and a linear output, which starts at exactly 0 for every input."""

    hidden: Layers
    outputs: int

    def init(self, key: Array) -> Params:
        """Weights under "hidden" and "output"."""
        output = init_dense(key, self.hidden.size, self.outputs, gain=0)
        return {"hidden": self.hidden.init(key), "output": output}

    def __call__(self, params: Params, x: Array) -> Array:
        """Outputs [..., outputs]."""
        return dense(params["output"], self.hidden(params["hidden"], x))
