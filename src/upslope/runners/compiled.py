"""The compiled runner: environment, acting and learning in one program."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit_lightly
from upslope.backend.programs import Program
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import usable_cores
from upslope.core.named_array import NamedArray
from upslope.core.prng import Stream, key_data
from upslope.envs.jax_vector import JaxVectorEnv, no_objects
from upslope.envs.vector_env import EnvCall
from upslope.runners import base, collect_scan
from upslope.runners.base import Chunk, Keys, RunState, Schedules
from upslope.runners.devices import Placement
from upslope.runners.profiling import Profiler
from upslope.runners.stacked_seeds import StackedSeeds, fits_stacked

_LONGEST_CHUNK = 256
_PROFILE_AFTER_SECONDS = 10.0
"""Timing the environment and the actor takes a program of its own, which a short run is spared."""


class _Result(NamedTuple):
    state: RunState
    measures: NamedArray
    """[quantity, 3] for one iteration; a chunk stacks them."""
    invalid: NamedArray
    finite: Array


class _Programs:
    """The jitted functions for one agent and environment, kept so that each is traced once."""

    def __init__(self, agent: BuiltAgent, env: JaxVectorEnv) -> None:
        self._agent, self._env = agent, env
        self.iterate = jax.jit(self._iteration)
        self.start = Program(jit_lightly(self._start), agent, env)
        chunk = functools.partial(self._chunk, self.iterate)
        self.chunk = base.DonatingJit(chunk, "chunk", agent, env)
        together = jax.jit(jax.vmap(self.iterate, in_axes=(0, None)))
        self.chunks = base.DonatingJit(functools.partial(self._chunk, together))
        self.profiler = Profiler(agent, env)

    def _start(self, root_key: Array, schedules: Schedules, snapshot: Any) -> RunState:
        state = base.start_state(self._agent, root_key, schedules, snapshot)
        key = jax.random.fold_in(Keys.of(root_key, state.iteration).init, 1 << 31)
        return state._replace(env_state=collect_scan.init_env_state(self._agent, self._env, key))

    def _iteration(self, state: RunState, schedules: Schedules) -> _Result:
        keys = Keys.of(state.root_key, state.iteration)
        snapshot = self._agent.snapshot(state.agent)
        env_state, rollout, episodes = collect_scan.collect(
            self._agent, self._env, snapshot, state.env_state, keys
        )
        state, metrics, _, finite = base.learn(self._agent, state, rollout, schedules)
        ended, invalid = (
            collect_scan.measures_of(episodes, rollout),
            collect_scan.find_invalid(self._agent.spaces, rollout),
        )
        measures = NamedArray(
            (*ended.labels, *metrics.labels), jnp.concatenate([ended.values, metrics.values])
        )
        return _Result(state._replace(env_state=env_state), measures, invalid, finite)

    def _chunk(self, step: Any, state: RunState, count: Array, schedules: Schedules) -> _Result:
        """Up to `count` iterations, stopping at a fault. The count is traced, so any will do.

        Stacked seeds stop together: under a `vmap`, the loop would copy its state at every turn.
        """
        shapes = step.eval_shape(state, schedules)
        rows = int(np.prod(self._agent.rollout_shape))

        def going(loop: tuple[Array, _Result]) -> Array:
            made, result = loop
            return (made < count) & result.finite.all() & jnp.all(result.invalid.values == rows)

        def iterate(loop: tuple[Array, _Result]) -> tuple[Array, _Result]:
            made, before = loop
            result = step(before.state, schedules)
            table = before.measures.values.at[made].set(result.measures.values)
            return made + 1, result._replace(measures=NamedArray(result.measures.labels, table))

        table = jnp.zeros((_LONGEST_CHUNK, *shapes.measures.values.shape), jnp.float32)
        clean = jnp.full(shapes.invalid.values.shape, rows, shapes.invalid.values.dtype)
        start = _Result(
            state,
            NamedArray(shapes.measures.labels, table),
            NamedArray(shapes.invalid.labels, clean),
            jnp.ones(shapes.finite.shape, bool),
        )
        result: _Result = jax.lax.while_loop(going, iterate, (jnp.int32(0), start))[1]
        return result


_programs = functools.lru_cache(maxsize=16)(_Programs)


class CompiledRunner:
    """Seeds share one program. On CPU they run in threads, so that each equals its solo run.

    On an accelerator they are one `vmap`, which is faster there but lets seeds drift by rounding.
    """

    longest_chunk, chunk_seconds = _LONGEST_CHUNK, base.CHUNK_SECONDS

    def __init__(
        self,
        agent: BuiltAgent,
        env: JaxVectorEnv,
        schedules: Schedules,
        placement: Placement,
        *,
        vmap: bool | None = None,
    ) -> None:
        self._agent = agent
        self._programs = _programs(agent, env)
        self._schedules = schedules
        self._placement = placement
        on_accelerator = jax.default_backend() != "cpu" and not placement.is_sharded
        self._vmap = on_accelerator if vmap is None else vmap
        self._stacked = StackedSeeds()
        self._chunk: base.Donating | None = None
        self._first: tuple[float, RunState] | None = None
        """When the first chunk began, and its state, which is still on one device."""
        # Two sharded programs at once could each wait for a device that the other holds.
        self._threads = ThreadPoolExecutor(1 if placement.is_sharded else usable_cores(), "upslope")

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        arguments = key_data(seed, Stream.TRAINING), self._schedules, snapshot
        start = self._programs.start.compile(*arguments)
        if not (self._chunk or self._vmap or self._placement.moves_arrays):
            self._compile(start.shapes)  # Tracing needs only shapes, so it need not wait.
        state: RunState = start(*arguments)
        return state

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        self._vmap &= len(states) > 1 and fits_stacked(states[0].replay, len(states))
        if self._vmap:
            self._run(states, [0] * len(states))
        else:
            (self._chunk or self._compile(states[0])).wait()

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Ignores `stopping`: a chunk is too short to be worth abandoning."""
        self._first = self._first or (time.monotonic(), states[0]._replace(replay=None))
        for (result, seconds), count in zip(self._run(states, counts), counts, strict=True):
            self._check(result)
            table = np.asarray(result.measures.values)[:count].astype(np.float64)
            measures = dict(zip(result.measures.labels, table.swapaxes(0, 1), strict=True))
            yield Chunk(result.state, measures, self._split(seconds, count, *self._first))

    def reschedule(self, schedules: Schedules) -> None:
        self._schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        raise no_objects(request)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, state: RunState) -> base.Donating:
        program, count = self._programs.chunk, np.zeros((), np.int32)
        chunk: base.Donating = self._placement.call(program.compile, state, count, self._schedules)
        self._chunk = chunk
        return chunk

    def _split(self, seconds: float, count: int, began: float, state: RunState) -> dict[str, float]:
        if time.monotonic() - began < _PROFILE_AFTER_SECONDS:
            return {base.UNSPLIT: seconds}
        self._programs.profiler.measure(state)
        return self._programs.profiler.split(seconds, count / self._placement.count)

    def _run(
        self, states: Sequence[RunState], counts: Sequence[int]
    ) -> list[tuple[_Result, float]]:
        chunk = self._chunk or self._programs.chunk
        if len(states) == 1:
            return [self._timed(chunk, states[0], counts[0])]
        if not self._vmap or len(set(counts)) > 1:
            run = functools.partial(self._timed, chunk)
            return list(self._threads.map(run, map(RunState.detached, states), counts))
        whole, seconds = self._timed(self._programs.chunks, self._stacked.stack(states), counts[0])
        measures, invalid, finite = jax.device_get(whole[1:])
        results = [
            _Result(
                state,
                NamedArray(measures.labels, measures.values[:, i]),
                NamedArray(invalid.labels, invalid.values[i]),
                finite[i],
            )
            for i, state in enumerate(self._stacked.unstack(whole.state))
        ]
        for result in results:  # One seed's fault has cut the others' chunks short.
            self._check(result)
        return [(result, seconds) for result in results]

    def _timed(self, program: Callable[..., Any], state: Any, count: Any) -> tuple[_Result, float]:
        started = time.perf_counter()
        result = self._placement.call(program, state, np.asarray(count, np.int32), self._schedules)
        result.finite.block_until_ready()
        return result, time.perf_counter() - started

    def _check(self, result: _Result) -> None:
        steps, num_envs = self._agent.rollout_shape
        steps_before = (int(result.state.iteration) - 1) * steps
        collect_scan.check_values(result.invalid, (steps, num_envs), steps_before)
        if not result.finite:
            raise base.divergence_error(int(result.state.iteration) * steps * num_envs)
