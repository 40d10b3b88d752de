"""A kind of JAX key that is cheap on CPU: Threefry-2x32 with 13 rounds (Salmon et al. 2011).

JAX's default is the same hash with 20 rounds, which on CPU it compiles as a loop at every use. That
costs about four times the compile time and several times the run time. JAX's Philox is as quick as
this, but in jax 0.10 it cannot be sharded.
"""

import math
from collections.abc import Sequence

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_BITS, _SPLIT, _FOLD = np.arange(3, dtype=np.uint32)  # Each use hashes counters of its own.


def threefry(key: Array, left: Array, right: Array, rounds: int = 13) -> tuple[Array, Array]:
    """Two random words for each pair of counter words, under a key of two words."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = left + schedule[0], right + schedule[1]
    for number in range(rounds):
        turn = _ROTATIONS[number % 8]
        left = left + right
        right = ((right << turn) | (right >> (32 - turn))) ^ left
        if number % 4 == 3:
            injection = number // 4 + 1
            left = left + schedule[injection % 3]
            right = right + schedule[(injection + 1) % 3] + np.uint32(injection)
    return left, right


@jax.jit  # Traced once for each shape.
def _hash(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Without the barrier XLA fuses chains of hashes, on which LLVM can take exponential time."""
    return threefry(jax.lax.optimization_barrier(key), left, right)


def _counters(shape: Sequence[int]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _random_bits(key: Array, width: int, shape: Sequence[int]) -> Array:
    left, right = _hash(key, _counters(shape), _BITS)
    wide = left.astype(jnp.uint64) << 32 | right if width == 64 else left
    return jnp.asarray(wide).astype(f"uint{width}")


THREEFRY_13 = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([jnp.uint32(0), seed.astype(jnp.uint32)]),
    split=lambda key, shape: jnp.stack(_hash(key, _counters(shape), _SPLIT), axis=-1),
    random_bits=_random_bits,
    fold_in=lambda key, data: jnp.stack(_hash(key, jnp.asarray(data, jnp.uint32), _FOLD)),
    name="upslope_threefry2x32_13",
    tag="fry13",
)
