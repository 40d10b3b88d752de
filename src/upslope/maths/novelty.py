"""Measures of novelty, for exploration bonuses."""

import jax.numpy as jnp
from jax import Array

from upslope.maths.running_stats import RunningMeanStd


def distillation_error(predicted: Array, target: Array) -> Array:
    """RND's bonus and loss [...], from outputs [..., n] (Burda et al. 2019)."""
    assert predicted.shape == target.shape
    return jnp.square(predicted - target).mean(axis=-1)


def elliptical_bonus(inverse: Array, features: Array) -> tuple[Array, Array]:
    """E3B's bonus [B] for features [B, n], and the inverse covariance [B, n, n] that includes them.

    The update is Sherman and Morrison's (Henaff et al. 2022).
    """
    moved = jnp.einsum("bij,bj->bi", inverse, features, precision="highest")
    bonus = jnp.maximum((features * moved).sum(axis=-1), 0)
    return bonus, inverse - moved[:, :, None] * moved[:, None, :] / (1 + bonus[:, None, None])


def root_mean_square(moments: RunningMeanStd) -> Array:
    """The scale of a bonus. It is never 0."""
    return jnp.sqrt(moments.variance + moments.mean**2 + 1e-30)
