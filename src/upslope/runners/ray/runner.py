"""The runner whose workers collect, for a learner in this process."""

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from upslope.backend.jit import jit, jit_loops
from upslope.core.interfaces import LAG, ActorLearnerSplit, BuiltAgent
from upslope.core.named_array import NamedArray
from upslope.core.prng import Stream, key_data
from upslope.core.transitions import Rollout
from upslope.envs.spec import EnvSpec
from upslope.envs.vector_env import EnvCall
from upslope.runners import base
from upslope.runners.base import Chunk, Keys, Measures, RunState, Schedules
from upslope.runners.ray.actor_pool import ActorPool, cores_for, shared
from upslope.runners.ray.config import Layout, Ray
from upslope.runners.ray.rollout_worker import (
    Request,
    RolloutBatch,
    RolloutWorker,
    WorkerConfig,
    split_for,
)
from upslope.runners.ray.session import connected


class _Programs:
    """The learner's jitted functions, kept so that each is traced once."""

    def __init__(self, agent: BuiltAgent, layout: Layout) -> None:
        self.split: ActorLearnerSplit = split_for(agent, layout)
        self.start = jit(functools.partial(base.start_state, agent))
        self.learn = base.DonatingJit(functools.partial(base.learn, self.split.learner))
        self.push = jit_loops(self._push)

    def _push(
        self, state: RunState, rollout: Rollout, push: Any, schedules: Schedules, turn: Array
    ) -> tuple[Any, NamedArray, Array]:
        hyperparameters = schedules.at(state.iteration.as_float())
        key = jax.random.fold_in(Keys.of(state.root_key, state.iteration).learn, turn)
        learned, metrics = self.split.pushed(state.agent, rollout, push, hyperparameters, key)
        measures, _, finite = base.measured(metrics, self.split.weights_for_actor(learned))
        return learned, measures, finite


_programs = functools.lru_cache(maxsize=16)(_Programs)


