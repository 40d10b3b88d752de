"""Comparing agents over a few seeds (Agarwal et al. 2021). Scores come as one array per task."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Scores = Sequence[NDArray[np.float64]]

_RESAMPLES = 2_000


class Interval(NamedTuple):
    """A value with its 95% interval."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Scores) -> Any:
    """The mean of the middle half of all tasks' seeds, which are on the last axis."""
    pooled = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(axis=-1)


def probability_of_improvement(ours: Scores, theirs: Scores) -> Any:
    """P(a seed of ours beats one of theirs) on a random task. A tie counts as half."""
    signs = [np.sign(x[..., None] - y[..., None, :]) for x, y in zip(ours, theirs, strict=True)]
    return np.mean([(1 + x.mean(axis=(-2, -1))) / 2 for x in signs], axis=0)


def bootstrap(statistic: Callable[..., Any], *agents: Scores) -> Interval:
    """The percentile interval, with the seeds of each task and agent drawn again apart."""
    noise = np.random.default_rng(0)
    draws = [
        statistic(*([noise.choice(x, (_RESAMPLES // 20, len(x))) for x in y] for y in agents))
        for _ in range(20)  # In parts, since comparing two agents takes the square of their seeds.
    ]
    return Interval(statistic(*agents), *np.percentile(draws, (2.5, 97.5)))


def paired_difference(gaps: NDArray[np.float64]) -> Interval:
    """The mean of differences [seeds, episodes], with a t interval over both.

    A bootstrap would not do: over two or three seeds, it cannot reach beyond their range.
    """
    means = [x for x in (gaps.mean(axis=1), gaps.mean(axis=0)) if len(x) > 1]
    parts = [special.stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / np.sqrt(len(x)) for x in means]
    half_width = np.linalg.norm(parts)
    return Interval(gaps.mean(), gaps.mean() - half_width, gaps.mean() + half_width)


def mean_curve(curves: NDArray[np.float64]) -> Interval:
    """The mean of curves [seeds, points], with the interval from drawing whole curves again."""
    seeds = len(curves)
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES)
    return Interval(curves.mean(axis=0), *np.percentile(counts @ curves / seeds, (2.5, 97.5), 0))
