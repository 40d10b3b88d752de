"""From each iteration's measures to the rows of `metrics.jsonl`."""

import math
from typing import Any, NamedTuple

import numpy as np

from upslope.runners.base import RESTARTS, UNSPLIT, Chunk

Row = dict[str, Any]


class MetricsAccumulator(NamedTuple):
    """What has been measured since the last row. It is plain data, and goes into checkpoints."""

    sums: dict[str, list[float]]
    """For each quantity: the count, the sum and the sum of squares."""
    seconds: dict[str, float]
    iterations: int

    @classmethod
    def empty(cls) -> "MetricsAccumulator":
        return cls({}, {}, 0)

    def plus(self, chunk: Chunk, iterations: int) -> "MetricsAccumulator":
        """Add iterations one by one, so that the sums do not depend on where chunks are cut."""
        sums = dict(self.sums)
        for name, table in chunk.measures.items():
            count, mean, variance = table.T
            terms = np.stack([count, count * mean, count * (variance + mean**2)], axis=1)
            sums[name] = np.vstack([sums.get(name, [0.0] * 3), terms]).cumsum(axis=0)[-1].tolist()
        seconds = {name: self.seconds.get(name, 0) + x for name, x in chunk.seconds.items()}
        return MetricsAccumulator(sums, seconds, self.iterations + iterations)

    def means(self) -> Row:
        """The mean of each quantity that had a value, with the returns' count and std."""
        row = {name: total / count for name, (count, total, _) in self.sums.items() if count}
        count, total, squares = self.sums.get("episode/return", (0, 0, 0))
        row["episode/count"] = int(count)
        row |= {RESTARTS: int(self.sums[RESTARTS][0])} if RESTARTS in row else {}
        if count:
            row["episode/return_std"] = math.sqrt(max(0, squares / count - (total / count) ** 2))
        return dict(sorted(row.items()))

    @property
    def mean_return(self) -> float | None:
        """The mean return of the episodes since the last row, if any has ended."""
        count, total, _ = self.sums.get("episode/return", (0, 0, 0))
        return total / count if count else None

    def times(self, steps_per_iteration: int) -> Row:
        """Where the time went, and the speed."""
        speed = self.iterations * steps_per_iteration / max(sum(self.seconds.values()), 1e-9)
        parts = {f"time/{name}_seconds": round(x, 9) for name, x in self.seconds.items()}
        parts = {} if UNSPLIT in self.seconds else parts
        return {**parts, "time/steps_per_second": round(speed, 1)}
