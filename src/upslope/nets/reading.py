"""One pass of an actor and a critic over a whole rollout, in bounded memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Params
from upslope.core.rollout import Rollout
from upslope.nets.actor_critic import Network
from upslope.nets.encoder import Senses, Statistics

_NUMBERS_AT_ONCE = 2**22
_ACTIVATIONS_PER_UNIT = 16


class Reading(NamedTuple):
    """[T, B] each, but for the memory."""

    senses: Senses
    log_prob: Array
    value: Array
    next_value: Array
    """Of the true successor, read with the memory from before any reset."""
    memory: Array
    """Before each window, [count, B, ...]."""


def read_rollout(
    network: Network,
    params: Params,
    statistics: Statistics,
    rollout: Rollout,
    window_count: int,
    window_steps: int,
) -> Reading:
    """A rollout of images, or a long one with memory, is read in several spans of time."""
    senses, next_senses = network.encoder.senses(rollout)
    steps, start = len(rollout.reward), rollout.carry.memory
    per_step = sum(x.size for x in jax.tree.leaves(rollout.obs)) // steps
    per_step += _ACTIVATIONS_PER_UNIT * start.size
    longest = min(steps, max(1, _NUMBERS_AT_ONCE // per_step))
    span = next(n for n in range(longest, 0, -1) if steps % n == 0)

    def read(carry: tuple[Array, Array], part: Any) -> tuple[Any, Any]:
        (memory, kept), (times, now, following, mask, action) = carry, part
        outputs, after = network.unroll(params, statistics, now, mask, memory)
        successor, _ = network.step(params, statistics, following, mask, after)
        slots = jnp.where(times % window_steps == 0, times // window_steps, window_count)
        kept = kept.at[slots].set(jnp.concatenate([memory[None], after[:-1]]), mode="drop")
        return (after[-1], kept), (outputs.policy.log_prob(action), outputs.value, successor.value)

    parts = jax.tree.map(
        lambda x: x.reshape(steps // span, span, *x.shape[1:]),
        (jnp.arange(steps), senses, next_senses, rollout.mask, rollout.action),
    )
    blank = jnp.zeros((window_count, *start.shape), start.dtype)
    (_, memory), results = jax.lax.scan(read, (start, blank), parts)
    log_prob, value, next_value = (x.reshape(rollout.reward.shape) for x in results)
    return Reading(senses, log_prob, value, next_value, memory)
