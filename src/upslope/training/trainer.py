"""The training loop: all seeds advance together, chunk by chunk, and report between chunks."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.interfaces import BuiltAgent, Hyperparameters
from upslope.envs.spec import EnvSpec
from upslope.envs.vector_env import EnvCall
from upslope.inference.policy import Policy, load, parts_of
from upslope.inference.policy_data import PolicyData, PolicyMetadata
from upslope.io import serialization
from upslope.io.checkpoint import SeedState, read_checkpoint, save_checkpoint
from upslope.io.run_folder import BEST, CHECKPOINT, METRICS, POLICY, RunFolder
from upslope.logging.metrics import MetricsAccumulator, Row
from upslope.runners.base import RESTARTS, Abandoned
from upslope.runners.devices import Placement
from upslope.training.best import BestPolicies
from upslope.training.extract_policies import PolicyExtractor
from upslope.training.final_checks import recent_returns
from upslope.training.game_evaluation import evaluator_for
from upslope.training.in_memory import InMemory
from upslope.training.intervals import Intervals
from upslope.training.make_runner import make_runner
from upslope.training.run_config import RunConfig
from upslope.training.timetable import Timetable
from upslope.training.warm_start import WarmStart

_MOST_SECONDS_UNSAVED = 300.0


class Trainer:
    """Owns the runner and each seed's state. With a folder, it keeps the files up to date."""

    def __init__(
        self,
        config: RunConfig,
        agent: BuiltAgent,
        env_spec: EnvSpec,
        eval_spec: EnvSpec,
        folder: RunFolder | None,
        workers: int = 0,
    ) -> None:
        options, limits = config.options, config.cost_limits
        self._config, self._agent, self._env_spec, self._folder = config, agent, env_spec, folder
        self._evaluator = evaluator_for(config, env_spec, eval_spec)
        self._compiles_evaluation = bool(options.evaluates and eval_spec.compiled)
        self._timetable = Timetable(config, int(np.prod(agent.rollout_shape)))
        schedules = self._timetable.schedules
        self._placement = Placement(options.devices, agent.batch_sizes(schedules.at(np.float32(0))))
        self._runner = make_runner(
            config, agent, env_spec, schedules, self._placement, self.intervals.last, workers
        )
        self.positions: list[SeedState] = []
        self.history: list[Row] = []
        self._extractor = PolicyExtractor(config.agent, agent)
        self._chosen: dict[int, int] = {}
        """For each seed's team, the member that was last found best."""
        self.best = BestPolicies(limits, folder, is_stale=config.has_new_evaluation)
        self._saved: dict[int, tuple[tuple[int, int], float]] = {}
        self._clock = time.monotonic()
        self._compile_seconds, self._is_starting = 0.0, False

    @property
    def config(self) -> RunConfig:
        """The config to record. Once time has run out, schedules keep the span that they had."""
        config, intervals = self._config, self.intervals
        if config.options.minutes and self.positions and self._iteration >= intervals.last:
            span = intervals.span * intervals.steps_per_iteration
            options = config.options.changed(schedule_steps=span)
            changes = (
                x._replace(until=min(x.until or self.steps, self.steps)) for x in config.changes
            )
            return dataclasses.replace(config, options=options, changes=tuple(changes))
        return config

    @property
    def intervals(self) -> Intervals:
        return self._timetable.intervals

    @property
    def steps(self) -> int:
        """The transitions that every seed has made."""
        return self._iteration * self.intervals.steps_per_iteration

    @property
    def has_learned(self) -> bool:
        """Whether any seed has made an iteration."""
        return any(seed_state.iteration for seed_state in self.positions)

    def begin(
        self, warm_start: WarmStart | None, resumes: int = 0, kept: InMemory | None = None
    ) -> None:
        """Start each seed, or restore it from its checkpoint or from what was `kept`."""
        options, folder = self._config.options, self._folder
        for seed in range(options.seed, options.seed + options.seeds):
            is_new = not (kept or (folder and folder.file(seed, CHECKPOINT).exists()))
            state = (
                warm_start.state(self._runner, self._agent, seed, self._timetable.schedules)
                if warm_start and is_new
                else self._runner.start(seed, None)
            )
            start = SeedState(seed, state, 0, MetricsAccumulator.empty(), 0.0)
            start = kept.restored(seed - options.seed, start) if kept else start
            self.positions.append(self._restored(self._folder, start) if self._folder else start)
        if self._folder:
            for seed_state in self.positions:
                self.history += self._rows_on_file(self._folder, seed_state)
            self.history.sort(key=lambda row: (row["steps"], row["seed"]))
        self._chosen = {x["seed"]: x["eval/member"] for x in self.history if "eval/member" in x}
        self._config = self._config.with_changes_at(self.steps)
        self._timetable = Timetable(self._config, self.intervals.steps_per_iteration)
        idle = self.history[0].get("time/compile_seconds", 0) if self.history else 0
        self._timetable.begin(self._iteration, self.seconds, idle, self.seconds)
        self._runner.reschedule(self._timetable.schedules)
        self.save()
        if self._iteration < self.intervals.last:
            seeds = [seed_state.seed for seed_state in self.positions]
            with ThreadPoolExecutor(1) as thread:
                if self._compiles_evaluation:
                    thread.submit(self._evaluator.compile, parts_of(self.policy(self.positions[0])))
                self._runner.prepare(seeds, [x.state for x in self.positions], resumes)
        self._compile_seconds = time.monotonic() - self._clock
        self._timetable.begin(
            self._iteration, self.seconds, idle, self.seconds + self._compile_seconds
        )
        self._is_starting = True

    def chunks(self, stopping: Callable[[], bool]) -> Iterator[list[Row]]:
        """Train to the end, giving the new rows, if any, after each chunk."""
        length = 1
        with contextlib.suppress(Abandoned):
            if due := self._write_due(stopping):
                yield due
            while (now := self._iteration) < self.intervals.last and not stopping():
                goal = min(
                    now + length,
                    self.intervals.next_report(now),
                    self.intervals.next_checkpoint(now),
                )
                started = time.monotonic()
                self._advance_to(goal, stopping)
                pace = (goal - now) / max(time.monotonic() - started, 1e-6)
                seconds = min(self._runner.chunk_seconds, self._timetable.longest_wait)
                length = int(np.clip(pace * seconds, 1, self._runner.longest_chunk))
                if self._config.options.minutes:
                    self._timetable.read_clock(self._iteration, self.seconds)
                    self._runner.reschedule(self._timetable.schedules)
                yield self._write_due(stopping)

    def save(self) -> None:
        """Checkpoint every seed that has moved since its last checkpoint."""
        for seed_state in self.positions:
            self._save(seed_state)

    def policy(self, seed_state: SeedState) -> Policy:
        """A seed's current policy."""
        return Policy(self.members(seed_state)[self._chosen.get(seed_state.seed, 0)])

    def members(self, seed_state: SeedState) -> list[PolicyData]:
        """The policy of each member of a seed's team, or the only one."""
        rows = self.rows_of(seed_state.seed)
        config = self._config
        env, kwargs = (
            config.eval_setting[:2] if config.is_offline else (config.env, config.env_kwargs)
        )
        metadata = PolicyMetadata(
            serialization.record_env(env),
            dict(kwargs or {}),
            seed_state.seed,
            seed_state.iteration * self.intervals.steps_per_iteration,
            bool(seed_state.state.saw_masks),
            preprocessing=self._env_spec.preprocessing,
            screen=self._env_spec.screen,
            episode_steps=max((row.get("episode/length", 0) for row in rows), default=0),
            training_returns=recent_returns(rows),
        )
        return self._extractor.members(seed_state.state.agent, metadata, self._placement.for_acting)

    def rows_of(self, seed: int) -> list[Row]:
        return [row for row in self.history if row["seed"] == seed]

    def call(self, seed: int, request: EnvCall) -> list[Any]:
        """Call a method of each of a seed's training environments."""
        return self._runner.call(seed - self._config.options.seed, request)

    def hyperparameters(self, seed_state: SeedState) -> Hyperparameters:
        """The scheduled values at a seed's last iteration."""
        return self._timetable.schedules.at(np.float32(seed_state.iteration - 1))

    def choose_members(self, stopping: Callable[[], bool]) -> None:
        """Once training is over, find each team's best member and make it the saved policy."""
        with contextlib.suppress(Abandoned):
            for seed_state in self.positions:
                last = self.rows_of(seed_state.seed)[-1:]
                if any("eval/member" in row for row in last):
                    continue
                if self._choose(seed_state, math.inf, stopping) and self._folder:
                    self.policy(seed_state).save(self._folder.file(seed_state.seed, POLICY))

    def close(self) -> None:
        self._runner.close()
        self._evaluator.close()

    @property
    def _iteration(self) -> int:
        return min(seed_state.iteration for seed_state in self.positions)

    @property
    def seconds(self) -> float:
        """The wall time so far, over every start of the run."""
        return max(seed_state.seconds for seed_state in self.positions)

    def _advance_to(self, goal: int, stopping: Callable[[], bool]) -> None:
        """Bring every seed to iteration `goal`. After a kill some may be ahead, and they wait."""
        counts = [max(0, goal - seed_state.iteration) for seed_state in self.positions]
        chunks = self._runner.advance([x.state for x in self.positions], counts, stopping)
        waited = 0.0
        for index, (chunk, count) in enumerate(zip(chunks, counts, strict=True)):
            waited = max(waited, chunk.compile_seconds)
            seed, _, before, metrics, seconds = self.positions[index]
            if count:
                metrics = metrics.plus(chunk, count)
                seconds = seconds + time.monotonic() - self._clock
            self.positions[index] = SeedState(seed, chunk.state, before + count, metrics, seconds)
        self._clock = time.monotonic()
        if self._is_starting:
            self._compile_seconds, self._is_starting = self._compile_seconds + waited, False
            self._timetable.delay_start(waited)

    def _write_due(self, stopping: Callable[[], bool]) -> list[Row]:
        """Write the rows and checkpoints that are due.

        A row is due until its metrics are cleared, so one that a stop prevents is made on resume.
        """
        rows = []
        for index, seed_state in enumerate(self.positions):
            now = seed_state.iteration
            if seed_state.metrics.iterations and now == self.intervals.next_report(now - 1):
                evaluating = now == self.intervals.next_evaluation(now - 1)
                row = self._row(seed_state)
                row |= self._evaluate(seed_state, row, stopping) if evaluating else {}
                if self._folder:
                    self._folder.append_row(row)
                self.positions[index] = seed_state._replace(metrics=MetricsAccumulator.empty())
                self.history.append(row)
                rows.append(row)
            overdue = (
                not self.intervals.checkpoint_every
                and time.monotonic() - self._saved[seed_state.seed][1] > _MOST_SECONDS_UNSAVED
            )
            if overdue or now == self.intervals.next_checkpoint(now - 1):
                self._save(self.positions[index])
        return rows

    def _row(self, seed_state: SeedState) -> Row:
        hyperparameters = self.hyperparameters(seed_state)
        scheduled = [
            name
            for name, schedule in self._timetable.hyperparameters.items()
            if schedule.start != schedule.end
        ]
        return {
            "seed": seed_state.seed,
            "steps": seed_state.iteration * self.intervals.steps_per_iteration,
            **({RESTARTS: 0} if self._config.options.env_restarts else {}),
            **seed_state.metrics.means(),
            **{f"schedule/{name}": float(hyperparameters[name]) for name in scheduled},
            **seed_state.metrics.times(self.intervals.steps_per_iteration),
            "time/compile_seconds": round(self._compile_seconds, 3),
            "time/total_seconds": round(seed_state.seconds, 3),
        }

    def _evaluate(self, seed_state: SeedState, row: Row, stopping: Callable[[], bool]) -> Row:
        rows = [*self.rows_of(seed_state.seed), row]
        total = self.intervals.expected_steps
        if not (steps := self._evaluator.allowance(rows, total, self._agent.rollout_shape[1])):
            return {}
        size = len(self.members(seed_state))
        team = self._choose(seed_state, steps * size / (size + 1), stopping)
        chosen, spent = parts_of(self.policy(seed_state)), team.get("eval/steps", 0)
        half = (steps - spent) / 2
        spent += self.best.rescore(
            chosen.metadata, lambda x: self._evaluator.score(x, rows, half, stopping)
        )
        result = self._evaluator.score(chosen, rows, steps - spent, stopping)
        share = self.intervals.share_at(seed_state.iteration - 1)
        if all(share >= addon.ready_share for addon in self._config.addons):
            self.best.offer(chosen, result)
        return team | result | {"eval/steps": spent + result["eval/steps"]}

    def _choose(
        self, seed_state: SeedState, most_steps: float, stopping: Callable[[], bool]
    ) -> Row:
        if len(members := self.members(seed_state)) == 1:
            return {}
        team = self._evaluator.choose(members, most_steps, stopping)
        self._chosen[seed_state.seed] = team.get(
            "eval/member", self._chosen.get(seed_state.seed, 0)
        )
        return team

    def _save(self, seed_state: SeedState) -> None:
        """Write a seed's files, the checkpoint last so that whatever it implies is on disk.

        A state is spent if its replay buffer was donated to a chunk that failed. Its policy is
        still good, and its last checkpoint is kept.
        """
        if self._saved.get(seed_state.seed, (None,))[0] == seed_state.mark:
            return
        if self._folder:
            self._folder.sync_rows(seed_state.seed)
            self.policy(seed_state).save(self._folder.file(seed_state.seed, POLICY))
            if not seed_state.state.is_spent:
                save_checkpoint(
                    self._folder.file(seed_state.seed, CHECKPOINT), self._agent, seed_state
                )
        self._saved[seed_state.seed] = seed_state.mark, time.monotonic()

    def _restored(self, folder: RunFolder, start: SeedState) -> SeedState:
        path, metrics = folder.file(start.seed, CHECKPOINT), folder.file(start.seed, METRICS)
        if not path.exists():  # A kill before the first checkpoint leaves no rows either.
            if metrics.exists() and metrics.stat().st_size:
                raise UpslopeError(
                    f"{path} is missing, so this seed cannot go on. Restore the file, or start a "
                    "new run from its policy with init."
                )
            return start
        seed_state = read_checkpoint(path, self._agent, start)
        if folder.file(start.seed, POLICY).exists():
            self._saved[start.seed] = seed_state.mark, time.monotonic()
        with contextlib.suppress(UpslopeError):  # With no best policy, the next evaluation is it.
            self.best[start.seed] = load(
                folder.file(start.seed, BEST), agent=self._config.agent.member
            )
        return seed_state

    def _rows_on_file(self, folder: RunFolder, seed_state: SeedState) -> list[Row]:
        """The rows of `metrics.jsonl` up to the checkpoint."""
        iterations = seed_state.iteration - seed_state.metrics.iterations
        reported = iterations * self.intervals.steps_per_iteration
        rows = folder.rewind_rows(seed_state.seed, reported)
        if (last := rows[-1]["steps"] if rows else 0) < reported:
            warnings.warn(
                f"{folder.file(seed_state.seed, METRICS)} has lost its rows after step {last:,}, "
                f"so the history has a gap up to step {reported:,}. The policy is not affected.",
                UpslopeWarning,
                stacklevel=6,
            )
        return rows
