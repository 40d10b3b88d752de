"""A game's joint steps from synchronous Ray workers, each with a share of the games."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from upslope.core.transitions import Rollout
from upslope.envs.vector_env import EnvCall
from upslope.runners import base
from upslope.runners.base import Measures, RunState
from upslope.runners.game_sources import OpenSource, Part, Play, Source
from upslope.runners.ray.actor_pool import ActorPool, cores_for, shared
from upslope.runners.ray.rollout_worker import Request, RolloutWorker, WorkerConfig
from upslope.runners.ray.runner import joined_columns
from upslope.runners.ray.session import connected

_MOST_PARTS = 2**24
"""Workers draw their keys from one count, which holds both the iteration and the part."""


def ray_sources(part: Part, config: WorkerConfig, address: str) -> OpenSource:
    def opener(stack: contextlib.ExitStack, seeds: int) -> Callable[[int, int, int], Source]:
        variables, workers = stack.enter_context(connected(address)), config.layout.workers
        cores = cores_for(seeds * workers)

        def source(seed: int, iteration: int, resumes: int) -> Source:
            own = config._replace(seed=seed, iteration=iteration, resumes=resumes)
            pool = ActorPool(functools.partial(RolloutWorker, own), workers, cores, variables)
            stack.callback(pool.close)
            return _RaySource(part, own, pool)

        return source

    return opener


class _RaySource:
    def __init__(self, part: Part, config: WorkerConfig, pool: ActorPool) -> None:
        self._part, self._pool = part, pool
        self._workers, self._schedules = range(config.layout.workers), config.schedules

    def player(self, state: RunState, stopping: Callable[[], bool]) -> Play:
        weights = shared(jax.tree.map(np.asarray, self._part.snapshot(state.agent)))

        def play(part: int) -> tuple[Rollout, Measures, float]:
            count, replies = int(state.iteration) * _MOST_PARTS + part, dict[int, Any]()
            for worker in self._workers:
                self._pool.send(worker, weights, Request(count, worker, 0, self._schedules))
            while len(replies) < len(self._workers):
                replies |= self._pool.receive(stopping)
            ordered = [replies[worker] for worker in self._workers]
            episodes = base.joined([x.episodes for x in ordered])
            return joined_columns([x.rollout for x in ordered]), episodes, 0.0

        return play

    def call(self, request: EnvCall) -> list[Any]:
        return [answer for worker in self._workers for answer in self._pool.call(worker, request)]
