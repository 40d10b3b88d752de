"""Deep Sets (Zaheer et al. 2017), with a layer of self-attention if asked (Lee et al. 2019)."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.nets.layers import Layers, dense, init_dense
from upslope.nets.set_rows import SetRows

_HEADS = 4


class SetEncoder:
    """Embeds each row alike, and pools the real ones by their mean and their maximum."""

    def __init__(self, rows: SetRows, activation: str, layer_norm: bool) -> None:
        self.rows, width = rows, rows.settings.size
        self._layers = Layers(rows.leaf.shape[1], (width, width), activation, None, layer_norm)
        self._width, self._heads = width, math.gcd(width, _HEADS)
        self.size = 2 * width + 1
        """The pooled features, whose last is log(1 + the count of rows)."""

    def init(self, key: Array) -> Params:
        keys, width = jax.random.split(key, 3), self._width
        params: Params = {"rows": self._layers.init(keys[0])}
        if self.rows.settings.attention:
            params["attention"] = init_dense(keys[1], width, 3 * width, gain=math.sqrt(3))
            params["mixing"] = init_dense(keys[2], width, width, gain=1)
        return params

    def __call__(self, params: Params, values: Array, real: Array) -> tuple[Array, Array]:
        """The pooled features [..., size], and the rows' own, which are 0 for padding."""
        x, kept = self._layers(params["rows"], values), real[..., None]
        if "attention" in params:
            x += dense(params["mixing"], self._attended(dense(params["attention"], x), real))
        x, count = jnp.where(kept, x, 0), real.sum(axis=-1, keepdims=True, dtype=jnp.float32)
        largest = jnp.where(count > 0, jnp.where(kept, x, -1e30).max(axis=-2), 0)
        pooled = x.sum(axis=-2) / jnp.maximum(count, 1), largest, jnp.log(1 + count)
        return jnp.concatenate(pooled, axis=-1), x

    def _attended(self, projected: Array, real: Array) -> Array:
        by_head = projected.reshape(*projected.shape[:-1], 3 * self._heads, -1)
        query, key, value = jnp.split(by_head.swapaxes(-2, -3), 3, axis=-3)
        scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
        weights = jax.nn.softmax(jnp.where(real[..., None, None, :], scores, -1e30))
        return (weights @ value).swapaxes(-2, -3).reshape(*projected.shape[:-1], self._width)
