"""A run's intervals and schedules. With a budget of minutes, they follow the clock."""

import dataclasses
import math

from upslope.registry import all_schedules
from upslope.runners.base import Schedules
from upslope.training.intervals import CHECKPOINTS, ENDLESS, REPORTS, Intervals
from upslope.training.run_config import RunConfig


class Timetable:
    """A run is as far along as the greater of its shares of the steps and of the time."""

    def __init__(self, config: RunConfig, steps_per_iteration: int) -> None:
        self._options = options = config.options
        self.hyperparameters = all_schedules(config.agent, config.all_addons)
        steps = options.steps or ENDLESS
        self.intervals = self._by_steps = Intervals(
            steps_per_iteration,
            steps,
            options.schedule_steps or steps,
            options.eval_every,
            options.checkpoint_every,
            evaluates_last=bool(options.eval_minutes),
        )
        self._changed = {x.setting: (x.step, x.until) for x in config.changes}
        self._budget = 60 * options.minutes if options.minutes else math.inf
        self._start = self._last = 0.0, 0.0
        """The seconds and the share of the time that had passed when training began, and lately."""

    @property
    def schedules(self) -> Schedules:
        intervals, size = self.intervals, self.intervals.steps_per_iteration
        spans = {
            name: (
                first / size,
                intervals.iterations_in(min(until or ENDLESS, intervals.expected_steps)),
            )
            for name, (first, until) in self._changed.items()
        }
        total = intervals.iterations_in(intervals.expected_steps)
        return Schedules.of(self.hyperparameters, intervals.span, total, spans)

    @property
    def longest_wait(self) -> float:
        """The most seconds that may pass before the clock is read again."""
        return self._budget / REPORTS

    def begin(self, iteration: int, earlier: float, idle: float, seconds: float) -> None:
        """Start the clock, when the run's wall time is `seconds`.

        Before it was resumed the run took `earlier` seconds, of which `idle` went to compiling.
        """
        share = max(earlier - idle, 0) / max(self._budget - idle, 1e-9)
        self._start = self._last = seconds, 1 if earlier >= self._budget else share
        if iteration:
            self._set(iteration, self._start[1], ())

    def delay_start(self, seconds: float) -> None:
        """Leave out of the pace these seconds since `begin`, which went to compiling."""
        self._start = self._start[0] + seconds, self._start[1]

    def read_clock(self, iteration: int, seconds: float) -> None:
        """Note what has fallen due by the end of this iteration."""
        if math.isinf(self._budget):
            return
        (began, before), options = self._start, self._options
        share = before + (1 - before) * (seconds - began) / max(self._budget - began, 1e-9)
        periods = {"report": 1 / REPORTS}
        periods |= {} if options.checkpoint_every else {"checkpoint": 1 / CHECKPOINTS}
        if options.eval_minutes:
            periods["evaluation"] = 60 * options.eval_minutes / self._budget
        due = [name for name, x in periods.items() if share // x > self._last[1] // x]
        self._last = seconds, share
        self._set(iteration, share, tuple(due))

    def _set(self, iteration: int, share: float, due: tuple[str, ...]) -> None:
        if math.isinf(self._budget):
            return
        planned, made = self._by_steps, iteration * self._by_steps.steps_per_iteration
        self.intervals = dataclasses.replace(
            planned,
            steps=min(planned.steps, made) if share >= 1 else planned.steps,
            steps_in_time=min(ENDLESS, round(made / min(max(share, 1e-9), 1))),
            keeps_span=bool(self._options.schedule_steps),
            due=dict.fromkeys(due, iteration),
        )
