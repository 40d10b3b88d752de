"""What a critic's outputs stand for: an expected return, or a categorical or quantile distribution.

Each gives a soft Bellman target and a loss. `next_outputs` is [critics, ..., n, size], for the n
choices at the next state. `shift` [..., n] and `discount` [...] move a value z to shift +
discount * z, and `weights` [..., n] are the probabilities of the choices.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.maths.td import project, td_loss


@dataclass(frozen=True)
class ScalarValue:
    """One output, the expected return, trained by the squared or the Huber loss."""

    size: int = 1

    def mean(self, outputs: Array) -> Array:
        """Values [...] from outputs [..., size]."""
        return outputs[..., 0]

    def combine(self, values: Array) -> Array:
        """The value [...] that an actor climbs, from those of several critics [critics, ...]."""
        return values.min(axis=0)

    def target(self, next_outputs: Array, shift: Array, discount: Array, weights: Array) -> Any:
        """The Bellman target [...], from the least of the critics' values of each choice."""
        moved = shift + discount[..., None] * self.combine(self.mean(next_outputs))
        return (weights * moved).sum(axis=-1)

    def target_mean(self, target: Any) -> Array:
        """The expected return [...] under a target."""
        return jnp.asarray(target)

    def loss(self, outputs: Array, target: Any, huber_delta: Any = None) -> Array:
        """One value [...] per row of outputs [..., size]."""
        return td_loss(outputs[..., 0] - target, huber_delta)

    def metrics(self, outputs: Array, target: Any) -> dict[str, Array]:
        return {"q/mean": self.mean(outputs)}


@dataclass(frozen=True)
class CategoricalValue(ScalarValue):
    """Logits of `size` even atoms from -max_value to max_value (Bellemare et al. 2017)."""

    size: int = 101
    max_value: float = 5.0

    @property
    def support(self) -> Array:
        return self.max_value * jnp.linspace(-1, 1, self.size, dtype=jnp.float32)

    def mean(self, outputs: Array) -> Array:
        return jax.nn.softmax(outputs) @ self.support

    def target(self, next_outputs: Array, shift: Array, discount: Array, weights: Array) -> Any:
        """Probabilities [..., size], from the whole distribution of the critic with least mean."""
        masses = jax.nn.softmax(next_outputs)
        lowest = (masses @ self.support).argmin(axis=0)
        is_lowest = jax.nn.one_hot(lowest, len(masses), axis=0, dtype=jnp.float32)
        masses = (is_lowest[..., None] * masses).sum(axis=0) * weights[..., None]
        atoms = jax.lax.broadcast_to_rank(self.support, masses.ndim)
        moved = shift[..., None] + discount[..., None, None] * atoms
        return project(_merged(masses), _merged(moved), self.support)

    def target_mean(self, target: Any) -> Array:
        return jnp.asarray(target @ self.support)

    def loss(self, outputs: Array, target: Any, huber_delta: Any = None) -> Array:
        """The cross-entropy."""
        return -jnp.sum(target * jax.nn.log_softmax(outputs), axis=-1)

    def metrics(self, outputs: Array, target: Any) -> dict[str, Array]:
        """With the target's mass on the two end atoms, which shows a support that is too narrow."""
        return super().metrics(outputs, target) | {"q/end_mass": target[..., 0] + target[..., -1]}

    def histogram(self, values: Array, width: float = 0.75) -> Array:
        """HL-Gauss (Farebrother et al. 2024): a target from scalars [...], with no projection.

        Each bin gets its share of a Gaussian whose standard deviation is `width` bins.
        """
        step = 2 * self.max_value / (self.size - 1)
        edges = jnp.append(self.support, self.max_value + step) - step / 2
        centers = values.clip(-self.max_value, self.max_value)[..., None]
        scores = (jax.lax.broadcast_to_rank(edges, centers.ndim) - centers) / (width * step)
        masses = jnp.diff(jax.scipy.special.ndtr(scores), axis=-1)
        return masses / masses.sum(axis=-1, keepdims=True)


class Particles(NamedTuple):
    """A distribution as values [..., m] and their probabilities."""

    values: Array
    masses: Array


@dataclass(frozen=True)
class QuantileValue(ScalarValue):
    """`size` even quantiles, of which TQC's target drops the highest (Kuznetsov et al. 2020)."""

    size: int = 25
    dropped: int = 2
    """The number of top quantiles that the target drops, per critic."""

    def __post_init__(self) -> None:
        if self.dropped >= self.size:
            raise UpslopeError(
                f"Dropping {self.dropped} of {self.size} quantiles would leave the target none. "
                "Lower dropped_quantiles."
            )

    def mean(self, outputs: Array) -> Array:
        return outputs.mean(axis=-1)

    def combine(self, values: Array) -> Array:
        """The critics' mean: truncation has taken the place of the minimum."""
        return values.mean(axis=0)

    def target(self, next_outputs: Array, shift: Array, discount: Array, weights: Array) -> Any:
        """`Particles`: the lowest of all the critics' quantiles, pooled."""
        kept = len(next_outputs) * (self.size - self.dropped)
        pooled = jnp.sort(jnp.concatenate(list(next_outputs), axis=-1))[..., :kept]
        masses = jnp.broadcast_to(weights[..., None] / kept, pooled.shape)
        moved = shift[..., None] + discount[..., None, None] * pooled
        return Particles(_merged(moved), _merged(masses))

    def target_mean(self, target: Any) -> Array:
        return jnp.sum(target.masses * target.values, axis=-1)

    def loss(self, outputs: Array, target: Any, huber_delta: Any = None) -> Array:
        """The quantile Huber loss, whose `huber_delta` is 1 by default."""
        errors = target.values[..., None, :] - outputs[..., None]
        levels = (
            jax.lax.broadcasted_iota(jnp.float32, errors.shape, outputs.ndim - 1) + 0.5
        ) / self.size
        huber = td_loss(errors, 1.0 if huber_delta is None else huber_delta)
        losses = jnp.where(errors < 0, 1 - levels, levels) * huber
        return jnp.sum(target.masses[..., None, :] * losses, axis=-1).mean(axis=-1)


def _merged(x: Array) -> Array:
    return jax.lax.collapse(x, x.ndim - 2)
