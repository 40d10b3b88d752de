"""Checks of whether a seed has learned, from its rows of metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upslope.logging.metrics import Row

_LEAST_EPISODES, _FIRST_EPISODES = 20, 4
_AFTER_NO_CHANGE = (
    "Train for longer, and check that the reward depends on the actions and that the observation "
    "shows what matters."
)
_AFTER_A_FALL = (
    "Try several seeds or a lower learning_rate, or set eval_every so that the run keeps its best "
    "policy."
)


def lack_of_progress(
    rows: Sequence[Row], num_envs: int, *, was_trained: bool = False
) -> str | None:
    """A warning if the last episodes are no better than the first, and evaluations have not risen.

    A policy that `was_trained` before the run may have had nothing to gain. Only a fall counts.
    """
    scored = [row for row in rows if row["episode/count"]]
    evaluations = [row["eval/return"] for row in rows if "eval/return" in row]
    if evaluations and evaluations[-1] - evaluations[0] > 1e-3 * abs(evaluations[0]):
        return None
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
        noise += before.std * min(1, num_envs / before.episodes)
    is_paid_sooner = after.mean >= before.mean > 0 and 2 * after.length < before.length
    # Exploration can hide in training what the first evaluation already showed.
    evaluates_well = evaluations and evaluations[-1] - before.mean > noise + 2 * before.std
    # An agent that learns within a few episodes has mostly good ones among those `before`.
    first = _pooled(scored[:half], 1, max(_FIRST_EPISODES, num_envs))
    learned_at_once = first.episodes < before.episodes and (
        after.mean - first.mean > 2 * (first.std + after.std) + 1e-6 * abs(first.mean)
    )
    if after.std:  # One wild return among the first would otherwise hide any gain.
        noise = min(noise, 10 * after.std)
    if after.mean - before.mean > noise or is_paid_sooner or evaluates_well:
        return None
    change = f"the mean return went from {before.mean:.4g} to {after.mean:.4g}"
    has_fallen = before.mean - after.mean > noise
    if learned_at_once and not has_fallen:
        return None
    if was_trained:
        has_fallen &= before.mean - after.mean > 0.1 * abs(before.mean)
        return f"the init policy got worse: {change}. {_AFTER_A_FALL}" if has_fallen else None
    doubt = ", which may be noise" if after.mean > before.mean else ""
    advice = _AFTER_A_FALL if has_fallen else _AFTER_NO_CHANGE
    return f"the run ended no better than it began: {change}{doubt}. {advice}"


def recent_returns(rows: Sequence[Row]) -> tuple[float, float] | None:
    """The mean and the standard deviation of the last training episodes, if there are enough."""
    scored = [row for row in reversed(rows) if row["episode/count"]]
    last = _pooled(scored, 1, _LEAST_EPISODES) if scored else None
    return (float(last.mean), last.std) if last and last.episodes >= _LEAST_EPISODES else None


class _EpisodeSummary(NamedTuple):
    episodes: int
    mean: float
    std: float
    length: float

    @property
    def error(self) -> float:
        return self.std / math.sqrt(max(self.episodes - 1, 1))


def _pooled(rows: Sequence[Row], least_rows: int, least_episodes: int) -> _EpisodeSummary:
    """The episodes of as many leading rows as give enough of them."""
    names = ("count", "return", "return_std", "length")
    table = np.array([[row[f"episode/{name}"] for name in names] for row in rows])
    used = max(least_rows, int(np.searchsorted(table[:, 0].cumsum(), least_episodes)) + 1)
    counts, means, stds, lengths = table[:used].T
    mean = np.average(means, weights=counts)
    variance = np.average(stds**2 + (means - mean) ** 2, weights=counts)
    return _EpisodeSummary(
        int(counts.sum()), mean, math.sqrt(variance), np.average(lengths, weights=counts)
    )
