"""From each iteration's measures to the rows of `metrics.jsonl`, and what the rows add up to."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from upslope.runners.runner import Chunk

Row = dict[str, Any]

_LEAST_EPISODES = 20
_AFTER_NO_CHANGE = (
    "Train for longer, and check that the reward depends on the actions and that the observation "
    "shows what matters."
)
_AFTER_A_FALL = (
    "Try several seeds or a lower learning_rate, or set eval_every so that the run saves its best "
    "policy."
)


class Tally(NamedTuple):
    """What has been measured since the last row. It is plain data, and goes into checkpoints."""

    sums: dict[str, list[float]]
    """For each quantity: the count, the sum and the sum of squares."""
    seconds: dict[str, float]
    iterations: int

    @classmethod
    def empty(cls) -> "Tally":
        """Nothing yet."""
        return cls({}, {}, 0)

    def plus(self, chunk: Chunk, iterations: int) -> "Tally":
        """Add iterations one by one, so that the sums do not depend on where chunks are cut."""
        sums = dict(self.sums)
        for name, table in chunk.measures.items():
            count, mean, variance = table.T
            terms = np.stack([count, count * mean, count * (variance + mean**2)], axis=1)
            sums[name] = np.vstack([sums.get(name, [0.0] * 3), terms]).cumsum(axis=0)[-1].tolist()
        seconds = {name: self.seconds.get(name, 0) + x for name, x in chunk.seconds.items()}
        return Tally(sums, seconds, self.iterations + iterations)

    def means(self) -> Row:
        """The mean of each quantity that had a value, with the count and spread of the returns."""
        row = {name: total / count for name, (count, total, _) in self.sums.items() if count}
        count, total, squares = self.sums.get("episode/return", (0, 0, 0))
        row["episode/count"] = int(count)
        if count:
            row["episode/return_std"] = math.sqrt(max(0, squares / count - (total / count) ** 2))
        return dict(sorted(row.items()))

    @property
    def mean_return(self) -> float | None:
        """Of the episodes so far, if any has ended."""
        count, total, _ = self.sums.get("episode/return", (0, 0, 0))
        return total / count if count else None

    def times(self, steps_per_iteration: int) -> Row:
        """Where the time went, and the speed."""
        speed = self.iterations * steps_per_iteration / max(sum(self.seconds.values()), 1e-9)
        parts = {f"time/{name}_seconds": round(x, 9) for name, x in self.seconds.items()}
        return {**parts, "time/steps_per_second": round(speed, 1)}


def lack_of_progress(rows: Sequence[Row], num_envs: int) -> str | None:
    """Says so if one seed's last episodes are no better than its first, within noise."""
    scored = [row for row in rows if row["episode/count"]]
    if not scored:
        return (
            "no episode ended, so there is no sign of learning. Train for longer, or give the "
            "environment a time limit."
        )
    if len(scored) < 2:
        return None
    half = len(scored) // 2
    enough = max(_LEAST_EPISODES, 2 * num_envs)
    before = _pooled(scored[:half], 1, enough)
    after = _pooled(scored[half:][::-1], len(scored) // 10, enough)
    noise = 2 * math.hypot(before.error, after.error) + 1e-6 * abs(before.mean)
    if before.length != after.length:
        # Short episodes end first, which biases the first mean by up to about this much.
        noise += before.spread * min(1, num_envs / before.episodes)
    is_paid_sooner = after.mean >= before.mean > 0 and 2 * after.length < before.length
    if after.mean - before.mean > noise or is_paid_sooner:
        return None
    doubt = ", which may be noise" if after.mean > before.mean else ""
    advice = _AFTER_A_FALL if before.mean - after.mean > noise else _AFTER_NO_CHANGE
    return (
        f"the run ended no better than it began: the mean return went from "
        f"{before.mean:.4g} to {after.mean:.4g}{doubt}. {advice}"
    )


class _Pool(NamedTuple):
    episodes: int
    mean: float
    spread: float
    length: float

    @property
    def error(self) -> float:
        return self.spread / math.sqrt(max(self.episodes - 1, 1))


def _pooled(rows: Sequence[Row], least_rows: int, least_episodes: int) -> _Pool:
    """The episodes of as many leading rows as give enough of them."""
    names = ("count", "return", "return_std", "length")
    table = np.array([[row[f"episode/{name}"] for name in names] for row in rows])
    used = max(least_rows, int(np.searchsorted(table[:, 0].cumsum(), least_episodes)) + 1)
    counts, means, spreads, lengths = table[:used].T
    mean = np.average(means, weights=counts)
    variance = np.average(spreads**2 + (means - mean) ** 2, weights=counts)
    return _Pool(int(counts.sum()), mean, math.sqrt(variance), np.average(lengths, weights=counts))
