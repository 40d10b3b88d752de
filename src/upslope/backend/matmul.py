"""A matrix product whose weights' gradient is quick on CPU."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier as barrier

_WIDEST = 64


def matmul(rows: Array, weight: Array) -> Array:
    """Rows [N, inputs] times a weight [inputs, outputs].

    The weight's gradient sums over the first axis of both its factors, for which XLA has only a
    slow kernel on CPU. Where the outputs are few, it pays to transpose their gradient first.
    """
    inputs, outputs = weight.shape
    pays = jax.default_backend() == "cpu" and 1 < outputs <= min(inputs, _WIDEST)
    return _jitted(rows, weight) if pays else rows @ weight


@jax.custom_jvp
def _transposing(rows: Array, weight: Array) -> Array:
    return rows @ weight


@functools.partial(_transposing.defjvp, symbolic_zeros=True)
def _derivative(factors: tuple[Array, Array], changes: tuple[Any, Any]) -> tuple[Array, Array]:
    """The barriers keep XLA from folding the transposes back into the product.

    The value is a plain product, which is how rematerialisation knows to keep it.
    """
    (rows, weight), (of_rows, of_weight) = factors, changes
    terms = [] if isinstance(of_rows, SymbolicZero) else [of_rows @ weight]
    if not isinstance(of_weight, SymbolicZero):
        columns = jax.lax.dot_general(barrier(of_weight.T), rows, (((1,), (1,)), ((), ())))
        terms.append(barrier(columns).T)
    return rows @ weight, functools.reduce(jax.lax.add, terms)


_jitted = jax.jit(_transposing)  # Under `vmap`, a bare `custom_jvp` fails on NumPy arrays.
