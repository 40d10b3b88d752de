"""The collector for Python environments: a loop with one jitted call per step of the batch."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from upslope.core.flaws import Inspector, refuse_flaws
from upslope.core.protocols import Agent
from upslope.core.rollout import Rollout, View
from upslope.core.spaces import Tree
from upslope.envs.host import Episode, HostBatch, Ledger
from upslope.runners.runner import Abandoned

Act = Callable[[Any, View, int], tuple[Tree, Any, Any]]
"""From the carry, the view and the step's number in the rollout, to what `Actor.act` gives."""


class Collected(NamedTuple):
    """A rollout, the episodes that ended during it, and the time spent acting."""

    rollout: Rollout
    episodes: list[Episode]
    act_seconds: float


class Collector:
    """Keeps a batch's open episodes between rollouts. `steps_before` counts earlier starts."""

    def __init__(self, agent: Agent, batch: HostBatch, seed: int, steps_before: int = 0) -> None:
        self._agent = agent
        self._batch = batch
        self._inspector = Inspector(agent.spaces)
        self._ledger = Ledger(batch.size)
        self._steps = np.full(batch.size, steps_before)
        self.view = batch.reset(seed)
        self.carry = agent.actor.init_carry(batch.size)

    def collect(self, act: Act, stopping: Callable[[], bool]) -> Collected:
        """Step until every copy has made T real transitions.

        Where copies spend steps on resets, those that are ahead make a few more; these count
        towards their episodes and are not learned from. The row before such a gap is marked as
        truncated, so that nothing joins it to the next rollout.
        """
        length = self._agent.rollout_shape[0]
        space = self._agent.spaces.action
        goal = self._steps + length
        first_carry = jax.device_get(self.carry)
        rows: list[Any] = []
        real, episodes = [], []
        act_seconds = 0.0
        while len(rows) < length or (self._steps < goal).any():
            if stopping():
                raise Abandoned
            refuse_flaws(self._inspector.in_view(self.view), self._steps)
            started = time.perf_counter()
            action, self.carry, extras = act(self.carry, self.view, len(rows))
            action = space.map(_on_host, action)
            act_seconds += time.perf_counter() - started
            stepped = self._batch.step(space.to_env(action))
            self._steps += stepped.real
            if stepped.view.obs is not stepped.outcome.next_obs or stepped.infos:
                refuse_flaws(self._inspector.in_outcome(stepped.outcome), self._steps)
            episodes += self._ledger.record(stepped)
            rows.append((self.view, action, extras, stepped.outcome))
            real.append(stepped.real)
            self.view = stepped.view
        # An outcome that was also the next view has been checked as that, except for the last.
        refuse_flaws(self._inspector.in_outcome(rows[-1][-1]), self._steps)
        stacked = jax.tree.map(lambda *leaves: _stack(leaves), *rows)
        if len(rows) > length:
            kept = np.argsort(~np.array(real), axis=0, kind="stable")[:length]
            stacked = jax.tree.map(lambda x: x[kept, np.arange(self._batch.size)], stacked)
            outcome = stacked[-1]
            outcome.truncated[-1] |= (self._steps > goal) & ~outcome.terminated[-1]
        return Collected(Rollout.of(stacked, first_carry), episodes, act_seconds)


def _on_host(_: Any, array: Any) -> Any:
    return np.asarray(array)


def _stack(leaves: tuple[Any, ...]) -> Any:
    stacked = np.array(leaves if isinstance(leaves[0], np.ndarray) else [*map(np.asarray, leaves)])
    return stacked.astype(np.float32) if stacked.dtype == np.float64 else stacked
