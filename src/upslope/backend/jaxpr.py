"""Run a JAX function one primitive at a time, so that a caller can watch or replace each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

Apply = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_MARKS = {"name", "stop_gradient", "copy"}


def bind(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """A primitive's results, as JAX would have them."""
    results = equation.primitive.bind(*operands, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def retraced(function: Callable[..., Any], apply: Apply, *example: Any) -> Callable[..., Any]:
    """`function` for arguments like `example`, with `apply` in the place of `bind`.

    It is for values alone, not gradients. Calls are opened up, every branch is computed, and code
    that depends on the platform takes its portable form. Loops stay closed.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def run(*arguments: Any) -> Any:
        results = _evaluate(traced, jax.tree.leaves(arguments), apply)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def values_computed(jaxpr: Any) -> float:
    """How many numbers a program computes, as a measure of its cost. A `while` has no bound."""
    total = 0.0
    for equation in jaxpr.eqns:
        inner = sum(map(values_computed, jaxprs_in_params(equation.params)))
        rounds = np.inf if equation.primitive.name == "while" else equation.params.get("length", 1)
        total += rounds * inner if inner else sum(x.aval.size for x in equation.outvars)
    return total


def _evaluate(traced: Any, arguments: Sequence[Any], apply: Apply) -> list[Any]:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    values |= dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        results = _results(equation, list(map(read, equation.invars)), apply)
        values |= dict(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _results(equation: JaxprEqn, operands: list[Any], apply: Apply) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _MARKS:
        return operands
    if name in _CALLS:
        return _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands, apply)
    if name == "platform_index":
        return [np.int32(len(params["platforms"]) - 1)]  # The default comes last.
    if name != "cond":
        return apply(equation, operands)
    index, *operands = operands
    if not isinstance(index, jax.core.Tracer):
        return _evaluate(params["branches"][int(index)], operands, apply)
    branches = [_evaluate(branch, operands, apply) for branch in params["branches"]]
    return [jax.lax.select_n(index, *cases) for cases in zip(*branches, strict=True)]
