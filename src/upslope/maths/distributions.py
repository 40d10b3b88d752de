"""Distributions over actions. Each has batch axes first and sums over its event's entries."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.leaf import Tree
from upslope.core.spaces import Space

# Finite, so that 0 * log p and its gradient are 0, and a row with nothing legal is uniform.
_ILLEGAL = -1e9


class Categorical(NamedTuple):
    """Independent choices, with log-probabilities [..., entries, choices]."""

    log_probs: Array

    @classmethod
    def of(cls, logits: Array, legal: Array) -> "Categorical":
        """The softmax over the legal choices."""
        return cls(jax.nn.log_softmax(jnp.where(legal, logits, _ILLEGAL)))

    def sample(self, key: Array) -> Array:
        """Indices [..., entries]."""
        return jax.random.categorical(key, self.log_probs).astype(jnp.int32)

    def mode(self) -> Array:
        """The most probable indices [..., entries]."""
        return self.log_probs.argmax(axis=-1).astype(jnp.int32)

    def summary(self) -> Array:
        """The probabilities in one vector."""
        return jax.lax.collapse(jnp.exp(self.log_probs), self.log_probs.ndim - 2)

    def log_prob(self, indices: Array) -> Array:
        """Log-probability [...]. It selects, since a gather's gradient is a slow scatter."""
        chosen = indices[..., None] == jax.lax.broadcasted_iota(
            jnp.int32, self.log_probs.shape, self.log_probs.ndim - 1
        )
        return jnp.where(chosen, self.log_probs, 0).sum(axis=(-2, -1))

    def entropy(self) -> Array:
        """Entropy [...], in nats."""
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(axis=(-2, -1))

    def kl(self, other: "Categorical") -> Array:
        """KL(self || other) [...]."""
        return (jnp.exp(self.log_probs) * (self.log_probs - other.log_probs)).sum(axis=(-2, -1))


class Gaussian(NamedTuple):
    """Independent normals [..., entries]. An entry that is not `free` is 0 and adds no term."""

    mean: Array
    log_std: Array
    free: Array

    def sample(self, key: Array) -> Array:
        """Unclipped values [..., entries]."""
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return jnp.where(self.free, self.mean + jnp.exp(self.log_std) * noise, 0)

    def mode(self) -> Array:
        return jnp.where(self.free, self.mean, 0)

    def summary(self) -> Array:
        return self.mode()

    def log_prob(self, values: Array) -> Array:
        """Log-density [...]."""
        distance = (values - self.mean) * jnp.exp(-self.log_std)
        return self._total(-0.5 * (distance**2 + math.log(2 * math.pi)) - self.log_std)

    def entropy(self) -> Array:
        """Entropy [...], in nats."""
        return self._total(self.log_std + 0.5 * math.log(2 * math.pi * math.e))

    def kl(self, other: "Gaussian") -> Array:
        """KL(self || other) [...]."""
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return self._total(0.5 * (jnp.expm1(2 * log_ratio) + distance**2) - log_ratio)

    def _total(self, terms: Array) -> Array:
        return jnp.where(self.free, terms, 0).sum(axis=-1)


def squash(gaussian: Gaussian, key: Array) -> tuple[Array, Array]:
    """The tanh of a reparameterized sample [..., entries], and its log-density [...]."""
    noise = jax.random.normal(key, gaussian.mean.shape, gaussian.mean.dtype)
    sample = gaussian.mean + jnp.exp(gaussian.log_std) * noise
    # From the noise, since a tiny standard deviation would be rounded away in the sample.
    normal = -0.5 * (noise**2 + math.log(2 * math.pi)) - gaussian.log_std
    log_jacobian = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
    log_density = jnp.where(gaussian.free, normal - log_jacobian, 0).sum(axis=-1)
    return jnp.where(gaussian.free, jnp.tanh(sample), 0), log_density


def squashed_log_prob(gaussian: Gaussian, values: Array) -> Array:
    """The log-density [...] of `squash` at values [..., entries], kept just inside -1 and 1."""
    values = values.clip(-1 + 1e-6, 1 - 1e-6)
    log_jacobian = jnp.where(gaussian.free, jnp.log1p(-values) + jnp.log1p(values), 0).sum(axis=-1)
    return gaussian.log_prob(jnp.arctanh(values)) - log_jacobian


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """The product of independent distributions, one per leaf of an action space.

    Actions are nested like the space and on the internal scale, where a bounded Box spans -1 to 1.
    """

    space: Space = field(metadata={"static": True})
    parts: tuple[Any, ...]

    def sample(self, key: Array) -> Tree:
        keys = jax.random.split(key, len(self.parts)) if len(self.parts) > 1 else [key]
        return self._nest([part.sample(k) for part, k in zip(self.parts, keys, strict=True)])

    def mode(self) -> Tree:
        return self._nest([part.mode() for part in self.parts])

    def summary(self) -> Array:
        """The means and the probabilities in one vector, by which policies can be compared."""
        return jnp.concatenate([part.summary() for part in self.parts], axis=-1)

    def marginals(self) -> Array:
        """The probability of each choice, in the mask's order."""
        parts = [
            jnp.exp(part.log_probs)[..., entry, :count]
            for leaf, part in zip(self.space.leaves, self.parts, strict=True)
            if leaf.kind != "box"
            for entry, count in enumerate(leaf.counts.ravel())
        ]
        return jnp.concatenate(parts, axis=-1)

    def log_prob(self, action: Tree) -> Array:
        """Log-probability [...]."""
        terms = []
        for leaf, part in zip(self.space.leaves, self.parts, strict=True):
            x = leaf.pick(action)
            terms.append(part.log_prob(x.reshape(*x.shape[: x.ndim - len(leaf.shape)], leaf.size)))
        return _sum(terms)

    def entropy(self) -> Array:
        """Entropy [...], in nats."""
        return _sum([part.entropy() for part in self.parts])

    def kl(self, other: "Joint") -> Array:
        """KL(self || other) [...]."""
        return _sum([p.kl(q) for p, q in zip(self.parts, other.parts, strict=True)])

    def _nest(self, values: list[Array]) -> Tree:
        pairs = zip(self.space.leaves, values, strict=True)
        return self.space.nest([x.reshape(x.shape[:-1] + leaf.shape) for leaf, x in pairs])


def _sum(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])
