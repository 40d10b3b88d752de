"""`jax.jit` with options for XLA on CPU."""

import os
from collections.abc import Callable
from typing import Any

import jax


def jit_loops(function: Callable[..., Any], **options: Any) -> Any:
    """For a program that is mostly loops.

    XLA lifts each loop-invariant scalar out as a kernel of its own. Without that pass PPO compiles
    in about two thirds of the time, and runs no slower. XLA also stops at vectors of 256 bits, and
    PPO is a tenth faster with 512 where the processor has them.
    """
    passes = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
    flags = {"xla_disable_hlo_passes": passes, "xla_cpu_prefer_vector_width": 512}
    return _jit(function, flags, **options)


def jit_lightly(function: Callable[..., Any], **options: Any) -> Any:
    """For a program that only evaluation runs, which is too seldom to repay much optimisation.

    The full amount takes over a second on a reset's chain of hashes, and level 1 a third of that.
    """
    return _jit(function, {"xla_backend_optimization_level": 1}, **options)


def _jit(function: Callable[..., Any], flags: dict[str, Any], **options: Any) -> Any:
    """A flag that the user has set stands."""
    own, on_cpu = os.environ.get("XLA_FLAGS", ""), jax.default_backend() == "cpu"
    ours = {flag: value for flag, value in flags.items() if on_cpu and flag not in own}
    return jax.jit(function, compiler_options=ours or None, **options)
