"""The offline runner: updates on stored data, with no environment."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import usable_cores
from upslope.core.prng import Stream, key_data
from upslope.envs.vector_env import EnvCall
from upslope.runners import base
from upslope.runners.base import Chunk, RunState, Schedules
from upslope.runners.devices import Placement


class OfflineRunner:
    """Seeds share one program, and run it in threads."""

    longest_chunk, chunk_seconds = 1, base.CHUNK_SECONDS

    def __init__(self, agent: BuiltAgent, schedules: Schedules, placement: Placement) -> None:
        self._agent, self._schedules, self._placement = agent, schedules, placement
        self._start = jit(functools.partial(base.start_state, agent))
        self._learn = base.DonatingJit(functools.partial(base.learn, agent))
        self._learning: Callable[..., Any] = self._learn
        self._threads = ThreadPoolExecutor(1 if placement.is_sharded else usable_cores(), "upslope")

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        state: RunState = self._start(key_data(seed, Stream.TRAINING), self._schedules, snapshot)
        return state

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        learn = self._placement.call(self._learn.compile, states[0], None, self._schedules)
        learn.wait()
        self._learning = learn

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Make one iteration of each seed whose count is 1."""
        return (map if len(states) == 1 else self._threads.map)(self.iterate, states, counts)

    def iterate(self, state: RunState, count: int = 1) -> Chunk:
        if not count:
            return Chunk(state, {}, {})
        started = time.perf_counter()
        learned = self._placement.call(self._learning, state, None, self._schedules)
        state, metrics, _, finite = learned
        if not finite:
            raise base.divergence_error(int(state.iteration) * self._agent.rollout_shape[0])
        return Chunk(state, base.measures_in(metrics), {"learn": time.perf_counter() - started})

    def reschedule(self, schedules: Schedules) -> None:
        self._schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        raise UpslopeError("A run on data alone has no training environments to reach.")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
