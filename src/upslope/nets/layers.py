"""Dense layers and stacks of them. Inputs may have any batch axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Params

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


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
    y: Array = rows @ params["weight"] + params["bias"][None]
    return y.reshape(*x.shape[:-1], y.shape[-1])


@dataclass(frozen=True)
class MLP:
    """Hidden layers and a linear output, which starts at exactly 0 for every input."""

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    activation: str

    def init(self, key: Array) -> Params:
        """Weights under "hidden", by layer, and "output"."""
        sizes = (self.inputs, *self.hidden)
        keys = jax.random.split(key, len(sizes))
        return {
            "hidden": [init_dense(keys[i], sizes[i], size) for i, size in enumerate(self.hidden)],
            "output": init_dense(keys[-1], sizes[-1], self.outputs, gain=0),
        }

    def __call__(self, params: Params, x: Array) -> Array:
        """Outputs [..., outputs]."""
        for layer in params["hidden"]:
            x = ACTIVATIONS[self.activation](dense(layer, x))
        return dense(params["output"], x)
