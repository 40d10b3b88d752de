"""The collector for Python environments: a loop with one jitted call per step of the batch."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from upslope.core.flaws import Inspector, refuse_flaws
from upslope.core.keys import as_key
from upslope.core.protocols import Actor, Player
from upslope.core.rollout import Outcome, Rollout, View
from upslope.core.spaces import Tree
from upslope.envs.host import Episode, HostBatch, Ledger
from upslope.runners.runner import Abandoned, Measures

Act = Callable[[Any, View, int], tuple[Tree, Any, Any]]
"""From the carry, the view and the step's number in the rollout, to what `Actor.act` gives."""


def jit_act(actor: Actor) -> Any:
    """The program for one step, which `bound` turns into an `Act`."""

    def act(snapshot: Any, key: Array, carry: Any, view: View, t: Array) -> Any:
        step_key = jax.random.fold_in(as_key(key), t)
        action, carry, extras = actor.act(snapshot, carry, view, step_key, explore=True)
        # Every result costs microseconds per call, even an empty one.
        return action, carry if any(x.size for x in jax.tree.leaves(carry)) else None, extras

    return jax.jit(act)


def bound(program: Any, snapshot: Any, key: Array) -> Act:
    """Acting for one rollout, under a key in its raw form."""

    def act(carry: Any, view: View, t: int) -> tuple[Tree, Any, Any]:
        action, next_carry, extras = program(snapshot, key, carry, view, t)
        return action, carry if next_carry is None else next_carry, extras

    return act


def measures_of(episodes: list[Episode]) -> Measures:
    """One row for each number that describes them."""
    values: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        values["episode/return"].append(episode.total_reward)
        values["episode/length"].append(episode.length)
        for name, number in episode.info.items():
            values[f"info/{name}"].append(number)
    return {name: np.array([[len(x), np.mean(x), np.var(x)]]) for name, x in values.items()}


class Collected(NamedTuple):
    """A rollout, the episodes that ended during it, and the time spent acting."""

    rollout: Rollout
    episodes: list[Episode]
    act_seconds: float


class Collector:
    """Keeps a batch's open episodes between rollouts. `steps_before` counts earlier starts."""

    def __init__(
        self, agent: Player, batch: HostBatch, seed: int, steps_before: int = 0, first_copy: int = 0
    ) -> None:
        self._agent, self._first_copy = agent, first_copy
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
            refuse_flaws(self._inspector.in_view(self.view), self._steps, self._first_copy)
            started = time.perf_counter()
            action, self.carry, extras = act(self.carry, self.view, len(rows))
            action = space.map(_on_host, action)
            act_seconds += time.perf_counter() - started
            stepped = self._batch.step(space.to_env(action))
            self._steps += stepped.real
            if stepped.view.obs is not stepped.outcome.next_obs or stepped.infos:
                self._check(stepped.outcome)
            episodes += self._ledger.record(stepped)
            rows.append((self.view, action, extras, stepped.outcome))
            real.append(stepped.real)
            self.view = stepped.view
        # An outcome that was also the next view has been checked as that, except for the last.
        self._check(rows[-1][-1])
        stacked = jax.tree.map(lambda *leaves: _stack(leaves), *rows)
        if len(rows) > length:
            kept = np.argsort(~np.array(real), axis=0, kind="stable")[:length]
            stacked = jax.tree.map(lambda x: x[kept, np.arange(self._batch.size)], stacked)
            outcome = stacked[-1]
            outcome.truncated[-1] |= (self._steps > goal) & ~outcome.terminated[-1]
        return Collected(Rollout.of(stacked, first_carry), episodes, act_seconds)

    def _check(self, outcome: Outcome) -> None:
        refuse_flaws(self._inspector.in_outcome(outcome), self._steps, self._first_copy)


def _on_host(_: Any, array: Any) -> Any:
    return np.asarray(array)


def _stack(leaves: tuple[Any, ...]) -> Any:
    stacked = np.array(leaves if isinstance(leaves[0], np.ndarray) else [*map(np.asarray, leaves)])
    return stacked.astype(np.float32) if stacked.dtype == np.float64 else stacked
