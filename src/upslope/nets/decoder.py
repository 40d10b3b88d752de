"""The decoder that reconstructs an image from features."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.nets.cnn import convolve
from upslope.nets.layers import dense, init_dense

_CHANNELS = 8


def convolve_transposed(images: Array, kernel: Array) -> Array:
    """Upsample images [N, H, W, C] to [N, 2H, 2W, F] with a kernel [3, 3, C, F] of stride 2.

    Each of the four pixels that an input pixel becomes is a 2 x 2 convolution of stride 1, so the
    zeros that the usual form inserts are never multiplied.
    """
    (count, height, width, _), (channels, filters) = images.shape, kernel.shape[2:]
    taps = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)]).reshape(2, 2, 2, 2, channels, filters)
    taps = taps[:, ::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, channels, 4 * filters)
    blocks = convolve(jnp.pad(images, [(0, 0), (1, 0), (1, 0), (0, 0)]), taps, 1)
    blocks = blocks.reshape(count, height, width, 2, 2, filters).swapaxes(2, 3)
    return blocks.reshape(count, 2 * height, 2 * width, filters)


@dataclass(frozen=True)
class ImageDecoder:
    """A dense layer and two transposed convolutions, of which the last is linear."""

    inputs: int
    shape: tuple[int, ...]
    """Height, width and channels."""

    @property
    def _coarse(self) -> tuple[int, int, int]:
        return -(-self.shape[0] // 4), -(-self.shape[1] // 4), _CHANNELS

    def init(self, key: Array) -> Params:
        """Weights under "input" and "filters"."""
        first_key, *keys = jax.random.split(key, 3)
        filters = []
        for layer_key, outputs in zip(keys, (_CHANNELS, self.shape[2]), strict=True):
            layer = init_dense(layer_key, 9 * _CHANNELS, outputs)
            filters.append({**layer, "weight": layer["weight"].reshape(3, 3, _CHANNELS, outputs)})
        first = init_dense(first_key, self.inputs, math.prod(self._coarse))
        return {"input": first, "filters": filters}

    def __call__(self, params: Params, features: Array) -> Array:
        """Images [..., H, W, C]."""
        x = dense(params["input"], features).reshape(-1, *self._coarse)
        for layer in params["filters"]:
            x = convolve_transposed(jax.nn.elu(x), layer["weight"])
            x += layer["bias"][None, None, None]
        return x[:, : self.shape[0], : self.shape[1]].reshape(*features.shape[:-1], *self.shape)
