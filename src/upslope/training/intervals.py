"""When to log, evaluate and checkpoint. Intervals count transitions, rounded up to iterations."""

from dataclasses import dataclass

_REPORTS = 100
_LONGEST_REPORT_STEPS = 100_000
_CHECKPOINTS = 10


@dataclass(frozen=True)
class Intervals:
    """Something is due after the iteration that crosses a multiple of its interval, and at the end.

    None of it depends on a clock, so a resumed run reports where an unbroken one does.
    """

    steps_per_iteration: int
    steps: int
    schedule_steps: int
    eval_every: int | None
    checkpoint_every: int | None

    @property
    def last(self) -> int:
        """The number of iterations in the run."""
        return self.iterations_in(self.steps)

    def iterations_in(self, steps: int) -> int:
        """Transitions rounded up to whole iterations."""
        return -(-steps // self.steps_per_iteration)

    def share_at(self, iterations: int) -> float:
        """The fraction of the schedules' span that has passed after `iterations`."""
        return iterations / self.iterations_in(self.schedule_steps)

    def next_evaluation(self, after: int) -> int | None:
        """The first iteration past `after` that ends with an evaluation."""
        return self._next(self.eval_every, after) if self.eval_every else None

    def next_report(self, after: int) -> int:
        """The first iteration past `after` that logs a row. The run's first always does."""
        interval = min(max(1, self.schedule_steps // _REPORTS), _LONGEST_REPORT_STEPS)
        regular = self._next(interval, after) if after else 1
        return min(regular, self.next_evaluation(after) or regular)

    def next_checkpoint(self, after: int) -> int:
        """The first iteration past `after` that ends with a checkpoint."""
        return self._next(self.checkpoint_every or max(1, self.steps // _CHECKPOINTS), after)

    def _next(self, interval: int, after: int) -> int:
        multiple = (after * self.steps_per_iteration // interval + 1) * interval
        return min(self.iterations_in(multiple), self.last)
