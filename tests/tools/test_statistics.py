import numpy as np
import pytest
from scipy import stats

from upslope.tools.report.statistics import (
    bootstrap,
    interquartile_mean,
    mean_curve,
    probability_of_improvement,
)

NOISE = np.random.default_rng(0)


@pytest.mark.parametrize("size", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(size):
    tasks = list(NOISE.normal(size=(3, size)))
    assert interquartile_mean(tasks) == pytest.approx(stats.trim_mean(np.ravel(tasks), 0.25))


def test_the_chance_to_beat_is_the_mean_of_mann_whitneys_statistic():
    ours, theirs = NOISE.integers(4, size=(3, 5)), NOISE.integers(5, size=(3, 8))
    expected = stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 40
    assert probability_of_improvement(list(ours), list(theirs)) == pytest.approx(expected)


def test_the_interval_is_scipys_stratified_one():
    tasks = NOISE.normal(size=(2, 20)) + np.array([[0], [5]])
    pooled = lambda *x, axis: stats.trim_mean(np.concatenate(x, axis), 0.25, axis)  # noqa: E731
    theirs = stats.bootstrap(tasks, pooled, method="percentile", rng=0).confidence_interval
    assert bootstrap(interquartile_mean, list(tasks))[1:] == pytest.approx(theirs, abs=0.04)


def test_no_seed_is_drawn_for_another_task():
    assert bootstrap(interquartile_mean, [np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_a_curves_interval_is_about_two_standard_errors():
    curves = NOISE.normal(size=(100, 3))
    _, low, high = mean_curve(curves)
    np.testing.assert_allclose((high - low) / 2, 1.96 * stats.sem(curves), rtol=0.1)
