"""The convolutional network (CNN) for image observations."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from upslope import remat
from upslope.backend.matmul import matmul, multiplying_in
from upslope.core.interfaces import Params
from upslope.nets.layers import dense, init_dense, normalize_layer, with_norm

_LARGE_IMAGE = 10_000
"""With fewer numbers, copying slices costs little."""


class Filter(NamedTuple):
    """One square convolution. `size` is a multiple of `stride`."""

    size: int
    stride: int
    channels: int


def convolve_natively(images: Array, kernel: Array, stride: int) -> Array:
    """XLA's convolution of images [N, H, W, C] with a kernel [k, k, C, F]."""
    return jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@multiplying_in("float32")
def convolve_by_product(images: Array, kernel: Array, stride: int) -> Array:
    """`convolve_natively` as slices and one matrix product.

    On CPU, the native form's gradient is many times slower inside a compiled loop. Folding each
    stride-by-stride block into the channels leaves (k / stride)**2 slices of stride 1. They are
    cut before the product or after it, whichever copies fewer numbers.
    """
    span = kernel.shape[0] // stride
    count, channels, filters = len(images), *kernel.shape[2:]
    rows, columns = images.shape[1] // stride, images.shape[2] // stride
    blocks = images[:, : rows * stride, : columns * stride]
    blocks = blocks.reshape(count, rows, stride, columns, stride * channels).swapaxes(2, 3)
    blocks = blocks.reshape(count, rows, columns, -1)
    height, width = rows - span + 1, columns - span + 1
    windows = [np.s_[:, i : i + height, j : j + width] for i, j in np.ndindex(span, span)]
    matrix = kernel.reshape(span, stride, span, stride * channels, filters).swapaxes(1, 2)
    depth = blocks.shape[-1]
    if rows * columns * filters < height * width * depth:
        wide = matrix.reshape(span**2, depth, filters).swapaxes(0, 1).reshape(depth, -1)
        terms = matmul(blocks.reshape(-1, depth), wide).reshape(count, rows, columns, -1, filters)
        return reduce(jnp.add, [terms[(*window, k)] for k, window in enumerate(windows)])
    patches = jnp.concatenate([blocks[window] for window in windows], -1)
    flat = matmul(patches.reshape(count * height * width, -1), matrix.reshape(-1, filters))
    return flat.reshape(count, height, width, filters)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def convolve_large_on_cpu(images: Array, kernel: Array, stride: int) -> Array:
    """The native form for the value, which copies least, and products for the derivatives."""
    return convolve_natively(images, kernel, stride)


@partial(convolve_large_on_cpu.defjvp, symbolic_zeros=True)
def _convolve_jvp(stride: int, primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    (images, kernel), (images_dot, kernel_dot) = primals, tangents
    terms = [
        convolve_by_product(x, y, stride)
        for x, y in ((images_dot, kernel), (images, kernel_dot))
        if SymbolicZero not in (type(x), type(y))
    ]
    return convolve_natively(images, kernel, stride), reduce(jnp.add, terms)


def convolve(images: Array, kernel: Array, stride: int) -> Array:
    """The convolution in whichever form is quicker on the platform."""
    is_large = math.prod(images.shape[1:]) >= _LARGE_IMAGE
    on_cpu: Any = convolve_large_on_cpu if is_large else convolve_by_product
    convolved: Array = jax.lax.platform_dependent(
        images,
        kernel,
        cpu=lambda *factors: on_cpu(*factors, stride),
        default=partial(convolve_natively, stride=stride),
    )
    return convolved


@dataclass(frozen=True)
class ConvNet:
    """The Atari network (Mnih et al. 2015) for large images, and a lighter one for small grids."""

    shape: tuple[int, ...]
    """Height, width and channels."""
    recompute: remat.Mode | None = None
    layer_norm: bool = False

    @property
    def filters(self) -> tuple[Filter, ...]:
        """The convolutions, chosen by the shorter side."""
        side = min(self.shape[:2])
        if side >= 36:
            return Filter(8, 4, 32), Filter(4, 2, 64), Filter(3, 1, 64)
        if side >= 16:
            return Filter(4, 2, 16), Filter(3, 1, 32)
        return (Filter(min(3, side), 1, 16),)

    @property
    def size(self) -> int:
        """The number of features."""
        return 512 if min(self.shape[:2]) >= 36 else 128

    def init(self, key: Array) -> Params:
        """Weights under "filters", by layer, and "output"."""
        *keys, last_key = jax.random.split(key, len(self.filters) + 1)
        height, width, channels = self.shape
        layers = []
        for layer_key, (size, stride, outputs) in zip(keys, self.filters, strict=True):
            layer = init_dense(layer_key, size * size * channels, outputs)
            layers.append({**layer, "weight": layer["weight"].reshape(size, size, channels, -1)})
            height, width = (math.ceil((side - size) / stride) + 1 for side in (height, width))
            channels = outputs
        output = init_dense(last_key, height * width * channels, self.size)
        if self.layer_norm:
            *layers, output = map(with_norm, [*layers, output])
        return {"filters": layers, "output": output}

    def __call__(self, params: Params, images: Array) -> Array:
        """Features [..., size] of images [..., H, W, C]."""
        lead = images.shape[:-3]
        blocks = [
            partial(_conv_layer, layer, stride)
            for layer, (_, stride, _) in zip(params["filters"], self.filters, strict=True)
        ]
        x = remat.chain(blocks, images.reshape(math.prod(lead), *self.shape), self.recompute)
        output = params["output"]
        return jax.nn.relu(normalize_layer(output, dense(output, x.reshape(*lead, -1))))


def _conv_layer(layer: Params, stride: int, images: Array) -> Array:
    rows, columns = (-side % stride for side in images.shape[1:3])  # Else the far edges go unseen.
    padded = jnp.pad(images, [(0, 0), (0, rows), (0, columns), (0, 0)])
    convolved = convolve(padded, layer["weight"], stride)
    return jax.nn.relu(normalize_layer(layer, convolved + layer["bias"][None, None, None]))
