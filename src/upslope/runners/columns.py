"""Full columns of a rollout, from environments that do not all make a transition at every step.

Each column takes whole episodes, so hidden states and traces stay true. A column that has run dry
takes the next episode of an environment that is ahead, so that no transition is dropped. One gains
a step for each reset of the others, and its backlog is shared out when its episode ends.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

Row = tuple[Any, ...]
"""One step of the batch: the timestep, action, extras, step result, and the carry before."""


@dataclass(eq=False)
class _Episode:
    env: int
    rows: deque[Row] = field(default_factory=deque)
    """The rows that no column has taken yet."""
    last: Row | None = None
    is_over: bool = False


class Columns:
    """Gives rollouts of `length` rows, and keeps the transitions that are left over."""

    def __init__(self, size: int, length: int) -> None:
        self._length = length
        self._open = [_Episode(env) for env in range(size)]
        self._reading = list(self._open)
        self._waiting: list[_Episode] = []
        self._columns: list[list[tuple[Row, int]]] = [[] for _ in range(size)]

    @property
    def are_full(self) -> bool:
        return all(len(column) == self._length for column in self._columns)

    def add(self, row: Row, real: Any) -> None:
        """Add a step. An environment that made no transition in mid-episode has crashed."""
        step_result = row[3]
        ended = step_result.terminated | step_result.truncated
        for env, is_real in enumerate(np.broadcast_to(real, ended.shape)):
            episode = self._open[env]
            if is_real:
                episode.rows.append(row)
                episode.last = row
            elif episode.last:
                episode.last[3].truncated[env] = True
            if ended[env] or (episode.last and not is_real):
                episode.is_over, self._open[env] = True, _Episode(env)
                self._waiting.append(self._open[env])
        self._fill()

    def take(self) -> tuple[Any, Any]:
        """The rollout's rows, and the carry before each column's first."""
        rows = {id(row): row for column in self._columns for row, _ in column}
        places = {key: place for place, key in enumerate(rows)}
        steps = np.array([[places[id(row)] for row, _ in x] for x in self._columns]).T
        envs = np.array([[env for _, env in x] for x in self._columns]).T
        stacked = jax.tree.map(
            lambda *x: np.array([*map(np.asarray, x)])[steps, envs],
            *(row[:4] for row in rows.values()),
        )
        carry = jax.tree.map(
            lambda *x: np.array([np.asarray(y)[i] for y, i in zip(x, envs[0], strict=True)]),
            *(column[0][0][4] for column in self._columns),
        )
        self._columns = [[] for _ in self._columns]
        self._fill()
        return stacked, carry

    def _fill(self) -> None:
        for index, column in enumerate(self._columns):
            while len(column) < self._length:
                episode = self._reading[index]
                if episode.rows:
                    column.append((episode.rows.popleft(), episode.env))
                elif episode.is_over and (ready := [x for x in self._waiting if x.rows]):
                    self._reading[index] = next((x for x in ready if x.env == index), ready[0])
                    self._waiting.remove(self._reading[index])
                else:
                    break
