"""SAC's actor, and its policies for continuous, discrete and mixed actions."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.leaf import Tree
from upslope.maths.distributions import Categorical, Gaussian, squash, squashed_log_prob
from upslope.nets.action_spaces import (
    Actions,
    BoxActions,
    DiscreteActions,
    MixedActions,
    action_parts,
)
from upslope.nets.layers import MLP, Layers
from upslope.nets.residual import SphericalLayers


class WeightedActions(NamedTuple):
    """One sample of the Box part with each of n choices, whose weighted sum is an expectation.

    Without discrete actions n is 1. A part that is absent has a log-probability of 0.
    """

    vector: Array | None
    """The reparameterized sample [..., size]."""
    box_log_prob: Array
    """[..., 1]."""
    choice_log_probs: Array
    """[..., n]."""

    @property
    def weights(self) -> Array:
        """The probability of each choice [..., n]."""
        return jnp.exp(self.choice_log_probs)

    @property
    def entropies(self) -> Array:
        """The entropy of the Box part and that of the choice, [..., 2]."""
        parts = self.box_log_prob[..., 0], self.expectation(self.choice_log_probs)
        return -jnp.stack(parts, axis=-1)

    def entropy_bonus(self, alpha: Any) -> Array:
        """-alpha log pi [..., n]. `alpha` may be a pair, for the Box part and for the choice."""
        box, choice = jnp.broadcast_to(jnp.asarray(alpha), 2)
        return -jnp.add(box * self.box_log_prob, choice * self.choice_log_probs)

    def expectation(self, values: Array) -> Array:
        """The estimate [...] from values [..., n]."""
        return (self.weights * values).sum(axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SquashedGaussian:
    """A Gaussian passed through tanh. Its samples carry gradients."""

    actions: BoxActions = field(metadata={"static": True})
    gaussian: Gaussian

    def mode(self) -> Tree:
        return self.actions.nest(self.summary())

    def sample(self, key: Array) -> Tree:
        return self.actions.nest(jnp.tanh(self.gaussian.sample(key)))

    def log_prob(self, action: Tree) -> Array:
        return squashed_log_prob(self.gaussian, self.actions.flat(action))

    def kl(self, other: "SquashedGaussian") -> Array:
        return self.gaussian.kl(other.gaussian)

    def summary(self) -> Array:
        """The squashed mean as one vector."""
        return jnp.tanh(self.gaussian.mode())

    def weighted_actions(self, key: Array) -> WeightedActions:
        """One sample, with its log-density."""
        vector, log_prob = squash(self.gaussian, key)
        return WeightedActions(vector, log_prob[..., None], jnp.zeros_like(log_prob[..., None]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Softmax:
    """One distribution over every combination of the discrete actions."""

    actions: DiscreteActions = field(metadata={"static": True})
    categorical: Categorical

    def mode(self) -> Tree:
        return self.actions.nest(self.categorical.mode()[..., 0])

    def sample(self, key: Array) -> Tree:
        return self.actions.nest(self.categorical.sample(key)[..., 0])

    def log_prob(self, action: Tree) -> Array:
        return self.categorical.log_prob(self.actions.flat(action)[..., None])

    def entropy(self) -> Array:
        return self.categorical.entropy()

    def kl(self, other: "Softmax") -> Array:
        return self.categorical.kl(other.categorical)

    def summary(self) -> Array:
        """The probabilities as one vector."""
        return self.categorical.summary()

    def marginals(self) -> Array:
        """The probability of each choice, in the mask's order."""
        return self.actions.marginals(self.summary())

    def weighted_actions(self, key: Array) -> WeightedActions:
        """Every action, weighted by its probability (Christodoulou 2019)."""
        log_probs = self.categorical.log_probs[..., 0, :]
        return WeightedActions(None, jnp.zeros_like(log_probs[..., :1]), log_probs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedPolicy:
    """A squashed Gaussian and a softmax, which are independent given the state."""

    actions: MixedActions = field(metadata={"static": True})
    box: SquashedGaussian
    choices: Softmax

    def mode(self) -> Tree:
        return self.actions.join(self.box.mode(), self.choices.mode())

    def sample(self, key: Array) -> Tree:
        box_key, choice_key = jax.random.split(key)
        return self.actions.join(self.box.sample(box_key), self.choices.sample(choice_key))

    def log_prob(self, action: Tree) -> Array:
        return self.box.log_prob(action) + self.choices.log_prob(action)

    def kl(self, other: "MixedPolicy") -> Array:
        return self.box.kl(other.box) + self.choices.kl(other.choices)

    def summary(self) -> Array:
        """The squashed mean and the probabilities as one vector."""
        return jnp.concatenate([self.box.summary(), self.choices.summary()], axis=-1)

    def marginals(self) -> Array:
        return self.choices.marginals()

    def weighted_actions(self, key: Array) -> WeightedActions:
        """One sample of the Box part, which serves every choice."""
        choices = self.choices.weighted_actions(key).choice_log_probs
        return self.box.weighted_actions(key)._replace(choice_log_probs=choices)


class SoftActor(MLP):
    """SAC's actor: a tanh-squashed Gaussian for Box actions, a softmax for discrete ones, or both.

    Its outputs are the means, the log standard deviations and the logits, in that order.
    """

    def __init__(self, actions: Actions, layers: Layers, smooth_log_std: bool = False) -> None:
        box, choices = action_parts(actions)
        super().__init__(layers, *(x.size for x in (box, box, choices) if x))
        self.actions, self._is_smooth = actions, smooth_log_std
        if choices:
            self.scorer = choices.scorer(layers, layers.inputs, start=self.outputs - choices.size)

    def log_std(self, outputs: Array) -> Array:
        """The log standard deviations that the network's outputs stand for."""
        if not self._is_smooth:
            return outputs.clip(-20, 2)
        # Outputs that start at 0 must stand for a standard deviation of 1, not of 0.018.
        shift = 0 if isinstance(self.layers, SphericalLayers) else math.atanh(2 / 3)
        return -10 + 6 * (1 + jnp.tanh(outputs + shift))

    def __call__(self, features: Array, mask: Array) -> Any:
        outputs, (box, choices) = self.forward(features), action_parts(self.actions)
        parts: list[Any] = []
        if box:
            mean, log_std = jnp.split(outputs[..., : 2 * box.size], 2, axis=-1)
            parts += [SquashedGaussian(box, Gaussian(mean, self.log_std(log_std), box.free(mean)))]
        if choices:
            logits, legal = outputs[..., None, -choices.size :], choices.legal(mask)[..., None, :]
            parts += [Softmax(choices, Categorical.of(logits, legal))]
        is_mixed = isinstance(self.actions, MixedActions)
        return MixedPolicy(self.actions, *parts) if is_mixed else parts[0]  # type: ignore[arg-type]


def entropy_range(actions: Actions) -> tuple[float, float]:
    """The least and the greatest entropy of a policy: of its Box part, if it has one."""
    box, choices = action_parts(actions)
    if box:
        return -math.inf, math.log(2) * box.free_size
    return 0.0, math.log(choices.size if choices else 1)
