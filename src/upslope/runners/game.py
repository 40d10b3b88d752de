"""The runner of multi-agent games: it plays until some team has a rollout, and that team learns."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.game import DECISIONS, INFO, OUTCOMES, RETURN, outcomes
from upslope.core.interfaces import JointSpec
from upslope.core.prng import Stream, key_data
from upslope.core.transitions import Rollout
from upslope.envs.vector_env import EnvCall
from upslope.runners import base
from upslope.runners.base import Chunk, Measures, RunState, Schedules
from upslope.runners.game_sources import OpenSource, Source
from upslope.runners.host import programs_for
from upslope.runners.streams import Streams

_MOST_IDLE_STEPS = 100_000
_METRICS = {RETURN: "episode/return/", DECISIONS: "episode/decisions/", INFO: "info/"}


class GameRunner:
    """Seeds take turns. In self-play the pool gets a copy of the policy every `period_steps`."""

    longest_chunk, chunk_seconds = 1, base.CHUNK_SECONDS

    def __init__(
        self, agent: JointSpec, open_source: OpenSource, schedules: Schedules, period_steps: int
    ) -> None:
        self._agent, self._open_source, self._schedules = agent, open_source, schedules
        self._period_steps, self._with_copy = period_steps, jit(agent.with_copy)
        self._start = jit(functools.partial(base.start_state, agent))
        self._learn = {name: programs_for(team).learn for name, team in agent.teams.items()}
        self._seeds: list[tuple[Source, dict[str, Streams]]] = []
        self._opened = contextlib.ExitStack()

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        state: RunState = self._start(key_data(seed, Stream.TRAINING), self._schedules, snapshot)
        return state

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        teams, sources = self._agent.teams, self._open_source(self._opened, len(seeds))
        for seed, state in zip(seeds, states, strict=True):
            replays = state.replay is not None
            streams = {
                x.name: Streams(x, teams[x.name].rollout_shape, replays=replays)
                for x in self._agent.views
            }
            self._seeds.append((sources(seed, int(state.iteration), resumes), streams))

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Make one iteration of each seed whose count is 1."""
        for state, own, count in zip(states, self._seeds, counts, strict=True):
            yield self._iterate(state, *own, stopping) if count else Chunk(state, {}, {})

    def reschedule(self, schedules: Schedules) -> None:
        self._schedules = schedules

    def call(self, index: int, request: EnvCall) -> list[Any]:
        return self._seeds[index][0].call(request)

    def close(self) -> None:
        self._opened.close()

    def _iterate(
        self,
        state: RunState,
        source: Source,
        streams: dict[str, Streams],
        stopping: Callable[[], bool],
    ) -> Chunk:
        started, parts, acting, idle = time.perf_counter(), list[Measures](), 0.0, 0
        play = source.player(state, stopping)
        for part in itertools.count():
            if ready := [name for name, x in streams.items() if x.is_ready]:
                break
            joint, measures, seconds = play(part)
            closed = sum(x.add(joint) for x in streams.values())
            idle, acting = 0 if closed else idle + len(joint.first), acting + seconds
            if idle > _MOST_IDLE_STEPS:
                raise UpslopeError(f"No learning agent has had a turn in {idle:,} steps.")
            parts += [{_renamed(name): x for name, x in measures.items()}, self._outcomes(joint)]
        collected = time.perf_counter()
        state, measures = self._update_team(state, ready[0], streams[ready[0]].take())
        seen = {
            x: y | streams[x].saw_masks for x, y in jax.device_get(state.agent.saw_masks).items()
        }
        state = state._replace(
            agent=state.agent._replace(saw_masks=seen), saw_masks=np.any([*seen.values()])
        )
        seconds_by_part = {
            "env": collected - started - acting,
            "act": acting,
            "learn": time.perf_counter() - collected,
        }
        return Chunk(state, base.joined([*parts, measures]), seconds_by_part)

    def _update_team(
        self, state: RunState, name: str, rollout: Rollout
    ) -> tuple[RunState, Measures]:
        joint, replays = state.agent, state.replay
        own = state._replace(agent=joint.teams[name], replay=replays and replays[name])
        own, metrics, _, finite = self._learn[name](own, rollout, self._schedules)
        steps = int(own.iteration) * rollout.reward.size
        if not finite:
            raise base.divergence_error(steps)
        joint = joint._replace(teams=joint.teams | {name: own.agent})
        if joint.pool and steps % self._period_steps < rollout.reward.size:
            joint = self._with_copy(joint)
        state = own._replace(agent=joint, replay=replays and replays | {name: own.replay})
        suffix = f"/{name}" * (len(self._learn) > 1)
        return state, {metric + suffix: x for metric, x in base.measures_in(metrics).items()}

    def _outcomes(self, joint: Rollout) -> Measures:
        """How the episodes against the pool ended, for each agent that was learning in them."""
        learns = joint.extras[1]
        counted = (joint.terminated | joint.truncated) & ~learns.all(axis=-1)
        if not counted.any():
            return {}
        results, measures = outcomes(joint.next_obs["total"][counted]), {}
        for agent, own, plays in zip(
            self._agent.game.agents, results.T, learns[counted].T, strict=True
        ):
            for name, value in OUTCOMES.items() if plays.any() else ():
                row = plays.sum(), np.mean(own[plays] == value), 0
                measures[f"vs_earlier/{name}/{agent}"] = np.array([row], np.float64)
        return measures


def _renamed(metric: str) -> str:
    """The joint info's entries, under the names that they have as metrics."""
    for key, prefix in _METRICS.items():
        if metric.startswith(f"info/{key}/"):
            return prefix + metric.removeprefix(f"info/{key}/")
    return metric
