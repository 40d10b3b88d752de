"""The base of upslope's networks, and the wrapper that lets any pytree stand beside them."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError, brief


class Module(ABC):
    """A network's architecture and, after `init`, its weights in `params`."""

    params: Any = None

    @abstractmethod
    def init_params(self, key: Array) -> Any:
        """New weights: any pytree of float32 arrays."""

    def init(self, key: Array) -> Self:
        """A copy with new weights."""
        return self.with_params(self.init_params(key))

    def project(self, params: Any) -> Any:
        """Applied to its weights after every update, to keep them within any constraint."""
        return params

    def with_params(self, params: Any) -> Self:
        """A copy with these weights."""
        module = copy.copy(self)
        module.params = params
        return module


class PytreeWeights:
    """Splits a pytree, such as an Equinox module, into its float arrays and the rest."""

    def __init__(self, module: Any, title: str) -> None:
        entries, self._structure = jax.tree.flatten_with_path(module)
        self._title = title
        self._paths = [jax.tree_util.keystr(x, simple=True, separator=".") for x, _ in entries]
        self._constants = {
            path: value
            for path, (_, value) in zip(self._paths, entries, strict=True)
            if not isinstance(value, Array)
        }

    def params_of(self, module: Any) -> dict[str, Array]:
        """The module's float arrays, under their paths in it."""
        params = dict(zip(self._paths, jax.tree.leaves(module), strict=True))
        for path, constant in self._constants.items():
            if not (params.pop(path) is constant or callable(constant)):
                raise UpslopeError(
                    f"{self._title} cannot change at {path}, which began as no JAX array and so is "
                    "a constant. Make it with jax.numpy."
                )
        for path, x in params.items():
            if not jnp.issubdtype(x.dtype, jnp.floating):
                raise UpslopeError(
                    f"{self._title} holds a JAX array of {x.dtype} at {path}, which cannot be "
                    "trained. Keep constants as NumPy arrays."
                )
        held = [cell.cell_contents for cell in getattr(module, "__closure__", None) or ()]
        held += getattr(module, "__dict__", {}).values()
        if not params and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(held)):
            raise UpslopeError(
                f"{self._title} keeps its weights where they cannot be trained. "
                "Return a pytree, such as an equinox.Module."
            )
        return {path: x.astype(jnp.float32) for path, x in params.items()}

    def module(self, params: dict[str, Array]) -> Any:
        """The inverse of `params_of`."""
        parts = {**self._constants, **params}
        return jax.tree.unflatten(self._structure, [parts[path] for path in self._paths])


def map_vectors(
    function: Callable[[Any], Any], inputs: Any, lead: tuple[int, ...], title: str
) -> Array:
    """Apply a function from one example to one vector over the batch axes `lead`."""
    rows = jax.tree.map(lambda x: x.reshape(math.prod(lead), *x.shape[len(lead) :]), inputs)
    outputs = jax.vmap(function)(rows)
    if not isinstance(outputs, Array) or outputs.ndim != 2:
        found = f"shape {outputs.shape[1:]}" if isinstance(outputs, Array) else brief(outputs)
        raise UpslopeError(f"{title} must return one vector, not {found}.")
    return outputs.astype(jnp.float32).reshape(*lead, outputs.shape[-1])
