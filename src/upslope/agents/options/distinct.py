"""Finding repeats among many rows, with shapes that do not depend on how many there are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_first_occurrence(tree: Any) -> Array:
    """For rows [N, ...], whether no earlier one is equal. They are compared by a 32-bit hash."""
    rows = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(tree)]
    words = jnp.concatenate(rows, axis=1).view(jnp.uint32)
    hashes = _hashed(_hashed(words) + np.arange(words.shape[1], dtype=np.uint32)[None]).sum(1)
    order = hashes.argsort(stable=True)
    is_new = (hashes[order] != jnp.roll(hashes[order], 1)).at[0].set(True)
    return jnp.zeros_like(is_new).at[order].set(is_new)


def _hashed(words: Array) -> Array:
    for factor in (0x9E3779B1, 0x85EBCA77):
        words = (words ^ (words >> 16)) * np.uint32(factor)
    return words ^ (words >> 16)
