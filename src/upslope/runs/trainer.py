"""The training loop: all seeds advance together, chunk by chunk, and report between chunks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from upslope.agents.registry import all_dials
from upslope.core.errors import UpslopeError
from upslope.core.keys import Stream, env_seed
from upslope.core.protocols import Agent, Dials
from upslope.envs.source import Source
from upslope.runners.devices import Placement
from upslope.runners.runner import Abandoned, Timetable
from upslope.runs import files, records
from upslope.runs.cadence import Cadence
from upslope.runs.checkpoint import Position, read_checkpoint, save_checkpoint
from upslope.runs.evaluate import EvalOptions, Evaluation, play_episodes
from upslope.runs.folder import BEST, CHECKPOINT, METRICS, POLICY, RunFolder
from upslope.runs.plan import Plan
from upslope.runs.policy import Origin, Policy, Trained, parts_of
from upslope.runs.roster import Roster
from upslope.runs.running import runner_for
from upslope.runs.tally import Row, Tally

_MOST_SECONDS_UNSAVED = 300.0
_SCORING, _CHOOSING = 1, 2  # Separate sets of evaluation episodes.


class Trainer:
    """Owns the runner and each seed's position. With a folder, it keeps the files up to date."""

    def __init__(
        self,
        plan: Plan,
        agent: Agent,
        source: Source,
        eval_source: Source,
        folder: RunFolder | None,
    ) -> None:
        options = plan.options
        assert options.steps
        self._plan, self._agent, self._eval_source, self._folder = plan, agent, eval_source, folder
        self.cadence = Cadence(
            int(np.prod(agent.rollout_shape)),
            options.steps,
            options.schedule_steps or options.steps,
            options.eval_every,
            options.checkpoint_every,
        )
        span = self.cadence.iterations_in(self.cadence.schedule_steps)
        self._dials = all_dials(plan.agent, plan.addons)
        self._timetable = Timetable.of(self._dials, span)
        sizes = agent.batch_sizes(self._timetable.at(np.float32(0)))
        self._placement = Placement(options.devices, sizes)
        self._runner = runner_for(
            plan, agent, source, self._timetable, self._placement, self.cadence.last
        )
        self.positions: list[Position] = []
        self.history: list[Row] = []
        self._roster = Roster(plan.agent, agent)
        self._chosen: dict[int, int] = {}
        """For each seed's team, the member that was last found best."""
        self._best: dict[int, float] = {}
        self._saved: dict[int, tuple[tuple[int, int], float]] = {}
        self._preprocessing = source.preprocessing
        self._clock = time.monotonic()
        self._compile_seconds = 0.0

    @property
    def steps(self) -> int:
        """The transitions that every seed has made."""
        return self._iteration * self.cadence.steps_per_iteration

    @property
    def has_learned(self) -> bool:
        """Whether any seed has made an iteration."""
        return any(position.iteration for position in self.positions)

    def begin(self, snapshot: Any | None) -> None:
        """Start each seed, or take it up from its checkpoint."""
        options = self._plan.options
        for seed in range(options.seed, options.seed + options.seeds):
            start = Position(seed, self._runner.start(seed, snapshot), 0, Tally.empty(), 0.0)
            self.positions.append(self._restored(self._folder, start) if self._folder else start)
        if self._folder:
            for position in self.positions:
                steps = position.iteration * self.cadence.steps_per_iteration
                reported = steps - 1 if position.tally.iterations else steps
                self.history += self._folder.rewind_rows(position.seed, reported)
            self.history.sort(key=lambda row: (row["steps"], row["seed"]))
            self._chosen = {x["seed"]: x["eval/member"] for x in self.history if "eval/member" in x}
        self.save()
        if self._iteration < self.cadence.last:
            seeds = [position.seed for position in self.positions]
            with ThreadPoolExecutor(1) as thread:
                if options.eval_every and self._eval_source.compiled:
                    thread.submit(self._compile_evaluation)
                self._runner.prepare(seeds, [position.state for position in self.positions])
        self._compile_seconds = time.monotonic() - self._clock

    def chunks(self, stopping: Callable[[], bool]) -> Iterator[list[Row]]:
        """Train to the end, giving the new rows, if any, after each chunk."""
        length = 1
        with contextlib.suppress(Abandoned):
            if owed := self._settle(stopping):
                yield owed
            while (now := self._iteration) < self.cadence.last and not stopping():
                goal = min(
                    now + length, self.cadence.next_report(now), self.cadence.next_checkpoint(now)
                )
                started = time.monotonic()
                self._advance_to(goal, stopping)
                pace = (goal - now) / max(time.monotonic() - started, 1e-6)
                length = int(
                    np.clip(pace * self._runner.chunk_seconds, 1, self._runner.longest_chunk)
                )
                yield self._settle(stopping)

    def save(self) -> None:
        """Checkpoint every seed that has moved since its last checkpoint."""
        for position in self.positions:
            self._save(position)

    def policy(self, position: Position, eval_return: float | None = None) -> Policy:
        """A seed's policy as it stands."""
        return Policy(self.members(position, eval_return)[self._chosen.get(position.seed, 0)])

    def members(self, position: Position, eval_return: float | None = None) -> list[Trained]:
        """The policy of each member of a seed's team, or the only one."""
        origin = Origin(
            records.record_env(self._plan.env),
            records.record(dict(self._plan.env_kwargs or {})),
            position.seed,
            position.iteration * self.cadence.steps_per_iteration,
            bool(position.state.saw_masks),
            eval_return,
            self._preprocessing,
        )
        return self._roster.members(position.state.agent, origin, self._placement.for_acting)

    def dials(self, position: Position) -> Dials:
        """Those of a seed's last iteration."""
        return self._timetable.at(np.float32(position.iteration - 1))

    def choose_members(self, stopping: Callable[[], bool]) -> None:
        """Once training is over, find each team's best member and make it the saved policy."""
        with contextlib.suppress(Abandoned):
            for position in self.positions:
                if self._choose(position, stopping) and self._folder:
                    self.policy(position).save(self._folder.file(position.seed, POLICY))

    def close(self) -> None:
        """Release the environments."""
        self._runner.close()

    @property
    def _iteration(self) -> int:
        return min(position.iteration for position in self.positions)

    def _compile_evaluation(self) -> None:
        """By playing one step. Any fault is left for the first real evaluation to report."""
        options = EvalOptions(episodes=self._plan.options.eval_episodes, max_episode_steps=1)
        play_episodes(parts_of(self.policy(self.positions[0])), self._eval_source, options, 0)

    def _advance_to(self, goal: int, stopping: Callable[[], bool]) -> None:
        """After a kill some seeds may be ahead. They wait for the others."""
        counts = [max(0, goal - position.iteration) for position in self.positions]
        chunks = self._runner.advance([x.state for x in self.positions], counts, stopping)
        for index, (chunk, count) in enumerate(zip(chunks, counts, strict=True)):
            seed, _, before, tally, seconds = self.positions[index]
            if count:
                tally, seconds = tally.plus(chunk, count), seconds + time.monotonic() - self._clock
            self.positions[index] = Position(seed, chunk.state, before + count, tally, seconds)
        self._clock = time.monotonic()

    def _settle(self, stopping: Callable[[], bool]) -> list[Row]:
        """Write the rows and checkpoints that are due.

        A row is owed while its tally stands, so one that a stop prevents is made on resume.
        """
        rows = []
        for index, position in enumerate(self.positions):
            now = position.iteration
            if position.tally.iterations and now == self.cadence.next_report(now - 1):
                evaluating = now == self.cadence.next_evaluation(now - 1)
                row = self._row(position, self._evaluate(position, stopping) if evaluating else {})
                if self._folder:
                    self._folder.append_row(row)
                self.positions[index] = position._replace(tally=Tally.empty())
                self.history.append(row)
                rows.append(row)
            overdue = (
                not self.cadence.checkpoint_every
                and time.monotonic() - self._saved[position.seed][1] > _MOST_SECONDS_UNSAVED
            )
            if overdue or now == self.cadence.next_checkpoint(now - 1):
                self._save(self.positions[index])
        return rows

    def _row(self, position: Position, evaluation: Row) -> Row:
        dials = self.dials(position)
        scheduled = [name for name, line in self._dials.items() if line.start != line.end]
        return {
            "seed": position.seed,
            "steps": position.iteration * self.cadence.steps_per_iteration,
            **position.tally.means(),
            **{f"schedule/{name}": float(dials[name]) for name in scheduled},
            **evaluation,
            **position.tally.times(self.cadence.steps_per_iteration),
            "time/compile_seconds": round(self._compile_seconds, 3),
            "time/total_seconds": round(position.seconds, 3),
        }

    def _evaluate(self, position: Position, stopping: Callable[[], bool]) -> Row:
        """On the same episodes each time, and on other ones than `evaluate` plays."""
        team = self._choose(position, stopping)
        result = self._play(parts_of(self.policy(position)), _SCORING, stopping)
        share = self.cadence.share_at(position.iteration - 1)
        is_ready = all(share >= addon.ready_share for addon in self._plan.addons)
        if self._folder and is_ready and result.mean >= self._best.get(position.seed, -np.inf):
            self.policy(position, result.mean).save(self._folder.file(position.seed, BEST))
            self._best[position.seed] = result.mean
        return {"eval/return": result.mean, "eval/length": float(result.lengths.mean()), **team}

    def _choose(self, position: Position, stopping: Callable[[], bool]) -> Row:
        """On episodes of its own: the best of several scores would flatter whoever made it."""
        if len(members := self.members(position)) == 1:
            return {}
        means = [self._play(member, _CHOOSING, stopping).mean for member in members]
        self._chosen[position.seed] = best = int(np.argmax(means))
        return {"eval/member": best, "eval/team_return": float(np.mean(means))}

    def _play(self, trained: Trained, purpose: int, stopping: Callable[[], bool]) -> Evaluation:
        options = EvalOptions(episodes=self._plan.options.eval_episodes)
        seed = env_seed(trained.origin.seed, Stream.EVALUATION, purpose)
        try:
            return play_episodes(trained, self._eval_source, options, seed, stopping)
        except UpslopeError as error:
            raise UpslopeError(f"While evaluating: {error}") from error.__cause__

    def _save(self, position: Position) -> None:
        """The checkpoint goes last, so whatever it implies is already on disk.

        A state is spent if the chunk that took its replay failed. Its last checkpoint then stands.
        """
        if self._saved.get(position.seed, (None,))[0] == position.mark or position.state.is_spent:
            return
        if self._folder:
            self._folder.sync_rows(position.seed)
            self.policy(position).save(self._folder.file(position.seed, POLICY))
            save_checkpoint(self._folder.file(position.seed, CHECKPOINT), self._agent, position)
        self._saved[position.seed] = position.mark, time.monotonic()

    def _restored(self, folder: RunFolder, start: Position) -> Position:
        path, metrics = folder.file(start.seed, CHECKPOINT), folder.file(start.seed, METRICS)
        if not path.exists():  # A kill before the first checkpoint leaves no rows either.
            if metrics.exists() and metrics.stat().st_size:
                raise UpslopeError(
                    f"{path} is missing, so this seed cannot go on. Restore the file, or start a "
                    "new run from its policy with init."
                )
            return start
        position = read_checkpoint(path, self._agent, start)
        if folder.file(start.seed, POLICY).exists():
            self._saved[start.seed] = position.mark, time.monotonic()
        with contextlib.suppress(UpslopeError):  # With no best policy, the next evaluation is it.
            best = files.read(folder.file(start.seed, BEST), "policy")
            self._best[start.seed] = best.header["origin"]["eval_return"]
        return position
