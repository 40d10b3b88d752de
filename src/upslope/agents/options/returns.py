"""The values and gradients of options (Sutton et al. 1999; Bacon et al. 2017)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from upslope.agent import gae, greedy, td_errors


def choose_option(key: Array, values: Array, legal: Array, epsilon: ArrayLike) -> Array:
    """Epsilon-greedy, with ties broken at random: before any reward, all options are tied."""
    draws = jax.random.uniform(key, (*values.shape[:-1], values.shape[-1] + 1), jnp.float32)
    is_best = values == jnp.where(legal, values, -jnp.inf).max(axis=-1, keepdims=True)
    return greedy(draws[..., 1:], legal & (is_best | (draws[..., :1] < epsilon)))


def state_value(values: Array, legal: Array, epsilon: ArrayLike) -> Array:
    """V [...]: the mean of the options' values [..., options] under `choose_option`."""
    best = jnp.where(legal, values, -jnp.inf).max(axis=-1)
    return jnp.asarray(best + epsilon * (values.mean(axis=-1, where=legal) - best))


def value_on_arrival(q: Array, v: Array, beta: Array) -> Array:
    """U = (1 - β) Q + β V: a state's value to an option that ends there with probability β."""
    return q + beta * (v - q)


def option_returns(
    rewards: Array, discounts: Array, values: Array, arrivals: Array, cut: Array, lam: ArrayLike
) -> Array:
    """Targets [T, B] for the running option's `values`, from U at each row's successor.

    Each is the reward and U, plus, until the sum is `cut` at the option's end, how much better than
    its own value the next row turned out. So the mean is that of the n-step return which
    bootstraps on the sampled termination, without the noise of that draw.
    """
    errors = td_errors(rewards, discounts, values, arrivals)
    return values + gae(errors, discounts, cut, lam)
