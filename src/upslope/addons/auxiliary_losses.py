"""The objectives of state representation learning (de Bruin et al. 2018), and their heads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.shuffle import permutations
from upslope.core.interfaces import Params
from upslope.core.leaf import Leaf, Tree
from upslope.core.spaces import Space
from upslope.maths.td import select
from upslope.nets.decoder import ImageDecoder
from upslope.nets.layers import MLP, Layers
from upslope.nets.policies import by_entry
from upslope.nets.preprocessing import Inputs, flat_features, flat_size

TERMS = "reward", "autoencoder", "forward", "inverse", "slowness", "diversity"


class Steps(NamedTuple):
    """Transitions [T, B], with the features before and after each."""

    features: Array
    next_features: Array
    action: Tree
    reward: Array
    """Standardized."""
    seen: list[Array]
    """The observation, as `Inputs.targets` gives it."""
    weight: Array
    key: Array


class Objectives:
    """Each of `TERMS` is a method from its head's weights and the steps to a loss per row."""

    def __init__(self, size: int, inputs: Inputs, action: Space) -> None:
        self._action, self._leaves = action, inputs.space.leaves
        self._images = {
            str(i): ImageDecoder(size, inputs.frame_shape(leaf))
            for i, leaf in enumerate(self._leaves)
            if inputs.layouts[leaf]
        }
        flat = sum(flat_size(leaf) for leaf in self._leaves if not inputs.layouts[leaf])
        self._vectors = {"vector": _head(size, 32, flat)} if flat else {}
        acted = size + sum(map(flat_size, action.leaves))
        self._heads = {
            "reward": _head(acted, 32, 1),
            "forward": _head(acted, 64, size),
            "inverse": _head(2 * size, 64, sum(map(_output_size, action.leaves))),
        }

    def init(self, term: str, key: Array) -> Params:
        """The weights of a term's head, if it has one."""
        key = jax.random.fold_in(key, TERMS.index(term))
        if term != "autoencoder":
            return self._heads[term].init_params(key) if term in self._heads else {}
        inits = {name: net.init_params for name, net in self._vectors.items()}
        inits |= {name: net.init for name, net in self._images.items()}
        return {x: init(jax.random.fold_in(key, i)) for i, (x, init) in enumerate(inits.items())}

    def reward(self, params: Params, steps: Steps) -> Array:
        """The squared error of the reward, predicted from the features and the action."""
        predicted = self._heads["reward"].with_params(params)(self._with_action(steps))
        return _squared_error(predicted, steps.reward[..., None])

    def autoencoder(self, params: Params, steps: Steps) -> Array:
        """The squared error of the observation. Each image counts as much as all the rest."""
        errors = [
            _squared_error(net(params[name], steps.features), steps.seen[int(name)])
            for name, net in self._images.items()
        ]
        if net := self._vectors.get("vector"):
            flat = [x for i, x in enumerate(steps.seen) if str(i) not in self._images]
            predicted = net.with_params(params["vector"])(steps.features)
            errors.append(_squared_error(predicted, jnp.concatenate(flat, axis=-1)))
        return jnp.stack(errors).mean(axis=0)

    def rebuilt(self, params: Params, steps: Steps) -> list[Array]:
        """The autoencoder's reconstruction of each leaf of `steps.seen`."""
        leaves = {name: net(params[name], steps.features) for name, net in self._images.items()}
        if net := self._vectors.get("vector"):
            sizes = {str(i): x.shape[-1] for i, x in enumerate(steps.seen) if str(i) not in leaves}
            ends = np.cumsum([*sizes.values()])[:-1]
            parts = jnp.split(net.with_params(params["vector"])(steps.features), ends, axis=-1)
            leaves |= dict(zip(sizes, parts, strict=True))
        return [leaves.get(str(i), x) for i, x in enumerate(steps.seen)]

    def forward(self, params: Params, steps: Steps) -> Array:
        """The squared error of the next features. A stop-gradient keeps them from collapsing."""
        predicted = self._heads["forward"].with_params(params)(self._with_action(steps))
        return _squared_error(predicted, jax.lax.stop_gradient(steps.next_features))

    def inverse(self, params: Params, steps: Steps) -> Array:
        return self.action_loss(params, steps.features, steps.next_features, steps.action)

    def action_loss(self, params: Params, before: Array, after: Array, action: Tree) -> Array:
        """The mean over the action's entries of its cross-entropy or its squared error."""
        both = jnp.concatenate([before, after], axis=-1)
        outputs, leaves = self._heads["inverse"].with_params(params)(both), self._action.leaves
        parts = jnp.split(outputs, np.cumsum([_output_size(x) for x in leaves])[:-1], axis=-1)
        losses = [
            _action_losses(leaf, part, _as_taken(leaf, action))
            for leaf, part in zip(leaves, parts, strict=True)
            if leaf.size
        ]
        return jnp.concatenate(losses, axis=-1).mean(axis=-1)

    def slowness(self, params: Params, steps: Steps) -> Array:
        """The squared distance that the features move."""
        return jnp.square(steps.features - steps.next_features).sum(axis=-1)

    def diversity(self, params: Params, steps: Steps) -> Array:
        """The mean of exp(-squared distance) over neighbors, once the rows are shuffled."""
        (order,) = permutations(steps.key, 1, steps.weight.size)
        features, real = jax.lax.collapse(steps.features, 0, 2)[order], steps.weight.ravel()[order]
        closeness = jnp.exp(-jnp.square(features[1:] - features[:-1]).sum(axis=-1))
        pairs = real[1:] * real[:-1]
        return (pairs * closeness).sum() / jnp.maximum(pairs.sum(), 1)

    def _with_action(self, steps: Steps) -> Array:
        parts = [flat_features(leaf, _as_taken(leaf, steps.action)) for leaf in self._action.leaves]
        return jnp.concatenate([steps.features, *parts], axis=-1)


def _head(inputs: int, width: int, outputs: int) -> MLP:
    return MLP(Layers(inputs, (width,), "elu"), outputs)


def _squared_error(predicted: Array, target: Array) -> Array:
    """The mean over all axes after [T, B]."""
    assert predicted.shape == target.shape
    return jnp.square(predicted - target).mean(axis=tuple(range(2, target.ndim)))


def _output_size(leaf: Leaf) -> int:
    return leaf.size if leaf.kind == "box" else int(leaf.counts.sum())


def _as_taken(leaf: Leaf, action: Tree) -> Array:
    """An action clipped as the environment saw it. On-policy agents store unclipped samples."""
    value: Array = leaf.pick(action)
    if leaf.kind != "box":
        return value
    center, half_width = leaf.unit
    low, high = (
        np.broadcast_to((bound - center) / np.where(half_width > 0, half_width, 1), value.shape)
        for bound in (leaf.low.clip(min=-1e30), leaf.high.clip(max=1e30))
    )
    return value.clip(low.astype(np.float32), high.astype(np.float32))


def _action_losses(leaf: Leaf, outputs: Array, taken: Array) -> Array:
    """[T, B, entries]. Only an entry with both bounds is predicted through tanh."""
    taken = taken.reshape(*outputs.shape[:-1], leaf.size)
    if leaf.kind == "box":
        bounded = jnp.broadcast_to(leaf.bounded.ravel(), taken.shape)
        return jnp.square(jnp.where(bounded, jnp.tanh(outputs), outputs) - taken)
    return -select(jax.nn.log_softmax(by_entry(leaf, outputs, -1e9)), taken)
