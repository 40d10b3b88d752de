"""Full columns of a rollout, from environments that do not all make a transition at every step.

Each column takes whole episodes, so hidden states and traces stay true. A column that has run dry
takes the next episode of an environment that is ahead, so that no transition is dropped. An
environment gains a step for each reset of the others, and its backlog is shared out when its
episode ends.
"""

import itertools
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
    is_cut: bool = False
    """Whether its next row follows a cut, and so must count as the start of an episode."""


class Columns:
    """Gives rollouts of `length` rows, and keeps the transitions that are left over.

    If successive rollouts `are_joined`, as in a replay buffer, a cut shows in the first row too.
    Otherwise that row goes on from its own carry.
    """

    def __init__(self, size: int, length: int, *, are_joined: bool = True) -> None:
        self._length, self._are_joined = length, are_joined
        self._open = [_Episode(env) for env in range(size)]
        self._reading = list(self._open)
        self._waiting: dict[_Episode, None] = {}
        """The episodes that no column has begun, oldest first."""
        self._waiting_by_env: list[list[_Episode]] = [[] for _ in range(size)]
        self._columns: list[list[tuple[Row, int]]] = [[] for _ in range(size)]
        self._rows = 0

    @property
    def are_full(self) -> bool:
        return all(len(column) == self._length for column in self._columns)

    def holds(self, spare_rows: int = 0) -> bool:
        """Whether there are rows enough for a rollout, with so many to spare for each column."""
        return self._rows >= len(self._columns) * (self._length + spare_rows)

    def add(self, row: Row, real: Any, *, idle_has_crashed: bool = False) -> None:
        """Add a step, in which the environments that are not `real` made no transition."""
        step_result = row[3]
        ended = (step_result.terminated | step_result.truncated).tolist()
        for env, is_real in enumerate(np.broadcast_to(real, len(ended)).tolist()):
            if is_real:
                self._open[env].rows.append(row)
                self._open[env].last = row
                self._rows += 1
                if ended[env]:
                    self._end(env)
            elif idle_has_crashed:
                self.cut(env)

    def cut(self, env: int) -> None:
        """Truncate an environment's episode, if one is under way."""
        if last := self._open[env].last:
            last[3].truncated[env] = True
            self._end(env)

    def share_out(self, spare_rows: int) -> None:
        """Fill the columns by cutting episodes, once each could have so many rows to spare.

        Whole episodes cannot fill them if some streams fall silent while others go on and on.
        """
        if not self.holds(spare_rows):
            return
        while dry := [i for i, x in enumerate(self._columns) if len(x) < self._length]:
            if not any(episode.rows for episode in self._waiting):
                self._release(max(range(len(self._reading)), key=self._backlog))
            self._release(dry[0])
            self.fill()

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
        self._rows -= steps.size
        self.fill()
        return stacked, carry

    def fill(self) -> None:
        """Move the rows that have been added into the columns."""
        for index, column in enumerate(self._columns):
            while len(column) < self._length:
                episode = self._reading[index]
                if episode.rows:
                    column.append((episode.rows.popleft(), episode.env))
                    if episode.is_cut and (len(column) > 1 or self._are_joined):
                        column[-1][0][0].first[episode.env] = True
                    episode.is_cut = False
                elif episode.is_over and (following := self._next_for(index)):
                    self._reading[index] = following
                else:
                    break

    def _next_for(self, index: int) -> _Episode | None:
        """Take the oldest episode that has rows, from the column's own environment if possible."""
        waiting = itertools.chain(self._waiting_by_env[index], self._waiting)
        if episode := next((x for x in waiting if x.rows), None):
            del self._waiting[episode]
            self._waiting_by_env[episode.env].remove(episode)
        return episode

    def _wait(self, episode: _Episode) -> None:
        self._waiting[episode] = None
        self._waiting_by_env[episode.env].append(episode)

    def _end(self, env: int) -> None:
        self._open[env].is_over, self._open[env] = True, _Episode(env)
        self._wait(self._open[env])

    def _backlog(self, index: int) -> int:
        return len(self._reading[index].rows)

    def _release(self, index: int) -> None:
        """Leave the rest of a column's episode for any column to take."""
        episode, self._reading[index] = self._reading[index], _Episode(-1, is_over=True)
        if episode.rows or not episode.is_over:
            episode.is_cut = True
            self._wait(episode)
            for row, env in self._columns[index][-1:]:
                row[3].truncated[env] |= ~row[3].terminated[env]
