"""Rematerialization (gradient checkpointing): recompute activations in the backward pass.

Gradients do not change. It must wrap steps or blocks inside a loss; around the whole loss it would
save nothing.

| Mode | Keeps | Memory over n steps |
|---|---|---|
| "marked" | Values passed through `mark` | A constant factor less |
| "products" | Outputs of matrix products and convolutions | A constant factor less |
| "segments" | The input of each of about √n segments (Chen et al. 2016) | About 2√n steps' worth |
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from upslope.core.errors import UpslopeError, one_of

__all__ = ["chain", "mark", "scan"]

Mode = Literal["marked", "products", "segments"]

_MARK = "upslope"
_POLICIES = {
    "marked": jax.checkpoint_policies.save_only_these_names(_MARK),
    "products": jax.checkpoint_policies.dots_saveable,
    "segments": None,
}


def mark(value: Any) -> Any:
    """The same arrays, which the mode "marked" will keep."""
    return jax.tree.map(lambda x: checkpoint_name(x, _MARK), value)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, mode: Mode | None = "segments"
) -> tuple[Any, Any]:
    """`jax.lax.scan(step, carry, xs)` in less memory. Random keys belong in `xs` or the carry."""
    lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(xs)}
    if len(lengths) != 1 or lengths == {()}:
        raise UpslopeError("xs must be arrays whose first axes have one length, such as arange(n).")
    ((length,),) = lengths
    if mode != "segments" or not length:
        return jax.lax.scan(_recomputed(step, mode, prevent_cse=False), carry, xs)

    size = _segment_size(length)
    whole = length - length % size
    segment = functools.partial(jax.lax.scan, step)
    segments = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), xs)
    carry, ys = jax.lax.scan(_recomputed(segment, mode, prevent_cse=False), carry, segments)
    ys = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), ys)
    if whole < length:
        carry, rest = _recomputed(segment, mode)(carry, jax.tree.map(lambda x: x[whole:], xs))
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, rest)
    return carry, ys


def chain(blocks: Sequence[Callable[[Any], Any]], x: Any, mode: Mode | None = "segments") -> Any:
    """Apply `blocks` to `x` one after another, in less memory."""
    size = _segment_size(len(blocks)) if mode == "segments" else 1
    for start in range(0, len(blocks), size):

        def segment(x: Any, start: int = start) -> Any:
            return functools.reduce(lambda x, block: block(x), blocks[start : start + size], x)

        x = segment(x) if mode is None else _in_branch(_recomputed(segment, mode), x)
    return x


def _in_branch(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, in a branch that is always taken.

    Outside a loop, XLA's CPU compiler merges a recomputation with the first computation, and so
    keeps every activation after all. It cannot do that across a branch.
    """
    floats = [
        a
        for a in jax.tree.leaves(x)
        if jnp.size(a) and jnp.issubdtype(jnp.result_type(a), jnp.floating)
    ]
    if jax.default_backend() != "cpu" or not floats:
        return function(x)
    entry = jax.lax.stop_gradient(jnp.ravel(floats[0])[0])
    shapes = jax.eval_shape(function, x)

    def never(_: Any) -> Any:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    always = ~(jnp.sin(entry) > 2)  # True of every number and of NaN, but the compiler cannot tell.
    return jax.lax.cond(always, function, never, x)


def _recomputed(function: Callable[..., Any], mode: Mode | None, prevent_cse: bool = True) -> Any:
    if mode is None:
        return function
    policy = _POLICIES[one_of("rematerialization mode", mode, _POLICIES)]
    return jax.checkpoint(function, policy=policy, prevent_cse=prevent_cse)


def _segment_size(length: int) -> int:
    return math.isqrt(max(length, 1) - 1) + 1
