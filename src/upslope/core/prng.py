"""Random streams, all derived from one seed."""

from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from upslope.backend.threefry import THREEFRY_13


class Stream(IntEnum):
    """The independent uses of a seed."""

    TRAINING = 0
    ENVIRONMENTS = 1
    EVALUATION = 2
    SAMPLING = 3


def key_data(seed: int, stream: Stream, *counts: int) -> NDArray[np.uint32]:
    """The raw form of a key, made without touching a device."""
    words = np.random.SeedSequence(seed, spawn_key=(stream, *counts)).generate_state(2)
    return words.astype(np.uint32)


def as_key(data: Any) -> Array:
    """The PRNG key whose raw data is `data`."""
    key: Array = jax.random.wrap_key_data(data, impl=THREEFRY_13)
    return key


def env_seed(seed: int, stream: Stream, *counts: int) -> int:
    """The seed of environment 0; environment i adds i. Hashing keeps neighbouring runs apart."""
    return int(key_data(seed, stream, *counts)[0]) >> 2


def training_seed(seed: int, iteration: int, resumes: int, replacements: int = 0) -> int:
    """`env_seed` for environments that start at an iteration. No two starts share episodes."""
    later = (replacements, resumes) if replacements or resumes else ()
    return env_seed(seed, Stream.ENVIRONMENTS, iteration, *later)


def standard_keys(key: Array, count: int) -> Array:
    """Keys of JAX's default kind, for users' code: `jax.random.poisson` takes no other."""
    words = jax.random.bits(key, (count, 2), np.uint32)
    keys: Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return keys
