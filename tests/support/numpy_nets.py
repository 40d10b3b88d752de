"""The library's network bodies, written again in NumPy from their papers."""

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def affine(layer, x):
    return x @ layer["weight"] + layer["bias"]


def layer_norm(layer, x):
    scores = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return scores * layer["gain"] + layer["offset"]


def residual(params, x):
    first, *blocks, last = params["hidden"]
    x = affine(first, x)
    for block in blocks:
        x = x + affine(block["contract"], relu(affine(block["expand"], layer_norm(block, x))))
    return affine(params["output"], layer_norm(last, x))


def spherical(params, x):
    first, *blocks = params["hidden"]
    x = unit(first["gain"] * (unit(np.c_[x, np.full(len(x), 3)]) @ first["weight"]))
    for block in blocks:
        inner = relu(block["expand"]["gain"] * (x @ block["expand"]["weight"])) + 1e-8
        step = block["step"] * (1 / (len(blocks) + 1)) / (1 / np.sqrt(x.shape[-1]))
        x = unit(x + step * (unit(inner @ block["contract"]["weight"]) - x))
    heads = [affine(y, y["inner"]["gain"] * (x @ y["inner"]["weight"])) for y in params["output"]]
    return np.concatenate(heads, -1)


def batch_normalized(params, x, training):
    """The outputs, and each layer's running mean and variance after a pass in training."""
    moved = []
    for layer in params["hidden"]:
        x = relu(affine(layer, x)) if "weight" in layer else x
        running, batch = np.array(layer["statistics"][:2]), np.array([x.mean(0), x.var(0)])
        mean, variance = batch if training else running
        x = (x - mean) / np.sqrt(variance + 1e-3) * layer["gain"] + layer["offset"]
        moved.append(0.99 * running + 0.01 * batch)
    return affine(params["output"], x), moved
