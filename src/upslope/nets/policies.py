"""Actor heads, which turn features into a distribution over the legal actions."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Space
from upslope.maths.distributions import Categorical, Gaussian, Joint
from upslope.maths.td import select
from upslope.nets.action_spaces import BoxActions, DiscreteActions
from upslope.nets.features import Pick
from upslope.nets.layers import MLP, Layers, RowScorer
from upslope.nets.soft_actor import Softmax


class PolicyHead(MLP):
    """For any action space: a softmax for each choice, and a Gaussian for each Box entry.

    The standard deviation is learned, and does not depend on the state. With a `count` above 1,
    several policies share the hidden layers. Updates keep the standard deviation at `least_std`
    or above.
    """

    def __init__(
        self,
        space: Space,
        layers: Layers,
        initial_std: ArrayLike = 0.65,
        count: int = 1,
        least_std: float = 0.0,
    ) -> None:
        self._space, self._masks = space, MaskLayout(space)
        self._box_size = sum(leaf.size for leaf in space.leaves if leaf.kind == "box")
        self._initial_std, self._count, self._least_std = initial_std, count, least_std
        super().__init__(layers, count * (self._masks.size + self._box_size))
        self.scorer = RowScorer.of(layers, layers.inputs, self._positions)

    def _positions(self, pick: Pick) -> Any:
        start = next(x.start for leaf, x in self._masks.slices.items() if leaf.path == pick.action)
        return np.arange(self.outputs).reshape(self._count, -1)[:, start : start + pick.rows].T

    def init_params(self, key: Array) -> Params:
        log_std = jnp.full(self._count * self._box_size, jnp.log(self._initial_std), jnp.float32)
        return {**super().init_params(key), "log_std": log_std}

    def project(self, params: Params) -> Params:
        params = super().project(params)
        if not self._least_std:
            return params
        return {**params, "log_std": jnp.maximum(params["log_std"], math.log(self._least_std))}

    def __call__(self, features: Array, mask: Array, index: Array | None = None) -> Joint:
        """The distribution over legal actions; of several policies, the one at each `index`."""
        outputs = self.forward(features)  # The logits in the mask's order, then the means.
        log_stds = self.params["log_std"]
        if index is not None:
            outputs = select(outputs.reshape(*index.shape, self._count, -1), index)
            log_stds = log_stds.reshape(self._count, self._box_size)
            log_stds = select(jnp.broadcast_to(log_stds, index.shape + log_stds.shape), index)
        parts: list[Categorical | Gaussian] = []
        start = 0
        for leaf in self._space.leaves:
            if leaf.kind == "box":
                span = slice(start, start := start + leaf.size)
                mean = outputs[..., self._masks.size :][..., span]
                log_std = jnp.broadcast_to(log_stds[..., span], mean.shape)
                free = jnp.broadcast_to(leaf.free, mean.shape)
                parts.append(Gaussian(mean, log_std, free))
            else:
                span = self._masks.slices[leaf]
                logits = by_entry(leaf, outputs[..., span])
                legal = by_entry(leaf, mask[..., span])
                parts.append(Categorical.of(logits, legal))
        return Joint(self._space, tuple(parts))


def by_entry(leaf: Leaf, flat: Array, padding: float = 0) -> Array:
    """One value per choice [..., choices] as [..., entries, most choices], with `padding`."""
    counts = leaf.counts.ravel()
    if (counts == counts[0]).all():
        return flat.reshape(*flat.shape[:-1], len(counts), counts[0])
    choices = np.arange(counts.max())
    exists = choices < counts[:, None]
    positions = np.where(exists, (counts.cumsum() - counts)[:, None] + choices, 0)
    table = flat[..., positions]
    return jnp.where(jnp.broadcast_to(exists, table.shape), table, jnp.full_like(table, padding))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deterministic:
    """A policy that always takes one Box action."""

    actions: BoxActions = field(metadata={"static": True})
    vector: Array

    def mode(self) -> Tree:
        return self.actions.nest(self.vector)

    def sample(self, key: Array) -> Tree:
        return self.mode()

    def summary(self) -> Array:
        return self.vector

    def with_noise(self, noise: Array) -> Tree:
        """The action plus noise shaped like `vector`, clipped to the bounds."""
        return self.actions.nest(self.actions.inside(self.vector + noise))

    def log_prob(self, action: Tree) -> Array:
        raise UpslopeError(
            "A deterministic policy has no log-probability. Use the distance to policy.mode()."
        )


class DeterministicActor(MLP):
    """The actor of DDPG and TD3: tanh of the network's output."""

    def __init__(self, actions: BoxActions, layers: Layers) -> None:
        super().__init__(layers, actions.size)
        self.actions = actions

    def __call__(self, features: Array, mask: Array) -> Deterministic:
        vector = jnp.tanh(self.forward(features))
        return Deterministic(self.actions, jnp.where(self.actions.free(vector), vector, 0))


def uniform_action(space: Space, mask: Array, key: Array) -> Tree:
    """A uniformly random legal action for each row of `mask`."""
    boxes = [leaf for leaf in space.leaves if leaf.kind == "box"]
    if not boxes and DiscreteActions.can_list(space):
        actions = DiscreteActions(space)
        legal = actions.legal(mask)[..., None, :]
        return Softmax(actions, _uniform(legal)).sample(key)
    lead, slices, start = mask.shape[:-1], MaskLayout(space).slices, 0
    numbers = jax.random.uniform(key, (*lead, sum(x.size for x in boxes)), jnp.float32, -1)
    values = []
    for i, leaf in enumerate(space.leaves):
        if leaf.kind == "box":
            value = numbers[..., start : (start := start + leaf.size)]
            value = jnp.where(jnp.broadcast_to(leaf.free, value.shape), value, 0)
        else:
            legal = by_entry(leaf, mask[..., slices[leaf]])
            value = _uniform(legal).sample(jax.random.fold_in(key, i))
        values.append(value.reshape(lead + leaf.shape))
    return space.nest(values)


def _uniform(legal: Array) -> Categorical:
    return Categorical.of(jnp.zeros(legal.shape, jnp.float32), legal)


def uniform_log_prob(space: Space, mask: Array) -> Array:
    """The log-probability [...] of any action that `uniform_action` gives."""
    free = sum(int(x.free.sum()) for x in space.leaves if x.kind == "box")
    total = jnp.full(mask.shape[:-1], -free * np.log(2), jnp.float32)
    for leaf, part in MaskLayout(space).slices.items():
        total -= jnp.log(by_entry(leaf, mask[..., part]).sum(axis=-1, dtype=jnp.float32)).sum(-1)
    return total
