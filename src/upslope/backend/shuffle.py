"""A random permutation without a sort, which on CPU costs as much as several gradient steps."""

import jax
import jax.numpy as jnp
from jax import Array


def permutations(key: Array, count: int, size: int) -> Array:
    """`count` independent permutations of range(size), by swap-or-not (Hoang et al. 2012).

    Each round pairs every index with its mirror image about a random pivot, and a hash of the pair
    decides whether the two swap. Every round is a bijection, whatever the size.
    """
    rounds = 2 * size.bit_length() + 12
    words = jax.random.bits(key, (rounds, 2, count, 1), jnp.uint32)

    def swap_or_not(indices: Array, words: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = words
        mirror = jnp.where(pivot >= indices, pivot, pivot + size) - indices
        swap = _mix(jnp.maximum(indices, mirror) ^ salt) >> 31
        return jnp.where(swap == 1, mirror, indices), None

    start = jax.lax.broadcasted_iota(jnp.uint32, (count, size), 1)
    shuffled: Array = jax.lax.scan(swap_or_not, start, (words[:, 0] % size, words[:, 1]))[0]
    return shuffled.astype(jnp.int32)


def _mix(word: Array) -> Array:
    """Let every bit of a word affect its top bit, with MurmurHash3's finishing multipliers."""
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    mixed: Array = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return mixed
