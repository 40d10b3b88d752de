"""Catch, the memory chain and deep sea from bsuite (Osband et al. 2020), with their scores."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from upslope.config.convert import convert
from upslope.core.errors import UpslopeError
from upslope.envs.jax_env import JaxEnv

__all__ = ["MEMORY_LENGTHS", "catch_score", "memory_score"]

MEMORY_LENGTHS = (*range(1, 11), 12, 14, 17, 20, 25, *range(30, 101, 10))
"""The settings of the `memory_len` experiment."""

History = Iterable[Mapping[str, Any]]


class CatchState(NamedTuple):
    ball_row: Any
    ball_column: Any
    paddle: Any


class Catch(JaxEnv):
    """Move a paddle under a falling ball: 1 for a catch and -1 for a miss."""

    action_space = Discrete(3)

    def __init__(self, rows: int = 10, columns: int = 5) -> None:
        self._rows, self._columns = _size(rows, "rows", 2), _size(columns, "columns", 1)
        self.observation_space = Box(0, 1, (self._rows, self._columns))

    def reset(self, key: Array) -> tuple[CatchState, Array, dict[str, Any]]:
        """Drop the ball from a random column."""
        state = CatchState(0, jax.random.randint(key, (), 0, self._columns), self._columns // 2)
        return state, self._board(state), {}

    def step(
        self, key: Array, state: CatchState, action: Array
    ) -> tuple[CatchState, Array, Array, Array, bool, dict[str, Any]]:
        """Move left, stay or move right."""
        paddle = jnp.clip(state.paddle + action - 1, 0, self._columns - 1)
        state = CatchState(state.ball_row + 1, state.ball_column, paddle)
        landed = state.ball_row == self._rows - 1
        reward = landed * jnp.where(paddle == state.ball_column, 1.0, -1.0)
        return state, self._board(state), reward, landed, False, {}

    def _board(self, state: CatchState) -> Array:
        row, column = jnp.indices((self._rows, self._columns))
        ball = (row == state.ball_row) & (column == state.ball_column)
        return jnp.asarray(ball | ((row == self._rows - 1) & (column == state.paddle)), jnp.float32)


class ChainState(NamedTuple):
    """The steps taken, the bits shown at the start, and which of them is asked for."""

    time: Any
    bits: Array
    query: Array


class MemoryChain(JaxEnv):
    """Show some bits, wait `length` steps, and pay 1 or -1 for naming the one asked for.

    As in bsuite, a step shows the time from before it. So the bits show twice, and an episode has
    `length + 1` actions.
    """

    action_space = Discrete(2)

    def __init__(self, length: int = 10, bits: int = 1) -> None:
        self._length, self._bits = _size(length, "length", 1), _size(bits, "bits", 1)
        self.observation_space = Box(-1, self._bits, (1, 2 + self._bits))

    def reset(self, key: Array) -> tuple[ChainState, Array, dict[str, Any]]:
        bits_key, query_key = jax.random.split(key)
        bits = jax.random.bernoulli(bits_key, shape=(self._bits,)).astype(jnp.int32)
        state = ChainState(0, bits, jax.random.randint(query_key, (), 0, self._bits))
        return state, self._observe(state), {}

    def step(
        self, key: Array, state: ChainState, action: Array
    ) -> tuple[ChainState, Array, Array, Array, bool, dict[str, Any]]:
        """Only the last action counts."""
        asked = state.time == self._length
        reward = asked * jnp.where(action == state.bits[state.query], 1.0, -1.0)
        return state._replace(time=state.time + 1), self._observe(state), reward, asked, False, {}

    def _observe(self, state: ChainState) -> Array:
        query = jnp.where(state.time == self._length - 1, state.query, 0)
        cue = jnp.where(state.time == 0, 2 * state.bits - 1, 0)
        return jnp.concatenate([jnp.array([1 - state.time / self._length, query]), cue])[None]


class DeepSea(JaxEnv):
    """Descend a grid, one row a step. Going right costs a little, and only all the way pays 1.

    Which action goes right differs from cell to cell, as `mapping_seed` decides.
    """

    action_space = Discrete(2)

    def __init__(self, size: int = 10, mapping_seed: int = 0) -> None:
        self._size = _size(size, "size", 1)
        self.observation_space = Box(0, 1, (self._size, self._size))
        generator = np.random.default_rng(_size(mapping_seed, "mapping_seed", 0))
        self._right = generator.integers(2, size=(self._size, self._size), dtype=np.int32)

    def reset(self, key: Array) -> tuple[Array, Array, dict[str, Any]]:
        """Start at the top left. The state is the row and the column."""
        state = jnp.zeros(2, jnp.int32)
        return state, self._grid(state), {}

    def step(
        self, key: Array, state: Array, action: Array
    ) -> tuple[Array, Array, Array, Array, bool, dict[str, Any]]:
        """The last observation is all zeros."""
        row, column = state
        is_right = action == jnp.asarray(self._right)[row, column]
        reward = is_right * ((column == self._size - 1) - 0.01 / self._size)
        state = jnp.stack([row + 1, jnp.clip(column + 2 * is_right - 1, 0, self._size - 1)])
        return state, self._grid(state), reward, row + 1 == self._size, False, {}

    def _grid(self, state: Array) -> Array:
        row, column = jnp.indices((self._size, self._size))
        return jnp.asarray((row == state[0]) & (column == state[1]), jnp.float32)


TASKS: dict[str, type[JaxEnv]] = {
    "Catch-v0": Catch,
    "DeepSea-v0": DeepSea,
    "MemoryChain-v0": MemoryChain,
}


def catch_score(history: History) -> float:
    """1 minus the mean regret per episode over 1.6, from 0 to 1, over the whole of training.

    `history` is `run.history`, with any number of seeds.
    """
    return float(np.clip(1 - (1 - _mean_return(history)) / 1.6, 0, 1))


def memory_score(histories: Iterable[History]) -> float:
    """The share of settings whose error rate over the whole of training is below 0.375.

    `histories` holds one `run.history` for each setting.
    """
    return float(np.mean([(1 - _mean_return(history)) / 2 < 0.375 for history in histories]))


def _mean_return(history: History) -> float:
    rows = [
        (row["episode/return"], row["episode/count"]) for row in history if row["episode/count"]
    ]
    if not rows:
        raise UpslopeError("No episode ended in this history, so it has no score.")
    returns, counts = zip(*rows, strict=True)
    return float(np.average(returns, weights=counts))


def _size(value: Any, name: str, minimum: int) -> int:
    size: int = convert(value, int, name)
    if not minimum <= size <= 10_000:
        raise UpslopeError(f"{name} must be from {minimum} to 10,000, not {size}.")
    return size
