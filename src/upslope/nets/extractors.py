"""From the normalized leaves of an observation to one feature vector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope import remat
from upslope.config.convert import Code
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.leaf import Leaf
from upslope.core.observation_keys import key_of
from upslope.core.prng import standard_keys
from upslope.nets.cnn import ConvNet
from upslope.nets.module import PytreeWeights, map_vectors
from upslope.nets.preprocessing import Inputs, flat_features, flat_size


class FeatureExtractor:
    """Some leaves: images through a convolutional network each, and the rest flattened."""

    def __init__(
        self, inputs: Inputs, leaves: Sequence[Leaf], recompute: remat.Mode | None, layer_norm: bool
    ) -> None:
        self._leaves, self._is_stacked = leaves, inputs.frames > 1
        self._nets = {
            leaf: ConvNet(inputs.shape(leaf), recompute, layer_norm)
            for leaf in self._leaves
            if inputs.layouts[leaf]
        }
        self.size = sum(
            self._nets[leaf].size if leaf in self._nets else inputs.frames * flat_size(leaf)
            for leaf in self._leaves
        )

    def init(self, key: Array) -> Params:
        """Weights for each image, under the leaf's position."""
        return {
            str(i): self._nets[leaf].init(jax.random.fold_in(key, i))
            for i, leaf in enumerate(self._leaves)
            if leaf in self._nets
        }

    def __call__(self, params: Params, values: Mapping[Leaf, Array]) -> list[Array]:
        """Features [..., n], in parts that add up to `size`."""
        return [
            self._nets[x](params[str(i)], values[x])
            if x in self._nets
            else self._flat(x, values[x])
            for i, x in enumerate(self._leaves)
        ]

    def _flat(self, leaf: Leaf, value: Array) -> Array:
        features = flat_features(leaf, value)
        return jax.lax.collapse(features, features.ndim - 2) if self._is_stacked else features


class CustomExtractor:
    """A custom encoder: `make(observation_space, key)` gives a module for one observation.

    The module is any callable pytree, such as an Equinox module. Its float arrays are the weights.
    """

    def __init__(
        self,
        inputs: Inputs,
        leaves: Sequence[Leaf],
        make: Callable[..., Any],
        recompute: remat.Mode | None,
    ) -> None:
        if not leaves:
            raise UpslopeError("The whole observation is in sets, so encoder has nothing to read.")
        others = tuple(key_of(x.path) for x in inputs.space.leaves if x not in leaves)
        self._space = inputs.space.without(others)
        self._recompute = recompute
        self._inputs = inputs
        self._make = make
        self._title = f"The encoder {Code.of(make).name}"
        example = {
            leaf: jax.ShapeDtypeStruct(
                (1, *inputs.shape(leaf)), jnp.int32 if leaf.kind == "discrete" else jnp.float32
            )
            for leaf in leaves
        }
        try:
            params = jax.eval_shape(lambda: self.init(jax.random.key(0)))
            self.size: int = jax.eval_shape(
                lambda params, *values: self(params, dict(zip(example, values, strict=True)))[0],
                params,
                *example.values(),
            ).shape[-1]
        except UpslopeError:
            raise
        except Exception as error:
            raise UpslopeError(
                f"{self._title} failed with {type(error).__name__}: {error}\n"
                "encoder(observation_space, key) must return a module that maps one observation "
                "to one vector."
            ) from error

    def init(self, key: Array) -> Params:
        module = self._make(self._space.gym, standard_keys(key, 1)[0])
        self._weights = PytreeWeights(module, self._title)
        return self._weights.params_of(module)

    def __call__(self, params: Params, by_leaf: Mapping[Leaf, Array]) -> list[Array]:
        """Features [..., size], in one part."""
        module, space = self._weights.module(params), self._space
        values = [by_leaf[leaf] for leaf in space.leaves]
        lead = values[0].shape[: values[0].ndim - len(self._inputs.shape(space.leaves[0]))]

        def encode(leaves: list[Array]) -> Array:
            return map_vectors(lambda x: module(space.nest(x)), leaves, lead, self._title)

        return [jnp.asarray(remat.chain([encode], values, self._recompute))]
