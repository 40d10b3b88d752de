"""`jax.jit` with options for XLA on CPU."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version

_WORKAROUNDS = {"0.10.2": {"xla_cpu_experimental_ynn_fusion_type": ""}}
"""By version of jaxlib. 0.10.2 can miscompile a product that feeds a reduction (jax #39103)."""


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with workarounds, for calls from Python. A nested call takes plain `jax.jit`."""
    return _jit(function, {}, **options)


def jit_loops(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for a program that is mostly loops.

    XLA lifts each loop-invariant scalar out as a kernel of its own. Without that pass PPO compiles
    in about two thirds of the time, and runs no slower. XLA also stops at vectors of 256 bits, and
    PPO is a tenth faster with 512 where the processor has them. Region analysis spares most copies
    of a loop's state, which count when an iteration is a single step.
    """
    passes = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
    flags = {"xla_disable_hlo_passes": passes, "xla_cpu_prefer_vector_width": 512}
    flags["xla_cpu_copy_insertion_use_region_analysis"] = True
    return _jit(function, flags, **options)


def jit_lightly(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for a program that only evaluation runs, too seldom to repay much optimization.

    The full amount takes over a second on a reset's chain of hashes, and level 1 a third of that.
    """
    return _jit(function, {"xla_backend_optimization_level": 1}, **options)


def _jit(function: Callable[..., Any], flags: dict[str, Any], **options: Any) -> Any:
    """A flag that the user has set stands."""
    flags = flags if jax.default_backend() == "cpu" else {}
    flags = flags | _WORKAROUNDS.get(jaxlib.version.__version__, {})  # A GPU run may act on CPU.
    ours = {flag: x for flag, x in flags.items() if flag not in os.environ.get("XLA_FLAGS", "")}
    return jax.jit(function, compiler_options=ours or None, **options)
