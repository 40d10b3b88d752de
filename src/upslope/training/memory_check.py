"""Checking that a run fits in memory, before anything is allocated."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import usable_bytes
from upslope.core.masks import MaskLayout
from upslope.core.prng import as_key

_MOST_SHARE = 0.8
_ROLLOUT_COPIES = 8
"""Observations and successors, as rows, stacked, on the device, and normalized or shuffled."""
_STATE_COPIES = 3
"""The state before and after an update, and gradients and steps between them."""


def replay_bytes(agent: BuiltAgent) -> int:
    """The size of one seed's replay buffer."""
    return _bytes_of(jax.eval_shape(agent.init_replay))


def check_memory(
    agent: BuiltAgent, hyperparameters: dict[str, Linear], seeds: int = 1, devices: int = 1
) -> None:
    """Raise if a rollout, the networks or the replay buffer (both on each device) won't fit."""
    rows, memory = math.prod(agent.rollout_shape), usable_bytes()
    row_bytes = agent.spaces.observation.stored_bytes + MaskLayout(agent.spaces.action).size
    needed = _ROLLOUT_COPIES * rows * row_bytes
    if needed > _MOST_SHARE * memory or rows >= 2**31:
        raise UpslopeError(
            f"A rollout of {rows:,} transitions needs about {needed / 1e9:,.1f} GB, "
            f"{_limit(memory)}. Lower num_envs or rollout_steps."
        )
    copies = seeds * devices
    each = f" ({copies} copies, one per seed and device)" if copies > 1 else ""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        memory, copies, needed = limit, seeds, 0
    starts: Any = {name: np.float32(line.start) for name, line in hyperparameters.items()}
    state = _bytes_of(jax.eval_shape(lambda: agent.init(as_key(np.zeros(2, np.uint32)), starts)))
    needed += (copies + _STATE_COPIES - 1) * state
    if needed > _MOST_SHARE * memory:
        raise UpslopeError(
            f"Training these networks needs about {needed / 1e9:,.1f} GB{each}, {_limit(memory)}. "
            "Lower hidden, or the size of the observations or the actions."
        )
    room, needed = _MOST_SHARE * memory - needed, copies * replay_bytes(agent)
    if needed > room:
        raise UpslopeError(
            f"Replay would need {needed / 1e9:,.1f} GB{each}, {_limit(memory)}. Lower "
            f"replay_capacity to about {room / needed:.2g} of its value."
        )


@contextlib.contextmanager
def out_of_memory_errors() -> Iterator[None]:
    """Turn a failed allocation, which no estimate foresaw, into an `UpslopeError`."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        raise UpslopeError(
            f"The run ran out of memory ({error!s:.200}). Lower hidden, num_envs, rollout_steps or "
            "the size of the batches."
        ) from error


def _limit(memory: float) -> str:
    return f"and a run may take {_MOST_SHARE:.0%} of the {memory / 1e9:,.1f} GB of memory"


def _bytes_of(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
