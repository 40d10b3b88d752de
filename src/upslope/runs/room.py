"""Refusing, before anything is allocated, what would not fit in memory."""

import contextlib
import math
import os
from pathlib import Path

import jax

from upslope.core.errors import UpslopeError
from upslope.core.protocols import Agent

_REPLAY_SHARE = 0.8
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def replay_bytes(agent: Agent) -> int:
    """The size of one seed's replay."""
    leaves = jax.tree.leaves(jax.eval_shape(agent.init_replay))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)


def require_room(agent: Agent, seeds: int = 1, devices: int = 1) -> None:
    """Refuse a rollout or a replay that is too large. Each device holds the whole replay."""
    rows, memory = math.prod(agent.rollout_shape), machine_bytes()
    needed = 2 * rows * agent.spaces.observation.stored_bytes
    if needed > memory / 2 or rows >= 2**31:
        raise UpslopeError(
            f"A rollout of {rows:,} transitions needs {needed / 1e9:,.1f} GB for its observations, "
            "more than half of this machine's memory. Lower num_envs or rollout_steps."
        )
    copies = seeds * devices
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        memory, copies = limit, seeds
    needed = copies * replay_bytes(agent)
    if needed > _REPLAY_SHARE * memory:
        each = f" ({copies} copies, one per seed and device)" if copies > 1 else ""
        raise UpslopeError(
            f"Replay would need {needed / 1e9:,.1f} GB{each}, and at most {_REPLAY_SHARE:.0%} of "
            f"the {memory / 1e9:,.1f} GB of memory may go to it. Lower replay_capacity to about "
            f"{_REPLAY_SHARE * memory / needed:.2g} of its value."
        )


def machine_bytes() -> float:
    """The memory of the machine or of the container, or infinity where it cannot be told."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
