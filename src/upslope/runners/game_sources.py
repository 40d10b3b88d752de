"""Where a game's joint steps come from: a Python loop, or a compiled `scan`."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from upslope.backend.jit import jit
from upslope.core.interfaces import Actor, JointSpec
from upslope.core.prng import training_seed
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.envs.spec import EnvSpec
from upslope.envs.vector_env import EnvCall
from upslope.runners import collect_loop
from upslope.runners.base import Keys, Measures, RunState
from upslope.runners.collect_scan import ScanCollector
from upslope.runners.devices import Placement

_MOST_PART_STEPS = 16

Play = Callable[[int], tuple[Rollout, Measures, float]]
"""From a part's number within an iteration to its steps, its episodes and the seconds of acting."""


class Source(Protocol):
    """One seed's games."""

    def player(self, state: RunState, stopping: Callable[[], bool]) -> Play:
        """Play for one iteration, with the weights of this state."""

    def call(self, request: EnvCall) -> list[Any]:
        """Apply a request to each game."""


OpenSource = Callable[[contextlib.ExitStack, int], Callable[[int, int, int], Source]]
"""`(exit_stack, number_of_seeds)` gives a function `(seed, iteration, resumes) -> Source`."""


@dataclass(frozen=True)
class Part:
    """The joint agent as a collector sees it, with short rollouts that are called parts.

    Play stops only after a whole part. Steps that a team does not need yet go to a later rollout.
    """

    agent: JointSpec
    info_keys = ()

    @property
    def actor(self) -> Actor:
        return self.agent.actor

    @property
    def spaces(self) -> Spaces:
        return self.agent.spaces

    @property
    def rollout_shape(self) -> tuple[int, int]:
        length = min(team.rollout_shape[0] for team in self.agent.teams.values())
        steps = max(x for x in range(1, _MOST_PART_STEPS + 1) if length % x == 0)
        return steps, self.agent.rollout_shape[1]

    def snapshot(self, state: Any) -> Any:
        return self.agent.snapshot(state)


def local_sources(agent: JointSpec, env_spec: EnvSpec, workers: int, restarts: int) -> OpenSource:
    part = Part(agent)
    open_batch = functools.partial(
        env_spec.open, part.rollout_shape[1], workers=workers, restarts=restarts
    )

    def opener(stack: contextlib.ExitStack, _: int) -> Callable[[int, int, int], Source]:
        def source(seed: int, iteration: int, resumes: int) -> Source:
            seed = training_seed(seed, iteration, resumes)
            if env_spec.compiled:
                return _ScanSource(part, ScanCollector(part, env_spec.compiled, seed, 0, 0))
            batch = stack.enter_context(contextlib.closing(open_batch()))
            return _LoopSource(part, collect_loop.Collector(part, batch, seed))

        return source

    return opener


_jit_act = functools.lru_cache(maxsize=16)(collect_loop.jit_act)


@functools.cache
def _jit_keys() -> Any:
    """Made at its first use, since `jit` starts JAX's backend."""
    return jit(_raw_keys)


def _raw_keys(root_key: Any, iteration: Any, part: Any) -> tuple[Any, Keys]:
    """The iteration's key for acting, and the keys of one of its parts."""
    keys = Keys.of(root_key, iteration)
    own = (jax.random.key_data(jax.random.fold_in(key, part)) for key in keys)
    return jax.random.key_data(keys.act), Keys(*own)


class _LoopSource:
    def __init__(self, part: Part, collector: collect_loop.Collector) -> None:
        self._part, self._collector, self.call = part, collector, collector.batch.call

    def player(self, state: RunState, stopping: Callable[[], bool]) -> Play:
        snapshot, *count = Placement().for_acting(
            (self._part.snapshot(state.agent), state.root_key, state.iteration)
        )
        key, length = _jit_keys()(*count, 0)[0], self._part.rollout_shape[0]
        spaces = self._part.spaces
        act = collect_loop.bound(_jit_act(self._part.actor, spaces), spaces, snapshot, key)

        def play(part: int) -> tuple[Rollout, Measures, float]:
            def later(carry: Any, timestep: Any, t: int) -> Any:
                return act(carry, timestep, part * length + t)

            collected = self._collector.collect(later, stopping)
            return collected.rollout, collected.measures, collected.act_seconds

        return play


class _ScanSource:
    def __init__(self, part: Part, collector: ScanCollector) -> None:
        self._part, self._collector, self.call = part, collector, collector.call

    def player(self, state: RunState, stopping: Callable[[], bool]) -> Play:
        """One program steps and acts, and its time counts as acting."""
        snapshot = self._part.snapshot(state.agent)

        def play(part: int) -> tuple[Rollout, Measures, float]:
            started = time.perf_counter()
            _, keys = _jit_keys()(state.root_key, state.iteration, part)
            rollout, measures = self._collector.collect(snapshot, keys)
            return jax.tree.map(np.asarray, rollout), measures, time.perf_counter() - started

        return play
