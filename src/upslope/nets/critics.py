"""Critic heads: the value of a state, of every discrete action, or of one continuous action."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.core.spaces import Tree
from upslope.maths.td import select
from upslope.nets.action_spaces import BoxActions, DiscreteActions
from upslope.nets.layers import MLP, Head, Layers, dense
from upslope.nets.policies import WeightedActions


class ValueHead(MLP):
    """V(s). It always ends in the linear layer "output", which PopArt rescales."""

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers, 1)

    def init_params(self, key: Array) -> Params:
        identity = {"weight": jnp.ones((1, 1), jnp.float32), "bias": jnp.zeros(1, jnp.float32)}
        return {"output": identity, **super().init_params(key)}

    def __call__(self, features: Array) -> Array:
        """Values [...]."""
        outputs = self.forward(features)
        return (dense(self.params["output"], outputs) if self.layers.custom else outputs)[..., 0]


class QHead(Head):
    """Q(s, a) for every discrete action, or with several `atoms` the logits of its distribution.

    Dueling (Wang et al. 2016) gives the state value and the advantages a last hidden layer each.
    The advantages are centered over all actions, so that a mask changes no value.
    """

    def __init__(
        self, actions: DiscreteActions, layers: Layers, atoms: int = 1, dueling: bool = False
    ) -> None:
        self.actions, self.layers, self._atoms, self._dueling = actions, layers, atoms, dueling
        shared = len(layers.widths) - 1 if dueling else 0
        self._trunk = dataclasses.replace(layers, widths=layers.widths[:shared])
        own = dataclasses.replace(layers, inputs=self._trunk.size, widths=layers.widths[shared:])
        sizes = {"actions": actions.size * atoms} | ({"state": atoms} if dueling else {})
        sizes = {"actions": sum(sizes.values())} if layers.custom else sizes
        self._streams = {name: MLP(own, size) for name, size in sizes.items()}
        self.hidden_paths = () if layers.custom else (("trunk",), ("actions", "hidden"))

    def init_params(self, key: Array) -> Params:
        streams = enumerate(self._streams.items(), 1)
        params = {name: x.init_params(jax.random.fold_in(key, i)) for i, (name, x) in streams}
        return {"trunk": self._trunk.init(jax.random.fold_in(key, 0)), **params}

    def table(self, features: Array) -> Array:
        """Outputs [..., actions, atoms]."""
        x = self._trunk(self.params["trunk"], features)
        table, *state = (
            stream.with_params(self.params[name])(x).reshape(*x.shape[:-1], -1, self._atoms)
            for name, stream in self._streams.items()
        )
        if not self._dueling:
            return jnp.asarray(table)
        table, value = (table, *state) if state else jnp.split(table, [self.actions.size], axis=-2)
        return jnp.asarray(value + table - table.mean(axis=-2, keepdims=True))

    def values(self, features: Array, actions: WeightedActions | None = None) -> Array:
        """With one atom, the value of every action [..., actions]."""
        return self.table(features)[..., 0]

    def __call__(self, features: Array, action: Tree) -> Array:
        """With one atom, the value [...] of an action."""
        return select(self.values(features), self.actions.flat(action))


class BoxCritic(MLP):
    """Q(s, a) for a continuous action, which joins the features at the input."""

    def __init__(self, actions: BoxActions, layers: Layers) -> None:
        super().__init__(dataclasses.replace(layers, inputs=layers.inputs + actions.size), 1)
        self.actions, self.hidden_paths = actions, ()

    def values(self, features: Array, actions: WeightedActions) -> Array:
        """The value [..., 1] of a policy's sample."""
        assert actions.vector is not None
        return self.forward(jnp.concatenate([features, actions.vector], axis=-1))

    def __call__(self, features: Array, action: Tree) -> Array:
        """The value [...] of an action."""
        return self.forward(jnp.concatenate([features, self.actions.flat(action)], axis=-1))[..., 0]


def q_critic(actions: BoxActions | DiscreteActions, layers: Layers) -> BoxCritic | QHead:
    """The head that gives Q(s, a) for this kind of action."""
    return BoxCritic(actions, layers) if isinstance(actions, BoxActions) else QHead(actions, layers)
