"""A choice of parameters, for a rule that treats some of them differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from upslope.core.errors import UpslopeError, one_of

Names = str | Sequence[str]
Scope = Names | Callable[[Any], Any] | None
"""Keys of the parameter dict, or a function from the parameters to a tree of flags, or all."""


def leaves_in_scope(scope: Scope, params: Any) -> list[int]:
    """The positions of the chosen leaves that are not empty."""
    flags: Any = True
    if callable(scope):
        flags = scope(params)
    elif scope is not None:
        if not isinstance(params, Mapping):
            raise UpslopeError("These parameters are no dict, so give scope as a function.")
        chosen = [one_of("parameter group", name, params) for name in listed(scope)]
        flags = {name: name in chosen for name in params}
    pairs = zip(*map(jax.tree.leaves, (jax.tree.broadcast(flags, params), params)), strict=True)
    return [i for i, (flag, leaf) in enumerate(pairs) if flag and jnp.size(leaf)]


def path_name(path: tuple[Any, ...]) -> str:
    """The name of an array in a pytree, such as "actor/log_std"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def listed(names: Names | None) -> list[str]:
    """One name or several, each once."""
    if isinstance(names, Mapping):
        raise UpslopeError("scope is a list of keys, or a function that returns the tree of flags.")
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))
