"""`jax.jit` with options that shorten compiling on CPU."""

import os
from collections.abc import Callable
from typing import Any

import jax


def jit_loops(function: Callable[..., Any], **options: Any) -> Any:
    """For a program that is mostly loops.

    XLA lifts each loop-invariant scalar out as a kernel of its own. Without that pass PPO compiles
    in about two thirds of the time, and runs no slower.
    """
    passes = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
    return _jit(function, "xla_disable_hlo_passes", passes, **options)


def jit_lightly(function: Callable[..., Any], **options: Any) -> Any:
    """For a program that only evaluation runs, which is too seldom to repay much optimisation.

    The full amount takes over a second on a reset's chain of hashes, and level 1 a third of that.
    """
    return _jit(function, "xla_backend_optimization_level", 1, **options)


def _jit(function: Callable[..., Any], flag: str, value: Any, **options: Any) -> Any:
    """A flag that the user has set stands."""
    applies = jax.default_backend() == "cpu" and flag not in os.environ.get("XLA_FLAGS", "")
    return jax.jit(function, compiler_options={flag: value} if applies else None, **options)
