"""SAC's actor and critic for each kind of action, behind one way to take an expectation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Hyperparameters, Params
from upslope.core.spaces import Space
from upslope.maths.distributions import Categorical, Gaussian, squash
from upslope.maths.td import select
from upslope.nets.action_spaces import BoxActions, DiscreteActions
from upslope.nets.critics import Critic, QHead
from upslope.nets.layers import MLP, Layers


class Candidates(NamedTuple):
    """Actions [..., n] over which a weighted sum estimates the policy's expectation."""

    actions: Any
    log_probs: Array
    weights: Array

    def mean(self, values: Array) -> Array:
        """The expectation [...] of values [..., n]."""
        return (self.weights * values).sum(axis=-1)


class Continuous:
    """A Gaussian squashed by tanh. An expectation is one reparameterised draw."""

    def __init__(self, space: Space, layers: Layers) -> None:
        self.actions = BoxActions(space, "SAC")
        self.actor = MLP(layers, 2 * self.actions.size)
        self.critic = Critic(layers, self.actions.size)

    def policy(self, params: Params, features: Array, mask: Array) -> Gaussian:
        """The distribution before tanh."""
        del mask
        mean, log_std = jnp.split(self.actor(params, features), 2, axis=-1)
        return Gaussian(mean, log_std.clip(-20, 2), self.actions.free(mean))

    def choose(self, policy: Gaussian, key: Array | None, at_random: Array) -> Array:
        """A drawn action, or with no key the squashed mean."""
        if key is None:
            return jnp.tanh(policy.mode())
        uniform = self.actions.inside(jax.random.uniform(key, policy.mean.shape, jnp.float32, -1))
        return jnp.where(at_random, uniform, jnp.tanh(policy.sample(key)))

    def summary(self, policy: Gaussian) -> Array:
        """The squashed mean."""
        return jnp.tanh(policy.mode())

    def candidates(self, policy: Gaussian, key: Array) -> Candidates:
        """One draw."""
        action, log_prob = squash(policy, key)
        return Candidates(action, log_prob[..., None], jnp.ones_like(log_prob[..., None]))

    def values(self, params: Params, features: Array, candidates: Candidates) -> Array:
        """A critic's values [..., 1]."""
        return self.critic(params, features, candidates.actions)[..., None]

    def value(self, params: Params, features: Array, action: Array) -> Array:
        """A critic's value [...] of a flat action."""
        return self.critic(params, features, action)

    def usual_entropy(self, mask: Array, hyperparameters: Hyperparameters) -> Array:
        """Minus one nat for each entry that can move."""
        del mask, hyperparameters
        return jnp.array(-self.actions.free_size, jnp.float32)


class Discrete:
    """A softmax over the legal actions. An expectation is exact (Christodoulou 2019)."""

    def __init__(self, space: Space, layers: Layers) -> None:
        self.actions = DiscreteActions(space, "SAC")
        self.actor = MLP(layers, self.actions.size)
        self.critic = QHead(layers, self.actions.size)

    def policy(self, params: Params, features: Array, mask: Array) -> Categorical:
        """The distribution, with one entry."""
        logits, legal = self.actor(params, features), self.actions.legal(mask)
        return Categorical.of(logits[..., None, :], legal[..., None, :])

    def choose(self, policy: Categorical, key: Array | None, at_random: Array) -> Array:
        """A drawn action, or with no key the likeliest."""
        if key is None:
            return policy.mode()[..., 0]
        log_probs = jnp.where(at_random, policy.uniform().log_probs, policy.log_probs)
        return Categorical(log_probs).sample(key)[..., 0]

    def summary(self, policy: Categorical) -> Array:
        """The probabilities."""
        return policy.summary()

    def candidates(self, policy: Categorical, key: Array) -> Candidates:
        """Every action, weighted by its probability."""
        del key
        log_probs = policy.log_probs[..., 0, :]
        return Candidates(None, log_probs, jnp.exp(log_probs))

    def values(self, params: Params, features: Array, candidates: Candidates | None) -> Array:
        """A critic's values [..., actions]."""
        del candidates
        return self.critic(params, features)[..., 0]

    def value(self, params: Params, features: Array, action: Array) -> Array:
        """A critic's value [...] of a flat action."""
        return select(self.values(params, features, None), action)

    def usual_entropy(self, mask: Array, hyperparameters: Hyperparameters) -> Array:
        """A share of the most that the legal actions allow."""
        return hyperparameters["entropy_share"] * jnp.log(self.actions.legal(mask).sum(axis=-1))
