"""Critic heads: the value of a state, or of an action."""

import dataclasses
from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.leaf import Tree
from upslope.core.spaces import Space
from upslope.maths.td import select
from upslope.maths.value_distributions import ScalarValue
from upslope.nets.action_spaces import (
    Actions,
    BoxActions,
    DiscreteActions,
    MixedActions,
    action_parts,
    actions_of,
)
from upslope.nets.layers import MLP, Head, Layers, dense
from upslope.nets.preprocessing import flat_features, flat_size
from upslope.nets.soft_actor import WeightedActions

_SCALAR = ScalarValue()


class ValueHead(MLP):
    """V(s). It always ends in the linear layer "output", which PopArt rescales.

    The features are first multiplied by any `input_scale`, such as `Encoder.memory_scale` gives.
    """

    def __init__(self, layers: Layers, input_scale: Any = None) -> None:
        super().__init__(layers.for_critic(), 1)
        self._input_scale = input_scale

    def init_params(self, key: Array) -> Params:
        identity = {"weight": jnp.ones((1, 1), jnp.float32), "bias": jnp.zeros(1, jnp.float32)}
        return {"output": identity, **super().init_params(key)}

    def __call__(self, features: Array) -> Array:
        """Values [...]."""
        if self._input_scale is not None:
            features *= jax.lax.broadcast_to_rank(self._input_scale, features.ndim)
        outputs = self.forward(features)
        return (dense(self.params["output"], outputs) if self.layers.custom else outputs)[..., 0]


class QCritic(Head):
    """Q(s, a) for each of n choices, at one value of the action's Box part if it has one."""

    actions: Any
    distribution: ScalarValue

    @abstractmethod
    def table(self, features: Array, vector: Array | None = None) -> Array:
        """Outputs [..., n, distribution.size]."""

    def values(self, features: Array, actions: WeightedActions | None = None) -> Array:
        """The values [..., n] of a policy's weighted actions; if discrete, of every action."""
        return self.distribution.mean(self.table(features, actions.vector if actions else None))

    def taken(self, features: Array, action: Tree) -> Array:
        """The outputs [..., distribution.size] for an action."""
        box, choices = action_parts(self.actions)
        table = self.table(features, box.flat(action) if box else None)
        return select(table, choices.flat(action)) if choices else table[..., 0, :]

    def __call__(self, features: Array, action: Tree) -> Array:
        """The value [...] of an action."""
        return self.distribution.mean(self.taken(features, action))


class QHead(QCritic):
    """The critic of discrete actions, which has outputs for all of them.

    Dueling (Wang et al. 2016) gives the state value and the advantages a last hidden layer each.
    The advantages are centered over all actions, so that a mask changes no value.
    """

    def __init__(
        self,
        actions: DiscreteActions,
        layers: Layers,
        distribution: ScalarValue = _SCALAR,
        dueling: bool = False,
    ) -> None:
        self.actions, self.layers, self._dueling = actions, layers.for_critic(), dueling
        self.distribution, atoms = distribution, distribution.size
        self.scorer = actions.scorer(layers, self.layers.inputs, atoms)
        layers = dataclasses.replace(self.layers, layout=None)
        shared = layers.shared_depth if dueling else 0
        self._trunk = dataclasses.replace(layers, widths=layers.widths[:shared])
        own = dataclasses.replace(layers, inputs=self._trunk.size, widths=layers.widths[shared:])
        sizes = {"actions": actions.size * atoms} | ({"state": atoms} if dueling else {})
        sizes = {"actions": sum(sizes.values())} if layers.custom else sizes
        self._streams = {name: MLP(own, size) for name, size in sizes.items()}
        self.hidden_paths = () if layers.custom else (("trunk",), ("actions", "hidden"))

    def init_params(self, key: Array) -> Params:
        streams = enumerate(self._streams.items(), 1)
        params = {name: x.init_params(jax.random.fold_in(key, i)) for i, (name, x) in streams}
        rows = {"rows": self.scorer.init(key)} if self.scorer else {}
        return {"trunk": self._trunk.init(jax.random.fold_in(key, 0)), **params, **rows}

    def project(self, params: Params) -> Params:
        streams = {name: x.project(params[name]) for name, x in self._streams.items()}
        return {**params, "trunk": self._trunk.project(params["trunk"]), **streams}

    def table(self, features: Array, vector: Array | None = None) -> Array:
        context, atoms = self.layers.own_inputs(features), self.distribution.size
        x = self._trunk(self.params["trunk"], context)
        outputs = [
            stream.with_params(self.params[name])(x) for name, stream in self._streams.items()
        ]
        if self.scorer:
            outputs[0] = self.scorer(self.params["rows"], features, context, outputs[0])
        table, *state = (y.reshape(*x.shape[:-1], -1, atoms) for y in outputs)
        if not self._dueling:
            return jnp.asarray(table)
        table, value = (table, *state) if state else jnp.split(table, [self.actions.size], axis=-2)
        return jnp.asarray(value + table - table.mean(axis=-2, keepdims=True))


class BoxCritic(QCritic, MLP):
    """The critic of actions with a Box part, which joins the features at the input."""

    def __init__(
        self,
        actions: BoxActions | MixedActions,
        layers: Layers,
        distribution: ScalarValue = _SCALAR,
    ) -> None:
        box, choices = action_parts(actions)
        assert box
        self._reader = layers.for_critic()
        layers = dataclasses.replace(layers, inputs=self._reader.inputs + box.size)
        MLP.__init__(self, layers, (choices.size if choices else 1) * distribution.size)
        self.actions, self.distribution, self.hidden_paths = actions, distribution, ()
        if choices:
            self.scorer = choices.scorer(layers, layers.inputs, distribution.size)

    def table(self, features: Array, vector: Array | None = None) -> Array:
        assert vector is not None
        inputs = jnp.concatenate([self._reader.own_inputs(features), vector], axis=-1)
        outputs = self.forward_from(inputs, features)
        return outputs.reshape(*outputs.shape[:-1], -1, self.distribution.size)


def q_critic(actions: Actions, layers: Layers, distribution: ScalarValue = _SCALAR) -> QCritic:
    """The head that gives Q(s, a) for this kind of action."""
    if isinstance(actions, DiscreteActions):
        return QHead(actions, layers, distribution)
    return BoxCritic(actions, layers, distribution)


class ActionInputCritic(MLP):
    """Q(s, a) with the whole action at the input, so for any action space."""

    def __init__(self, space: Space, layers: Layers) -> None:
        self._space, self._reader = space, layers.for_critic()
        if layers.layout and layers.layout.picks:
            raise UpslopeError(
                "A critic can value an action that picks a row of a set only if Box actions are "
                "bounded and the choices have few combinations. Use BC."
            )
        inputs = self._reader.inputs + sum(map(flat_size, space.leaves))
        super().__init__(dataclasses.replace(layers, inputs=inputs), 1)
        self.hidden_paths = ()

    def __call__(self, features: Array, action: Tree) -> Array:
        """The value [...] of an action."""
        parts = [flat_features(leaf, leaf.pick(action)) for leaf in self._space.leaves]
        inputs = jnp.concatenate([self._reader.own_inputs(features), *parts], axis=-1)
        return self.forward_from(inputs, features)[..., 0]


def action_critic(space: Space, layers: Layers) -> QCritic | ActionInputCritic:
    """A head that gives Q(s, a) at a given action, in any space: `q_critic` wherever that can."""
    try:
        actions = actions_of(space)
    except UpslopeError:
        return ActionInputCritic(space, layers)
    return q_critic(actions, layers)
