"""The states of several seeds as one stack on an accelerator, where it stays between chunks."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.runners.base import RunState


@dataclass(frozen=True, eq=False)
class _Slice:
    """One seed's part of a stacked replay buffer. It is copied only when read, as by a save."""

    stack: Array
    index: int

    def is_deleted(self) -> bool:
        return self.stack.is_deleted()

    def __jax_array__(self) -> Array:
        return self.stack[self.index]


class StackedSeeds:
    """Hands out each seed's state, and knows those states when they come back."""

    def __init__(self) -> None:
        self._states: Sequence[RunState] = ()
        self._stack: Any = None

    def stack(self, states: Sequence[RunState]) -> RunState:
        if len(states) == len(self._states) and all(map(operator.is_, states, self._states)):
            return RunState(*self._stack)
        return RunState(*jax.tree.map(lambda *x: jnp.stack(x), *(x.detached() for x in states)))

    def unstack(self, stack: RunState) -> Sequence[RunState]:
        """Each seed's state. All but the replay buffer comes to the host in one transfer."""
        fetched = jax.device_get(stack._replace(replay=None))
        self._states = [
            jax.tree.map(operator.itemgetter(i), fetched)._replace(
                replay=jax.tree.map(lambda x, i=i: _Slice(x, i), stack.replay)
            )
            for i in range(len(stack.root_key))
        ]
        self._stack = stack
        return self._states


def fits_stacked(replay: Any, seeds: int) -> bool:
    """Whether the device has room for the replay buffers, their stack and working memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    return bool(3 * seeds * sum(x.nbytes for x in jax.tree.leaves(replay)) < limit)
