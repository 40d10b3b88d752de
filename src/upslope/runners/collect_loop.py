"""The collector for Python environments: a loop with one jitted call per step of the batch."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from upslope.backend.jit import jit
from upslope.core.bundling import Bundling
from upslope.core.interfaces import Actor, RolloutSpec
from upslope.core.leaf import Tree
from upslope.core.prng import as_key
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep
from upslope.core.validation import Validator, check_values
from upslope.envs.vector_env import Episode, EpisodeStatistics, VectorEnv
from upslope.runners.base import RESTARTS, Abandoned, Measures
from upslope.runners.columns import Columns, Row

_LOG = logging.getLogger("upslope")

Act = Callable[[Any, TimeStep, int], tuple[Tree, Any, Any]]
"""From the carry, the timestep and its index in the rollout, to what `Actor.act` gives."""


def jit_act(actor: Actor, spaces: Spaces) -> Any:
    """The program for one step, which `bound` turns into an `Act`."""
    bundling = Bundling(spaces.observation)

    def act(snapshot: Any, key: Array, carry: Any, timestep: TimeStep, t: Array) -> Any:
        step_key = jax.random.fold_in(as_key(key), t)
        timestep = timestep._replace(obs=bundling.apart(timestep.obs))
        action, carry, extras = actor.act(snapshot, carry, timestep, step_key, explore=True)
        # Every result costs microseconds per call, even an empty one.
        return action, carry if any(x.size for x in jax.tree.leaves(carry)) else None, extras

    return jit(act)


def bound(program: Any, spaces: Spaces, snapshot: Any, key: Array) -> Act:
    """Acting for one rollout, under a key in its raw form."""
    bundling = Bundling(spaces.observation)

    def act(carry: Any, timestep: TimeStep, t: int) -> tuple[Tree, Any, Any]:
        bundled = TimeStep(bundling.bundled(timestep.obs), *timestep[1:])
        action, next_carry, extras = program(snapshot, key, carry, bundled, t)
        return action, carry if next_carry is None else next_carry, extras

    return act


class Collected(NamedTuple):
    """A rollout, the episodes that ended during it, and the time spent acting."""

    rollout: Rollout
    episodes: list[Episode]
    act_seconds: float
    restarts: int

    @property
    def measures(self) -> Measures:
        """One row for each number that describes the episodes."""
        values: dict[str, list[float]] = defaultdict(list)
        for episode in self.episodes:
            values["episode/return"].append(episode.total_reward)
            values["episode/length"].append(episode.length)
            for name, number in episode.info.items():
                values[f"info/{name}"].append(number)
        values |= {RESTARTS: [1.0] * self.restarts} if self.restarts else {}
        return {name: np.array([[len(x), np.mean(x), np.var(x)]]) for name, x in values.items()}


class Collector:
    """Keeps a batch's open episodes between rollouts. `steps_before` counts earlier starts."""

    def __init__(
        self,
        agent: RolloutSpec,
        batch: VectorEnv,
        seed: int,
        steps_before: int = 0,
        first_index: int = 0,
    ) -> None:
        self._agent, self._first_index = agent, first_index
        self.batch = batch
        self._validator = Validator(agent.spaces)
        self._episode_statistics = EpisodeStatistics(batch.size)
        self._steps = np.full(batch.size, steps_before)
        self._columns: Columns | None = None
        """Needed from the first step at which some environment makes no transition."""
        self.timestep = batch.reset(seed)
        self.carry = agent.actor.init_carry(batch.size)

    def collect(self, act: Act, stopping: Callable[[], bool]) -> Collected:
        """Step until there are T real transitions for each environment."""
        length = self._agent.rollout_shape[0]
        space, info_keys = self._agent.spaces.action, self._agent.info_keys
        rows: list[Row] = []
        episodes, act_seconds, restarts = [], 0.0, 0
        while not (self._columns.are_full if self._columns else len(rows) == length):
            if stopping():
                raise Abandoned
            check_values(self._validator.in_timestep(self.timestep), self._steps, self._first_index)
            started, carry = time.perf_counter(), self.carry
            action, self.carry, extras = act(carry, self.timestep, len(rows))
            action = space.map(_on_host, action)
            act_seconds += time.perf_counter() - started
            stepped = self.batch.step(space.to_env(action), info_keys)
            self._steps += stepped.real
            if stepped.timestep.obs is not stepped.step_result.next_obs or stepped.infos:
                self._check(stepped.step_result)
            episodes += self._episode_statistics.record(stepped)
            for crash in stepped.crashes:
                restarts += 1
                _LOG.info("Restarted after a crash. %s", crash)
            if stepped.real is not True and not self._columns and not np.all(stepped.real):
                self._columns = Columns(self.batch.size, length)
                for row in rows:
                    self._columns.add(row, True)
                    self._columns.fill()
            rows.append((self.timestep, action, extras, stepped.step_result, carry))
            if self._columns:
                self._columns.add(rows[-1], stepped.real, idle_has_crashed=True)
                self._columns.fill()
            self.timestep = stepped.timestep
        if rows:  # Earlier results were checked above, or as the next timestep.
            self._check(rows[-1][3])
        if self._columns:
            stacked, carry = self._columns.take()
        else:
            stacked = jax.tree.map(lambda *leaves: _stack(leaves), *(row[:4] for row in rows))
            carry = jax.device_get(rows[0][4])
        rollout = Rollout.of(jax.tree.map(_narrowed, stacked), carry)
        return Collected(rollout, episodes, act_seconds, restarts)

    def _check(self, step_result: StepResult) -> None:
        check_values(self._validator.in_step_result(step_result), self._steps, self._first_index)


def _on_host(_: Any, array: Any) -> Any:
    return np.asarray(array)


def _stack(leaves: tuple[Any, ...]) -> Any:
    return np.array(leaves if isinstance(leaves[0], np.ndarray) else [*map(np.asarray, leaves)])


def _narrowed(array: Any) -> Any:
    return array.astype(np.float32) if array.dtype == np.float64 else array
