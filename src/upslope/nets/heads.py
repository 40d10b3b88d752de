"""Heads that turn features into a distribution over actions, or into a value."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from upslope.core.interfaces import Params
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Leaf, Space
from upslope.maths.distributions import Categorical, Gaussian, Joint
from upslope.maths.running_stats import RunningMeanStd
from upslope.maths.td import select
from upslope.nets.layers import MLP, Layers


class PolicyHead:
    """A softmax for each choice and a Gaussian with a learned, constant spread for each number.

    Several `copies` share the hidden layers.
    """

    def __init__(self, space: Space, layers: Layers, copies: int = 1) -> None:
        self._space = space
        self._masks = MaskLayout(space)
        self._numbers = sum(leaf.size for leaf in space.leaves if leaf.kind == "box")
        self._mlp = MLP(layers, copies * (self._masks.size + self._numbers))
        self._copies = copies

    def init(self, key: Array, std: ArrayLike) -> Params:
        """Weights that give the same distribution for every input."""
        return {
            **self._mlp.init(key),
            "log_std": jnp.full(self._copies * self._numbers, jnp.log(std), jnp.float32),
        }

    def __call__(
        self, params: Params, features: Array, mask: Array, copy: Array | None = None
    ) -> Joint:
        """The distribution over legal actions, by the `copy` given for each row."""
        outputs = self._mlp(params, features)  # The logits in the mask's order, then the means.
        spreads = params["log_std"]
        if copy is not None:
            outputs = select(outputs.reshape(*copy.shape, self._copies, -1), copy)
            spreads = spreads.reshape(self._copies, self._numbers)
            spreads = select(jnp.broadcast_to(spreads, copy.shape + spreads.shape), copy)
        parts: list[Categorical | Gaussian] = []
        start = 0
        for leaf in self._space.leaves:
            if leaf.kind == "box":
                span = slice(start, start := start + leaf.size)
                mean = outputs[..., self._masks.size :][..., span]
                log_std = jnp.broadcast_to(spreads[..., span], mean.shape)
                free = jnp.broadcast_to(leaf.unit[1].ravel() > 0, mean.shape)
                parts.append(Gaussian(mean, log_std, free))
            else:
                span = self._masks.slices[leaf]
                logits, legal = (
                    by_entry(leaf, outputs[..., span]),
                    by_entry(leaf, mask[..., span]),
                )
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


class ValueHead:
    """A value, in standard deviations from the mean of the returns."""

    def __init__(self, layers: Layers) -> None:
        self._mlp = MLP(layers, 1)

    def init(self, key: Array) -> Params:
        """Weights that give 0 for every input."""
        return self._mlp.init(key)

    def __call__(self, params: Params, features: Array) -> Array:
        """Values [...]."""
        return self._mlp(params, features)[..., 0]


def rescaled(params: Params, old: RunningMeanStd, new: RunningMeanStd, shift: Array) -> Params:
    """A value head's weights that give the old raw values, plus `shift`, in new units.

    With no shift this is PopArt (van Hasselt et al. 2016).
    """
    ratio = old.scale / new.scale
    output = params["output"]
    bias = output["bias"] * ratio + new.normalise(old.mean + shift)
    return {**params, "output": {"weight": output["weight"] * ratio, "bias": bias}}
