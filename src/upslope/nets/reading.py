"""One pass of a network over a whole rollout, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.core.spaces import Tree
from upslope.core.transitions import Rollout
from upslope.nets.encoder import Encoder, EncoderInput, InputNormalizer

_NUMBERS_AT_ONCE = 2**22
_ACTIVATIONS_PER_UNIT = 16


class Span(NamedTuple):
    """Consecutive rows [T, B] of a rollout."""

    now: EncoderInput
    following: EncoderInput
    """Each row's true successor, which is read with the memory from before any reset."""
    mask: Array
    next_mask: Array
    action: Tree


def read_rollout(
    encoder: Encoder,
    read: Callable[[Span, Array], tuple[Any, Array]],
    rollout: Rollout,
    window_count: int,
    window_steps: int,
) -> tuple[EncoderInput, Any, Array]:
    """The senses, what `read` makes of each row, and the memory before each window [count, B].

    `read` takes a span and the memory before it, and gives results and the memory after each row.
    A rollout of images, or a long one with memory, is read in several spans.
    """
    senses, following = encoder.senses(rollout)
    steps, start = len(rollout.reward), rollout.carry.memory
    per_step = encoder.frame_stack * sum(x.size for x in jax.tree.leaves(rollout.obs)) // steps
    per_step += _ACTIVATIONS_PER_UNIT * start.size
    longest = min(steps, max(1, _NUMBERS_AT_ONCE // per_step))
    length = next(n for n in range(longest, 0, -1) if steps % n == 0)

    def step(carry: tuple[Array, Array], part: tuple[Array, Span]) -> tuple[Any, Any]:
        (memory, kept), (times, span) = carry, part
        results, after = read(span, memory)
        slots = jnp.where(times % window_steps == 0, times // window_steps, window_count)
        kept = kept.at[slots].set(jnp.concatenate([memory[None], after[:-1]]), mode="drop")
        return (after[-1], kept), results

    whole = Span(senses, following, rollout.mask, rollout.next_mask, rollout.action)
    parts = jax.tree.map(
        lambda x: x.reshape(steps // length, length, *x.shape[1:]), (jnp.arange(steps), whole)
    )
    blank = jnp.zeros((window_count, *start.shape), start.dtype)
    (_, memory), results = jax.lax.scan(step, (start, blank), parts)
    return senses, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results), memory


def read_features(
    encoder: Encoder,
    params: Params,
    statistics: InputNormalizer,
    rollout: Rollout,
    window_count: int,
    window_steps: int,
) -> tuple[EncoderInput, Array, Array]:
    """`read_rollout` for the encoder's output [2, T, B, n]: at each row, and at its successor."""

    def read(span: Span, memory: Array) -> tuple[Any, Array]:
        now, after = encoder.unroll(params, statistics, span.now, memory)
        return (now, encoder.step(params, statistics, span.following, after)[0]), after

    senses, features, memory = read_rollout(encoder, read, rollout, window_count, window_steps)
    return senses, jnp.stack(features), memory
