"""TD targets, losses and action selection for value-based methods."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from upslope.maths.returns import gae


def n_step(
    rewards: Array, terminated: Array, acted: Array, gamma: ArrayLike, n: int
) -> tuple[Array, Array, Array]:
    """The n-step return, its discount and the steps taken, [T, B] from [T + n - 1, B].

    A sum stops before the first row that was not `acted`, such as an episode's last observation.
    The discount is gamma to the number of steps, or 0 if one of them terminated.
    """
    assert rewards.shape == terminated.shape == acted.shape
    ahead = np.arange(n)[:, None] + np.arange(len(rewards) - n + 1)
    taken = jnp.cumsum(~acted[ahead], axis=0) == 0
    steps = taken.sum(axis=0)
    powers = jnp.power(gamma, np.arange(n, dtype=np.float32))[:, None, None]
    total = jnp.where(taken, powers * rewards[ahead], 0).sum(axis=0)
    last_power = jnp.where(taken, powers, 1).min(axis=0)
    return total, jnp.where((taken & terminated[ahead]).any(axis=0), 0, gamma * last_power), steps


def q_lambda(
    rewards: Array, discounts: Array, next_values: Array, ended: Array, lam: ArrayLike
) -> Array:
    """Peng's Q(λ) returns [T, ...], where `next_values` is max Q at each true next state."""
    one_step = rewards + discounts * next_values
    # G = one_step + λγ(G' - next value), so G - one_step is a trace of the later TD errors.
    next_errors = jnp.concatenate([one_step[1:] - next_values[:-1], jnp.zeros_like(one_step[:1])])
    return one_step + gae(jnp.where(ended, 0, lam * discounts * next_errors), discounts, ended, lam)


def project(masses: Array, positions: Array, support: Array) -> Array:
    """C51's projection of masses [..., n] onto an even `support` [atoms] (Bellemare et al. 2017).

    A mass at `positions` is split linearly between the two nearest atoms. One outside the support
    goes to the nearer end.
    """
    assert masses.shape == positions.shape
    last = len(support) - 1
    places = jnp.clip((positions - support[0]) * (last / (support[-1] - support[0])), 0, last)
    below = jnp.minimum(jnp.floor(places), last - 1)
    upper = masses * (places - below)

    def split(below: Array, lower: Array, upper: Array) -> Array:
        return jnp.zeros(last + 1, masses.dtype).at[below].add(lower).at[below + 1].add(upper)

    rows = (x.reshape(-1, x.shape[-1]) for x in (below.astype(jnp.int32), masses - upper, upper))
    return jax.vmap(split)(*rows).reshape(*masses.shape[:-1], last + 1)


def td_loss(errors: Array, huber_delta: Any = None) -> Array:
    """Half the squared error, or the Huber loss, which is linear beyond `huber_delta`."""
    inner = errors if huber_delta is None else jnp.clip(errors, -huber_delta, huber_delta)
    return inner * (errors - 0.5 * inner)


def greedy(values: Array, legal: Array) -> Array:
    """The index [...] of the best legal value [..., actions]."""
    assert values.shape == legal.shape
    return jnp.where(legal, values, -jnp.inf).argmax(axis=-1).astype(jnp.int32)


def epsilon_greedy(key: Array, values: Array, legal: Array, epsilon: ArrayLike) -> Array:
    """The greedy index, or with probability `epsilon` any legal one."""
    uniform = jax.random.uniform(key, (*values.shape[:-1], values.shape[-1] + 1), jnp.float32)
    return greedy(jnp.where(uniform[..., :1] < epsilon, uniform[..., 1:], values), legal)


def select(table: Array, indices: Array) -> Array:
    """One action's entries from a table [*indices.shape, actions, ...], without a slow gather."""
    actions = jax.lax.broadcasted_iota(jnp.int32, table.shape, indices.ndim)
    wanted = indices.reshape(indices.shape + (1,) * (table.ndim - indices.ndim))
    return jnp.where(actions == wanted, table, 0).sum(axis=indices.ndim)


def expectile_loss(errors: Array, expectile: ArrayLike) -> Array:
    """The asymmetric squared error of target - estimate (Newey and Powell 1987)."""
    return jnp.where(errors < 0, 1 - jnp.asarray(expectile), expectile) * errors**2


def large_margin_loss(values: Array, index: Array, legal: Array, margin: ArrayLike) -> Array:
    """How far the best legal rival, plus a margin, is above the action taken (Hester et al. 2018).

    `values` and `legal` are [..., actions], and `index` is [...].
    """
    is_rival = 1 - jax.nn.one_hot(index, values.shape[-1], dtype=values.dtype)
    raised = values + jnp.multiply(margin, is_rival)
    return select(raised, greedy(raised, legal)) - select(values, index)
