"""Advantages and value targets. Time is the first axis."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def td_errors(rewards: Array, discounts: Array, values: Array, next_values: Array) -> Array:
    """One-step TD errors [T, ...]. `discounts` is gamma, or 0 where the episode terminated."""
    assert rewards.shape == discounts.shape == values.shape == next_values.shape
    return rewards + discounts * next_values - values


def gae(td_errors: Array, discounts: Array, ended: Array, lam: ArrayLike) -> Array:
    """Generalized advantage estimates [T, ...] from TD errors [T, ...] (Schulman et al. 2016).

    The sum stops at any episode end; a time limit still bootstraps, inside `td_errors`.
    """
    assert td_errors.shape == discounts.shape == ended.shape

    def step_back(next_sum: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        error, decay = row
        advantage = error + decay * next_sum
        return advantage, advantage

    decays = jnp.where(ended, 0, discounts * lam)
    _, advantages = jax.lax.scan(
        step_back, jnp.zeros_like(td_errors[0]), (td_errors, decays), reverse=True
    )
    return advantages


def vtrace(
    td_errors: Array, discounts: Array, ended: Array, rho: Array, c: Array, lam: ArrayLike = 1.0
) -> tuple[Array, Array]:
    """V-trace (Espeholt et al. 2018) from TD errors and the clipped ratios ρ and c, all [T, ...].

    Gives v - V, and the advantage r + γ v' - V before its own ratio weights it. With `lam` below 1,
    v' is mixed with the next state's value, so that ratios of 1 give `gae` twice.
    """
    assert rho.shape == c.shape == td_errors.shape
    gaps = gae(rho * td_errors, discounts, ended, lam * c)
    next_sum = jnp.concatenate([gaps[1:], jnp.zeros_like(gaps[:1])])
    return gaps, td_errors + jnp.where(ended, 0, discounts * lam) * next_sum


def standardize(advantages: Array, counted: Array | None = None, least_std: float = 0.0) -> Array:
    """Shift and scale to mean 0 and population standard deviation 1, over the `counted` ones.

    They are divided by no less than `least_std`.
    """
    std = jnp.maximum(advantages.std(where=counted) + 1e-8, least_std)
    return (advantages - advantages.mean(where=counted)) / std


def explained_variance(values: Array, targets: Array) -> Array:
    """1 for a perfect critic, 0 for a constant one or constant targets."""
    variance = targets.var()
    return jnp.where(
        variance > 1e-12, 1 - (targets - values).var() / jnp.maximum(variance, 1e-12), 0
    )
