"""Features, their discounted sum, and the decoder that alone gives them meaning."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.interfaces import Params
from upslope.core.spaces import Tree
from upslope.nets.encoder import Encoder, InputNormalizer
from upslope.nets.layers import MLP, Layers, dense, init_dense
from upslope.nets.preprocessing import flat_features, flat_size


class SuccessorNetwork:
    """The groups "features" (φ), "successor" (ψ) and "decoder", with ReLU between layers."""

    def __init__(self, encoder: Encoder, hidden: tuple[int, ...], size: int, norm: bool) -> None:
        self._encoder, self._norm, self.size = encoder, norm, size
        self.layers = Layers(encoder.size, (*hidden, size), "relu")
        leaves = encoder.inputs.space.leaves
        self._successor = MLP(Layers(size, hidden, "relu"), size)
        self._decoder = MLP(Layers(size, hidden, "relu"), sum(map(flat_size, leaves)))

    def init(self, key: Array) -> Params:
        """Every group's weights."""
        keys = jax.random.split(key, 4)
        actions = sum(map(flat_size, self._encoder.action_space.leaves))
        embedding = init_dense(keys[3], actions, self.size)
        return {
            "features": self.layers.init(keys[0]),
            "successor": self._successor.init(keys[1]),
            "decoder": {**self._decoder.init(keys[2]), "action": embedding},
        }

    def features(self, params: Params, encoded: Array) -> Array:
        """φ [..., size], from the encoder's output."""
        *hidden, last = params["features"]
        return dense(last, self.layers(hidden, encoded))

    def held(self, features: Array) -> Array:
        """What every head reads of φ. No gradient goes back through it.

        Rectified features are all positive, so without centring, an update at one state would move
        every other by a third as much, which is far more than neighbouring values differ.
        """
        rectified = jax.nn.relu(jax.nn.standardize(features) if self._norm else features)
        return jax.lax.stop_gradient(rectified - rectified.mean(axis=-1, keepdims=True))

    def successors(self, params: Params, features: Array) -> Array:
        """ψ [..., size]."""
        return self._successor(params["successor"], self.held(features))

    def predict(self, params: Params, features: Array, action: Tree) -> Array:
        """The next observation, in the form that `frame` gives."""
        leaves = self._encoder.action_space.leaves
        taken = jnp.concatenate([flat_features(x, x.pick(action)) for x in leaves], axis=-1)
        moved = features + dense(params["decoder"]["action"], taken)
        return self._decoder(params["decoder"], jax.nn.relu(moved))

    def pictures(self, real: Array, predicted: Array) -> dict[str, Any]:
        """Two such vectors [T, B, n], as `Inputs.pictures` shows them."""
        inputs = self._encoder.inputs
        ends = np.cumsum([flat_size(leaf) for leaf in inputs.space.leaves])[:-1]
        return inputs.pictures(*(jnp.split(x, ends, axis=-1) for x in (real, predicted)))

    def frame(self, statistics: InputNormalizer, obs: Tree, lead: tuple[int, ...]) -> Array:
        """Observations as vectors [*lead, n]."""
        leaves = self._encoder.inputs.targets(statistics.observations, obs)
        return jnp.concatenate([x.reshape(*lead, x.size // math.prod(lead)) for x in leaves], -1)
