"""State that follows each environment from one rollout to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from upslope.core.transitions import Rollout

STREAM = "replay/stream"
"""An extra of a remote actor's rollout: the number of each row's environment."""


def scan_streams(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rows: Any, rollout: Rollout
) -> tuple[Any, Any]:
    """`jax.lax.scan` over the time of rows [T, B, ...], from each environment's own state.

    `state` is [environments, ...]. Columns beyond that count take the environments in turn.
    """
    count, given = len(jax.tree.leaves(state)[0]), rollout.reward.shape[1]
    if given == count and STREAM not in rollout.extras:
        return jax.lax.scan(step, state, rows)

    def column(state: Any, item: tuple[Any, Any]) -> tuple[Any, Any]:
        index, rows = item
        own, outputs = jax.lax.scan(step, jax.tree.map(lambda x: x[index][None], state), rows)
        return jax.tree.map(lambda x, new: x.at[index].set(new[0]), state, own), outputs

    order = rollout.extras[STREAM][0] if STREAM in rollout.extras else jnp.arange(given) % count
    columns = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], rows)
    state, outputs = jax.lax.scan(column, state, (order, columns))
    return state, jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), outputs)
