"""The matrix product of dense layers: in float32 or bfloat16, with a quick gradient on CPU."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier as barrier

_WIDEST = 64
"""The most outputs for which transposing their gradient pays."""
_NARROWEST_IN_BFLOAT16 = 64
"""Below it, rounding the factors costs more than it saves. Inputs and outputs mostly are."""

_dtype = ContextVar("matmul_dtype", default="float32")


@contextlib.contextmanager
def multiplying_in(dtype: str) -> Iterator[None]:
    """The dtype of the factors of every wide `matmul` that is traced meanwhile."""
    before = _dtype.set(dtype)
    try:
        yield
    finally:
        _dtype.reset(before)


def matmul(rows: Array, weight: Array) -> Array:
    """Rows [N, inputs] times a weight [inputs, outputs].

    The weight's gradient sums over the first axis of both its factors, for which XLA had only a
    slow kernel on CPU before jax 0.12. Where the outputs are few, it pays there to transpose their
    gradient first.
    """
    inputs, outputs = weight.shape
    if _dtype.get() == "bfloat16" and min(inputs, outputs) >= _NARROWEST_IN_BFLOAT16:
        return _in_bfloat16(rows, weight)
    pays = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12)
    pays &= 1 < outputs <= min(inputs, _WIDEST)
    return _jitted(rows, weight) if pays else rows @ weight


@jax.custom_jvp
def _transposing(rows: Array, weight: Array) -> Array:
    return rows @ weight


@functools.partial(_transposing.defjvp, symbolic_zeros=True)
def _transposing_jvp(
    primals: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """The barriers keep XLA from folding the transposes back into the product.

    The value is a plain product, which is how rematerialisation knows to keep it.
    """
    (rows, weight), (rows_dot, weight_dot) = primals, tangents
    terms = [] if isinstance(rows_dot, SymbolicZero) else [rows_dot @ weight]
    if not isinstance(weight_dot, SymbolicZero):
        columns = jax.lax.dot_general(barrier(weight_dot.T), rows, (((1,), (1,)), ((), ())))
        terms.append(barrier(columns).T)
    return rows @ weight, functools.reduce(jax.lax.add, terms)


_jitted = jax.jit(_transposing)  # Under `vmap`, a bare `custom_jvp` fails on NumPy arrays.


@jax.custom_jvp
def _in_bfloat16(rows: Array, weight: Array) -> Array:
    return jnp.matmul(_rounded(rows), _rounded(weight), preferred_element_type=jnp.float32)


@functools.partial(_in_bfloat16.defjvp, symbolic_zeros=True)
def _in_bfloat16_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """These products give bfloat16, so that their transposes are given it too."""
    (rows, weight), (rows_dot, weight_dot) = primals, tangents
    pairs = (rows_dot, weight), (rows, weight_dot)
    terms = [_rounded(x) @ _rounded(y) for x, y in pairs if SymbolicZero not in map(type, (x, y))]
    return _in_bfloat16(rows, weight), functools.reduce(jax.lax.add, terms).astype(jnp.float32)


def _rounded(factor: Array) -> Array:
    return jnp.asarray(factor, jnp.bfloat16)
