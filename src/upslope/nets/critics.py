"""Heads that give the value of actions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.nets.layers import MLP, Layers


class QHead:
    """For every discrete action, a value or the logits of a distribution over values.

    Dueling (Wang et al. 2016) gives the state's value and the advantages a last hidden layer each.
    Their mean is over all actions, so that a mask changes no value.
    """

    def __init__(self, layers: Layers, actions: int, atoms: int = 1, dueling: bool = False) -> None:
        self._shape = actions, atoms
        shared = len(layers.widths) - 1 if dueling else 0
        self._trunk = dataclasses.replace(layers, widths=layers.widths[:shared])
        own = dataclasses.replace(layers, inputs=self._trunk.size, widths=layers.widths[shared:])
        self._streams = {"actions": MLP(own, actions * atoms)}
        self._streams |= {"state": MLP(own, atoms)} if dueling else {}

    def init(self, key: Array) -> Params:
        """Weights that give 0 for every input."""
        parts: dict[str, Layers | MLP] = {"trunk": self._trunk, **self._streams}
        return {
            name: x.init(jax.random.fold_in(key, i)) for i, (name, x) in enumerate(parts.items())
        }

    def __call__(self, params: Params, features: Array) -> Array:
        """Outputs [..., actions, atoms]."""
        x = self._trunk(params["trunk"], features)
        table = self._streams["actions"](params["actions"], x).reshape(x.shape[:-1] + self._shape)
        if "state" not in self._streams:
            return table
        state = self._streams["state"](params["state"], x)
        return state[..., None, :] + table - table.mean(axis=-2, keepdims=True)


class Critic:
    """The value of one continuous action."""

    def __init__(self, layers: Layers, action_size: int) -> None:
        self._mlp = MLP(dataclasses.replace(layers, inputs=layers.inputs + action_size), 1)

    def init(self, key: Array) -> Params:
        """Weights that give 0 for every input."""
        return self._mlp.init(key)

    def __call__(self, params: Params, features: Array, action: Array) -> Array:
        """Values [...] of actions [..., size]."""
        return self._mlp(params, jnp.concatenate([features, action], axis=-1))[..., 0]