class RayRunner:
    """Each seed has workers of its own, and the seeds' learners take turns."""

    longest_chunk, chunk_seconds = 1, base.CHUNK_SECONDS

    def __init__(
        self,
        make_agent: Callable[[], BuiltAgent],
        agent: BuiltAgent,
        env_spec: EnvSpec,
        schedules: Schedules,
        ray: Ray,
        layout: Layout,
        last_iteration: int,
        restarts: int,
    ) -> None:
        self._config = WorkerConfig(
            make_agent, env_spec, schedules, layout, 0, 0, restarts=restarts
        )
        self._programs, self._ray = _programs(agent, layout), ray
        self._last_iteration = last_iteration
        self._learners: list[_Learner] = []
        self._opened = contextlib.ExitStack()

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        """The state of a new seed. Its environments are the workers' own."""
        root_key = key_data(seed, Stream.TRAINING)
        state: RunState = self._programs.start(root_key, self._config.schedules, snapshot)
        return state

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        """Start the workers, wait for their first rollouts, and compile."""
        layout = self._config.layout
        variables = self._opened.enter_context(connected(self._ray.address))
        cores = cores_for(len(seeds) * layout.workers)
        for seed, state in zip(seeds, states, strict=True):
            config = self._config._replace(
                seed=seed, iteration=int(state.iteration), resumes=resumes
            )
            actor_pool = ActorPool(
                functools.partial(RolloutWorker, config), layout.workers, cores, variables
            )
            self._opened.callback(actor_pool.close)
            self._learners.append(
                _Learner(self._programs, actor_pool, config, self._last_iteration)
            )
            self._learners[-1].begin(
                state, self._ray.queue_rollouts if layout.mode == "async" else 1
            )
        for learner, state in zip(self._learners, states, strict=True):
            learner.compile(state)

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Make one iteration of each seed whose count is 1."""
        for state, learner, count in zip(states, self._learners, counts, strict=True):
            yield learner.iterate(state, stopping) if count else Chunk(state, {}, {})

    def reschedule(self, schedules: Schedules) -> None:
        self._config = self._config._replace(schedules=schedules)
        for learner in self._learners:
            learner.schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        """Rollouts that have already been requested are collected first."""
        actor_pool, workers = self._learners[index].actor_pool, self._config.layout.workers
        return [answer for worker in range(workers) for answer in actor_pool.call(worker, request)]

    def close(self) -> None:
        """End the workers, and any Ray that was started for them."""
        self._opened.close()


class _Learner:
    """An iteration takes the next `num_envs` columns of the workers' rollouts.

    A worker is asked for another rollout only when one of its own is taken, which bounds the queue.
    Until the replay buffer is donated, an iteration can be abandoned with nothing changed.
    """

    def __init__(
        self, programs: _Programs, actor_pool: ActorPool, config: WorkerConfig, last_iteration: int
    ) -> None:
        self._programs, self.actor_pool, self.schedules = programs, actor_pool, config.schedules
        self._layout, self._last_iteration = config.layout, last_iteration
        self._shape = programs.split.learner.rollout_shape
        self._iteration, self._version, self._tickets = config.iteration, 0, itertools.count()
        self._weights: tuple[int, Any] = -1, None
        self._arrived: deque[tuple[int, RolloutBatch]] = deque()
        self._taken: list[Rollout] = []

    def begin(self, state: RunState, depth: int) -> None:
        """Fill the queue."""
        self._ask([*range(self._layout.workers)] * depth, state)

    def compile(self, state: RunState) -> None:
        """Compile for the shapes of the workers' first rollouts."""
        if self._iteration >= self._last_iteration:
            return
        self._await_all(lambda: False)
        outputs = dict(self._arrived).values()
        for output in outputs:
            if output.push is not None:
                self._programs.push.lower(*self._push_arguments(state, output)).compile()
        rollout = joined_columns([output.rollout for output in outputs])
        self._programs.learn.lower(state, rollout, self.schedules).compile()

    def iterate(self, state: RunState, stopping: Callable[[], bool]) -> Chunk:
        """Take rollouts until there are enough, and learn from them."""
        started, waited = time.perf_counter(), 0.0
        parts: list[Measures] = []
        idle: list[int] = []
        columns = sum(x.reward.shape[1] for x in self._taken)
        while columns < self._shape[1]:
            if self._layout.lags:
                self._ask(idle, state)
            before = time.perf_counter()
            worker, output = self._next(stopping)
            waited += time.perf_counter() - before
            idle.append(worker)
            parts += [output.episodes, *self._lag_of(output)]
            if output.push is not None:
                learned, measures, finite = self._programs.push(
                    *self._push_arguments(state, output)
                )
                state = state._replace(agent=learned)
                parts.append(self._checked(measures, finite))
            self._taken.append(output.rollout)
            columns += output.rollout.reward.shape[1]
        state, measures, _, finite = self._programs.learn(state, self._batch(), self.schedules)
        parts.append({x: y for x, y in self._checked(measures, finite).items() if self._is_own(x)})
        self._iteration += 1
        self._ask(idle, state)
        seconds = {"wait": waited, "learn": time.perf_counter() - started - waited}
        return Chunk(state, base.joined(parts), seconds)

    def _ask(self, idle: list[int], state: RunState) -> None:
        """Give these workers their next request, and strike them off the list."""
        while idle and self._iteration < self._last_iteration:
            if self._weights[0] != self._version:
                weights = self._programs.split.weights_for_actor(state.agent)
                self._weights = self._version, shared(jax.tree.map(np.asarray, weights))
            request = Request(self._iteration, next(self._tickets), self._version, self.schedules)
            self.actor_pool.send(idle.pop(0), self._weights[1], request)

    def _await_all(self, stopping: Callable[[], bool]) -> None:
        while len(dict(self._arrived)) < self._layout.workers:
            self._arrived += self.actor_pool.receive(stopping)

    def _next(self, stopping: Callable[[], bool]) -> tuple[int, RolloutBatch]:
        """The next rollout: in order of arrival, or for synchronous workers, of their index."""
        if not (self._layout.lags or self._taken):
            self._await_all(stopping)
            self._arrived = deque(sorted(self._arrived, key=lambda pair: pair[0]))
        if not self._arrived:
            self._arrived += self.actor_pool.receive(stopping)
        return self._arrived.popleft()

    def _batch(self) -> Rollout:
        """The next `num_envs` columns. Any that are left over wait for the next iteration."""
        rollout, width = joined_columns(self._taken), self._shape[1]
        self._taken = [_columns(rollout, slice(width, None))] * (rollout.reward.shape[1] > width)
        return _columns(rollout, slice(width)) if self._taken else rollout

    def _push_arguments(self, state: RunState, output: RolloutBatch) -> tuple[Any, ...]:
        turn = np.uint32(len(self._taken))
        return state._replace(replay=None), output.rollout, output.push, self.schedules, turn

    def _lag_of(self, output: RolloutBatch) -> list[Measures]:
        row = np.array([[output.rollout.reward.shape[1], self._version - output.version, 0.0]])
        return [{LAG: row}] * self._layout.lags

    def _is_own(self, metric: str) -> bool:
        """A lag that the agent simulates does not apply when there is a real one."""
        return not (self._layout.lags and metric == LAG)

    def _checked(self, measures: NamedArray, finite: Array) -> Measures:
        """The measures of a step, which counts as a change of weights if it has any."""
        if not finite:
            raise base.divergence_error((self._iteration + 1) * int(np.prod(self._shape)))
        self._version += bool(measures.labels)
        return base.measures_in(measures)


def joined_columns(rollouts: Sequence[Rollout]) -> Rollout:
    """Concatenate rollouts along the axis of the environments."""
    rows: Rollout = jax.tree.map(
        lambda *x: np.concatenate(x, 1), *(x._replace(carry=None) for x in rollouts)
    )
    carry = jax.tree.map(lambda *x: np.concatenate(x), *(x.carry for x in rollouts))
    return rows._replace(carry=carry)


def _columns(rollout: Rollout, span: slice) -> Rollout:
    rows: Rollout = jax.tree.map(lambda x: x[:, span], rollout._replace(carry=None))
    return rows._replace(carry=jax.tree.map(lambda x: x[span], rollout.carry))
