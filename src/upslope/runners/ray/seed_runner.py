"""The runner whose workers each run whole seeds, as one process would."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from upslope.envs.vector_env import EnvCall
from upslope.runners.base import Chunk, Measures, Runner, RunState, Schedules, joined
from upslope.runners.ray.actor_pool import ActorPool, cores_for, shared
from upslope.runners.ray.session import connected


class _Request(NamedTuple):
    seed: int
    iterations: int
    schedules: Schedules | None
    """New schedules, or `None` to keep those that the worker began with."""


class _Reply(NamedTuple):
    seed: int
    leaves: list[Any]
    """The state's leaves. Its structure may hold the user's classes, so each side has its own."""
    measures: Measures
    seconds: dict[str, float]


class SeedsRunner:
    """A seed's whole state goes out and comes back with each chunk, so no worker can lose it."""

    longest_chunk = 2**30
    chunk_seconds = 30.0  # The replay buffer is sent too.

    def __init__(
        self, make_runner: Callable[[], Runner], local: Runner, address: str, workers: int
    ) -> None:
        self._make_runner, self._address, self._workers = make_runner, address, workers
        self.start = local.start
        self._seeds: Sequence[int] = ()
        self._schedules: Schedules | None = None
        self._opened = contextlib.ExitStack()
        self._opened.callback(local.close)

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        """Start the workers, and have them compile."""
        variables = self._opened.enter_context(connected(self._address))
        job = functools.partial(_SeedWorker, self._make_runner, resumes)
        self._actor_pool = ActorPool(job, self._workers, cores_for(self._workers), variables)
        self._opened.callback(self._actor_pool.close)
        self._seeds = seeds
        list(self.advance(states, [0] * len(states), lambda: False))

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        for index, (seed, state, count) in enumerate(zip(self._seeds, states, counts, strict=True)):
            leaves = shared(jax.device_get(jax.tree.leaves(state)))
            self._actor_pool.send(
                index % self._workers, leaves, _Request(seed, count, self._schedules)
            )
        replies: dict[int, _Reply] = {}
        for seed, state in zip(self._seeds, states, strict=True):
            while seed not in replies:
                replies |= {reply.seed: reply for _, reply in self._actor_pool.receive(stopping)}
            _, leaves, measures, seconds = replies.pop(seed)
            yield Chunk(_filled(jax.tree.structure(state), leaves), measures, seconds)

    def reschedule(self, schedules: Schedules) -> None:
        self._schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        return self._actor_pool.call(index % self._workers, (self._seeds[index], request))

    def close(self) -> None:
        """End the workers, and any Ray that was started for them."""
        self._opened.close()


class _SeedWorker:
    """A worker's job. It keeps each seed's runner, and so its open episodes."""

    def __init__(
        self, make_runner: Callable[[], Runner], resumes: int, worker: int, generation: int
    ) -> None:
        self._make_runner, self._resumes = make_runner, resumes + generation
        self._early: list[tuple[int, EnvCall]] = []
        """A replacement is sent its requests before it has any environments."""
        self._runners: dict[int, Runner] = {}
        self._structure: Any = None

    def answer(self, leaves: list[Any], request: _Request) -> _Reply:
        seed, left, schedules = request
        if is_new := seed not in self._runners:
            self._runners[seed] = self._make_runner()
        runner = self._runners[seed]
        if schedules:
            runner.reschedule(schedules)
        self._structure = self._structure or jax.tree.structure(runner.start(seed, None))
        state, measures = _filled(self._structure, leaves), list[Measures]()
        seconds: dict[str, float] = {}
        if is_new:
            runner.prepare([seed], [state], self._resumes)
            for call in (call for other, call in self._early if other == seed):
                runner.call(0, call)
        while left:
            count = min(left, runner.longest_chunk)
            (chunk,) = runner.advance([state], [count], lambda: False)
            state, left = chunk.state, left - count
            measures.append(chunk.measures)
            seconds = {name: seconds.get(name, 0) + x for name, x in chunk.seconds.items()}
        return _Reply(seed, jax.device_get(jax.tree.leaves(state)), joined(measures), seconds)

    def call(self, request: tuple[int, EnvCall]) -> list[Any]:
        if request[0] in self._runners:
            return self._runners[request[0]].call(0, request[1])
        self._early.append(request)
        return []

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


def _filled(structure: Any, leaves: list[Any]) -> RunState:
    state: RunState = jax.tree.unflatten(structure, jax.device_put(leaves))
    return state
