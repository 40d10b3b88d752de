"""Dense layers and stacks of them. Inputs may have any batch axes."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope import remat
from upslope.backend.matmul import matmul
from upslope.config.convert import Code
from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.interfaces import Params
from upslope.core.prng import standard_keys
from upslope.nets.features import FeatureLayout, Pick
from upslope.nets.module import Module, PytreeWeights, map_vectors

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
}


def init_dense(key: Array, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> Params:
    """Uniform weights of variance gain**2 / max(inputs, outputs), and zero biases.

    That is the scale of an orthogonal matrix with this gain, without compiling a QR factorization.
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
    """Layer normalization of the last axis (Ba et al. 2016), if the layer has weights for it."""
    if "gain" not in layer:
        return x
    gain, offset = (jax.lax.broadcast_to_rank(layer[name], x.ndim) for name in ("gain", "offset"))
    centered = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(centered).mean(axis=-1, keepdims=True)
    return centered * jax.lax.rsqrt(variance + 1e-5) * gain + offset


def project_weights(params: Any) -> Any:
    """Every dense layer in a pytree, with each unit's incoming weights scaled to norm 1.

    A unit whose weights are all 0 keeps them.
    """

    def projected(path: tuple[Any, ...], x: Array) -> Array:
        return l2_normalize(x, axis=0) if getattr(path[-1], "key", None) == "weight" else x

    return jax.tree.map_with_path(projected, params)


def l2_normalize(x: Array, axis: int = -1) -> Array:
    """Vectors divided by their Euclidean norms, with a finite gradient at 0."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=axis, keepdims=True), 1e-16))


@dataclass(frozen=True)
class Layers:
    """The body of a network: dense layers, each followed by the activation.

    Subclasses are other bodies. With no `widths`, every body passes its input through.
    """

    inputs: int
    widths: tuple[int, ...]
    activation: str
    recompute: remat.Mode | None = None
    layer_norm: bool = False
    custom: Callable[..., Any] | None = None
    """The user's `network(inputs, outputs, key)`, which an `MLP` runs in place of any layers."""
    projected: bool = False
    """Whether the hidden layers' weights are projected to unit norm after every update."""
    layout: FeatureLayout | None = None
    """The parts of the encoder's features, if the body reads only their first `inputs`."""

    def for_critic(self) -> "Layers":
        """The same body, reading the features that are for critics alone too."""
        extra = self.layout.critic_only if self.layout else 0
        return dataclasses.replace(self, inputs=self.inputs + extra)

    def own_inputs(self, features: Array) -> Array:
        """The features that the body reads."""
        return features[..., : self.inputs] if self.layout else features

    @property
    def size(self) -> int:
        """The number of outputs."""
        return (self.inputs, *self.widths)[-1]

    @property
    def shared_depth(self) -> int:
        """How many of the `widths` the two streams of a dueling network share."""
        return len(self.widths) - 1 if type(self) is Layers else len(self.widths)

    def init(self, key: Array) -> list[Params]:
        """Weights, by layer."""
        sizes = pairwise((self.inputs, *self.widths))
        layers = [init_dense(jax.random.fold_in(key, i), *size) for i, size in enumerate(sizes)]
        return list(self.project(list(map(with_norm, layers)) if self.layer_norm else layers))

    def __call__(self, params: list[Params], x: Array) -> Array:
        """Outputs [..., size]."""
        activation = ACTIVATIONS[self.activation]
        blocks = [
            lambda x, layer=layer: activation(normalize_layer(layer, dense(layer, x)))
            for layer in params
        ]
        return jnp.asarray(remat.chain(blocks, x, self.recompute))

    def project(self, params: list[Params]) -> Any:
        """The body's weights as they must be after an update."""
        return project_weights(params) if self.projected else params

    def init_output(self, key: Array, sizes: tuple[int, ...]) -> Any:
        """The weights of the layer that follows the body, whose outputs have parts of `sizes`."""
        return init_dense(key, self.size, sum(sizes), gain=0)

    def output(self, params: Any, x: Array) -> Array:
        """Apply the output layer, whose weights `init_output` made."""
        return dense(params, x)

    def project_output(self, params: Any) -> Any:
        """The output layer's weights as they must be after an update."""
        return params


