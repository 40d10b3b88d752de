"""When to log, evaluate and checkpoint. Intervals count transitions, rounded up to iterations."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

REPORTS, CHECKPOINTS = 100, 10
ENDLESS = 10**18
_LONGEST_REPORT_STEPS = 100_000


@dataclass(frozen=True)
class Intervals:
    """Something is due after the iteration that crosses a multiple of its interval, and at the end.

    Without a budget of minutes none of it depends on a clock, so a resumed run reports where an
    unbroken one does.
    """

    steps_per_iteration: int
    steps: int
    schedule_steps: int
    eval_every: int | None
    checkpoint_every: int | None
    _: KW_ONLY
    steps_in_time: int = ENDLESS
    """The steps that the budget of minutes allows, at the pace so far."""
    keeps_span: bool = False
    """Whether schedules span `schedule_steps` whatever the clock says."""
    evaluates_last: bool = False
    due: Mapping[str, int] = field(default_factory=dict)
    """The iteration at which the clock has called for a "report", "evaluation" or "checkpoint"."""

    @property
    def last(self) -> int:
        """The number of iterations in the run."""
        return self.iterations_in(self.steps)

    @property
    def expected_steps(self) -> int:
        """The transitions that the run is set to make."""
        return self.iterations_in(min(self.steps, self.steps_in_time)) * self.steps_per_iteration

    @property
    def span(self) -> int:
        """The iterations that schedules span."""
        in_time = ENDLESS if self.keeps_span else self.steps_in_time
        return self.iterations_in(min(self.schedule_steps, in_time))

    def iterations_in(self, steps: int) -> int:
        """Transitions rounded up to whole iterations."""
        return -(-steps // self.steps_per_iteration)

    def share_at(self, iterations: int) -> float:
        """The fraction of the schedules' span that has passed after `iterations`."""
        return iterations / self.span

    def next_evaluation(self, after: int) -> int | None:
        """The first iteration past `after` that ends with an evaluation."""
        if not (self.eval_every or self.evaluates_last):
            return None
        return self._next("evaluation", self.eval_every or self.steps, after)

    def next_report(self, after: int) -> int:
        """The first iteration past `after` that logs a row. The run's first always does."""
        interval = min(max(1, self.schedule_steps // REPORTS), _LONGEST_REPORT_STEPS)
        regular = self._next("report", interval, after) if after else 1
        return min(regular, self.next_evaluation(after) or regular)

    def next_checkpoint(self, after: int) -> int:
        """The first iteration past `after` that ends with a checkpoint."""
        interval = self.checkpoint_every or max(1, self.steps // CHECKPOINTS)
        return self._next("checkpoint", interval, after)

    def _next(self, kind: str, interval: int, after: int) -> int:
        if (called := self.due.get(kind, 0)) > after:
            return called
        multiple = (after * self.steps_per_iteration // interval + 1) * interval
        return min(self.iterations_in(multiple), self.last)
