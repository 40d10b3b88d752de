"""The host runner: Python steps the environments, and acting and learning are compiled."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from upslope.backend.jit import jit_lightly
from upslope.backend.programs import Executable, Program
from upslope.core.bundling import Bundling
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import usable_cores
from upslope.core.masks import MaskLayout
from upslope.core.prng import Stream, key_data, training_seed
from upslope.core.transitions import Rollout, StepResult, first_timestep
from upslope.envs.vector_env import EnvCall, VectorEnv, blank_info
from upslope.runners import base, collect_loop
from upslope.runners.base import Chunk, Keys, RunState, Schedules
from upslope.runners.collect_loop import Act, Collected, Collector
from upslope.runners.devices import Placement


class _Programs:
    """The jitted functions for one agent, kept so that each is traced once."""

    def __init__(self, agent: BuiltAgent) -> None:
        def start(*arguments: Any) -> RunState:
            return base.start_state(agent, *arguments)

        self.start = Program(jit_lightly(start), agent)
        self.learn = base.DonatingJit(functools.partial(base.learn, agent))
        self.act = Program(collect_loop.jit_act(agent.actor, agent.spaces), agent)
        self.act_key = Program(jit_lightly(_act_key))


def _act_key(root_key: Any, iteration: Any) -> Any:
    return jax.random.key_data(Keys.of(root_key, iteration).act)


class _Compiled(NamedTuple):
    act_key: Executable
    act: Executable
    learn: base.Donating


programs_for = functools.lru_cache(maxsize=16)(_Programs)


class HostRunner:
    """Seeds take turns at their own environments, and learn on other threads meanwhile."""

    longest_chunk, chunk_seconds = 1, base.CHUNK_SECONDS

    def __init__(
        self,
        agent: BuiltAgent,
        open_envs: Callable[[], VectorEnv],
        schedules: Schedules,
        placement: Placement,
    ) -> None:
        self._placement = placement
        self._agent = agent
        self._programs = programs_for(agent)
        self._open_envs = open_envs
        self._schedules = schedules
        self._collectors: list[Collector] = []
        self._compiled: _Compiled | None = None
        self._batches = contextlib.ExitStack()
        self._threads = self._batches.enter_context(ThreadPoolExecutor(usable_cores(), "upslope"))

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        arguments = key_data(seed, Stream.TRAINING), self._schedules, snapshot
        start = self._programs.start.compile(*arguments)
        if not (self._compiled or self._placement.moves_arrays):
            self._compiled = self._compile(start.shapes)  # Tracing needs only shapes.
        state: RunState = start(*arguments)
        return state

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        """Open and reset the environments. Learning compiles while the first rollout is made."""
        for seed, state in zip(seeds, states, strict=True):
            batch = self._batches.enter_context(contextlib.closing(self._open_envs()))
            iteration = int(state.iteration)
            collector = Collector(
                self._agent,
                batch,
                training_seed(seed, iteration, resumes),
                iteration * self._agent.rollout_shape[0],
            )
            self._collectors.append(collector)
        self._compiled = self._compiled or self._compile(states[0])
        self._compiled.act.wait()
        self._compiled.act_key.wait()

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Make one iteration of each seed whose count is 1."""
        jobs = (
            self._collect(state, collector, stopping)
            if count
            else functools.partial(Chunk, state, {}, {})
            for state, collector, count in zip(states, self._collectors, counts, strict=True)
        )
        if len(states) == 1 or self._placement.is_sharded:  # Two such programs could deadlock.
            yield from (job() for job in jobs)
            return
        begun: list[Future[Chunk]] = []
        try:
            for job in jobs:
                begun.append(self._threads.submit(job))  # noqa: PERF401
        finally:  # Whatever stops a rollout, the seeds before it have given up their states.
            wait(begun)
            yield from (future.result() for future in begun)

    def reschedule(self, schedules: Schedules) -> None:
        self._schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        return self._collectors[index].batch.call(request)

    def close(self) -> None:
        """Close the environments and their workers, and end the threads."""
        self._batches.close()

    def _for_acting(self, state: RunState) -> Any:
        return self._placement.for_acting(
            (self._agent.snapshot(state.agent), state.root_key, state.iteration)
        )

    def _acting(self, state: RunState) -> Act:
        assert self._compiled
        snapshot, *count = self._for_acting(state)
        key = self._compiled.act_key(*count)
        return collect_loop.bound(self._compiled.act, self._agent.spaces, snapshot, key)

    def _compile(self, state: RunState) -> _Compiled:
        agent, programs, (steps, size) = self._agent, self._programs, self._agent.rollout_shape
        obs = agent.spaces.observation.blank(size)
        mask = MaskLayout(agent.spaces.action).read(None, (size,))
        timestep, carry = first_timestep(obs, mask, np), agent.actor.init_carry(size)
        snapshot, *count = self._for_acting(state)
        bundled = timestep._replace(obs=Bundling(agent.spaces.observation).bundled(obs))
        act = programs.act.compile(snapshot, count[0], carry, bundled, 0)
        action, _, extras = act.shapes
        info = blank_info(agent.info_keys, size)
        result = StepResult(timestep.last_reward, timestep.first, timestep.first, obs, mask, info)
        rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype),
            (timestep, action, extras, result),
        )
        arguments = state, Rollout.of(rows, carry), self._schedules
        learn = self._placement.call(programs.learn.compile, *arguments)
        return _Compiled(programs.act_key.compile(*count), act, learn)

    def _collect(
        self, state: RunState, collector: Collector, stopping: Callable[[], bool]
    ) -> Callable[[], Chunk]:
        """Make a rollout, and give the job of learning from it."""
        started = time.perf_counter()
        collected = collector.collect(self._acting(state), stopping)
        return functools.partial(self._learn, state, collected, time.perf_counter() - started)

    def _learn(self, state: RunState, collected: Collected, collecting_seconds: float) -> Chunk:
        (rollout, _, act_seconds, _), arrived = collected, time.perf_counter()
        assert self._compiled
        self._compiled.learn.wait()
        started = time.perf_counter()
        state, metrics, _, finite = self._placement.call(
            self._compiled.learn, state, rollout, self._schedules
        )
        if not finite:
            raise base.divergence_error(int(state.iteration) * rollout.reward.size)
        measures = collected.measures | base.measures_in(metrics)
        seconds = {
            "env": collecting_seconds - act_seconds,
            "act": act_seconds,
            "learn": time.perf_counter() - started,
        }
        return Chunk(state, measures, seconds, started - arrived)