class RowScorer:
    """A head's outputs for the rows that actions pick: one function of each row and the context.

    `positions` gives the outputs [rows, k] that belong to each row.
    """

    def __init__(self, layers: Layers, context: int, positions: Callable[[Pick], Any]) -> None:
        assert layers.layout
        self._layout, self._context = layers.layout, context
        self._activation = ACTIVATIONS[layers.activation]
        self._positions = [positions(pick) for pick in self._layout.picks]

    @classmethod
    def of(cls, layers: Layers, context: int, positions: Callable[[Pick], Any]) -> Any:
        """A scorer if an action picks a row, or else `None`."""
        return cls(layers, context, positions) if layers.layout and layers.layout.picks else None

    def init(self, key: Array) -> list[Params]:
        """The last layer starts at 0, like a head's."""
        params = []
        for i, (pick, positions) in enumerate(
            zip(self._layout.picks, self._positions, strict=True)
        ):
            keys, width = jax.random.split(jax.random.fold_in(key, 2**20 + i), 3), pick.size
            layers = {"row": (width, width, 1), "context": (self._context, width, 1)}
            layers["output"] = width, positions.shape[1], 0
            params.append({x: init_dense(k, *layers[x]) for x, k in zip(layers, keys, strict=True)})
        return params

    def __call__(self, params: list[Params], features: Array, context: Array, rest: Array) -> Array:
        """The outputs `rest`, with those of the rows replaced."""
        parts, order, end = [rest], np.arange(rest.shape[-1]), rest.shape[-1]
        for own, rows, places in zip(
            params, self._layout.rows(features), self._positions, strict=True
        ):
            hidden = dense(own["row"], rows) + dense(own["context"], context)[..., None, :]
            parts.append(jax.lax.collapse(dense(own["output"], self._activation(hidden)), -2))
            order[places.ravel()] = np.arange(end, end := end + places.size)
        joined = jnp.concatenate(parts, axis=-1)
        runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
        return jnp.concatenate([joined[..., x[0] : x[-1] + 1] for x in runs], axis=-1)


class Head(Module):
    """A network on features, whose hidden layers auxiliary losses can train."""

    layers: Layers
    hidden_paths: tuple[tuple[str, ...], ...] = (("hidden",),)
    """Where the weights of `layers` are in `params`, in order."""


class MLP(Head):
    """A body and a linear output, which starts at exactly 0 unless the body is spherical."""

    scorer: RowScorer | None = None

    def __init__(self, layers: Layers, *outputs: int) -> None:
        self.layers, self.outputs, self._parts = layers, sum(outputs), outputs
        if layers.custom:
            self.hidden_paths, self._title = (), f"The network {Code.of(layers.custom).name}"

    def init_params(self, key: Array) -> Params:
        return self._init_body(key) | ({"rows": self.scorer.init(key)} if self.scorer else {})

    def _init_body(self, key: Array) -> Params:
        if not self.layers.custom:
            output = self.layers.init_output(key, self._parts)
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

    def project(self, params: Params) -> Params:
        if self.layers.custom:
            return params
        hidden, output = self.layers.project(params["hidden"]), params["output"]
        return {**params, "hidden": hidden, "output": self.layers.project_output(output)}

    def forward(self, features: Array) -> Array:
        """Outputs [..., outputs] for features [..., inputs]."""
        return self.forward_from(self.layers.own_inputs(features), features)

    def forward_from(self, x: Array, features: Array) -> Array:
        """`forward`, where the body's inputs `x` have been made from the features."""
        outputs = self._body(x)
        return self.scorer(self.params["rows"], features, x, outputs) if self.scorer else outputs

    def _body(self, x: Array) -> Array:
        if not self.layers.custom:
            return self.layers.output(self.params["output"], self.layers(self.params["hidden"], x))
        module = self._weights.module(self.params["network"])
        block = lambda x: map_vectors(module, x, x.shape[:-1], self._title)  # noqa: E731
        return jnp.asarray(remat.chain([block], x, self.layers.recompute))

    __call__: Callable[..., Any] = forward
