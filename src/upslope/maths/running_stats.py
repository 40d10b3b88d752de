"""Running mean and variance."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.core.counter import Counter


class RunningMeanStd(NamedTuple):
    """The mean and population variance of all samples so far."""

    samples: Counter
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "RunningMeanStd":
        """Moments that leave values unchanged until the first samples arrive."""
        return cls(Counter.of(0), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))

    def including(self, batch: Array, least_share: float = 0.0) -> "RunningMeanStd":
        """Merge in samples [..., *shape] (Chan et al. 1979).

        The batch gets at least `least_share` of the weight, so that old samples fade.
        """
        batch = batch.astype(jnp.float32)
        rows = batch.reshape(
            math.prod(batch.shape[: batch.ndim - self.mean.ndim]), *self.mean.shape
        )
        offsets = rows - rows[:1]  # Keeps float32 sums accurate far from 0, and constants exact.
        shift = rows[0] + offsets.mean(axis=0) - self.mean
        samples = self.samples.plus(len(rows))
        share = jnp.maximum(len(rows) / samples.as_float(), least_share)
        between = share * (1 - share) * shift * shift
        variance = (1 - share) * self.variance + share * offsets.var(axis=0) + between
        return RunningMeanStd(samples, self.mean + share * shift, variance)

    def times(self, factor: Array) -> "RunningMeanStd":
        """The moments of the same samples, each multiplied by `factor`."""
        return self._replace(mean=factor * self.mean, variance=factor * (factor * self.variance))

    @property
    def is_empty(self) -> Array:
        return jnp.equal(self.samples.as_float(), 0)

    @property
    def scale(self) -> Array:
        """The standard deviation, kept above float32's rounding noise."""
        return jnp.maximum(jnp.sqrt(self.variance), 1e-6 * jnp.abs(self.mean) + 1e-10)

    def normalize(self, values: Array) -> Array:
        """Values in standard deviations from the mean."""
        return (values - self.mean) / self.scale
