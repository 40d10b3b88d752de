import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tests.support import drive
from upslope.maths import td
from upslope.maths.distributions import Gaussian, squash


def column(*entries, dtype=np.float32):
    return np.array(entries, dtype)[:, None]


@pytest.mark.parametrize(
    ("terminated", "acted", "expected"),
    [
        ((0, 0, 0), (1, 1, 1), (2.62, 0.729, 3)),
        ((0, 0, 1), (1, 1, 1), (2.62, 0, 3)),
        ((0, 1, 0), (1, 1, 0), (1, 0, 2)),
        ((0, 0, 1), (1, 1, 0), (1, 0.81, 2)),
        ((0, 0, 1), (1, 0, 1), (1, 0.9, 1)),
    ],
    ids=["whole", "ends last", "terminated", "time limit", "next episode in reach"],
)
def test_n_step_returns(terminated, acted, expected):
    flags = column(*terminated, dtype=bool), column(*acted, dtype=bool)
    assert np.ravel(td.n_step(column(1, 0, 2), *flags, 0.9, 3)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("lam", "ending", "expected"),
    [
        (0.8, None, (3.34432, 3.006, 3.8)),
        (0, None, (1.9, 1.35, 3.8)),
        (1, None, (4.078, 3.42, 3.8)),
        (0.8, "terminated", (1.18, 0, 3.8)),
        (0.8, "truncated", (3.124, 2.7, 3.8)),
    ],
)
def test_q_lambda_equals_the_lambda_returns(lam, ending, expected):
    discounts = column(0.9, 0 if ending == "terminated" else 0.9, 0.9)
    later, ended = column(1, 3 if ending else 1.5, 2), column(0, bool(ending), 0, dtype=bool)
    returns = td.q_lambda(column(1, 0, 2), discounts, later, ended, lam)
    assert np.ravel(returns) == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.floats(-3, 3) | st.sampled_from([-2, 0, 1, 2]), min_size=4, max_size=4))
def test_projection_splits_each_mass_between_its_neighbours(positions):
    masses, support = np.float32([0.1, 0.2, 0.3, 0.4]), np.linspace(-2, 2, 5, dtype=np.float32)
    expected = np.zeros(6)
    for mass, position in zip(masses, np.clip(positions, -2, 2) + 2, strict=True):
        expected[int(position)] += mass * (1 - position % 1)
        expected[int(position) + 1] += mass * (position % 1)
    projected = td.project(masses, np.float32(positions), support)
    np.testing.assert_allclose(projected, expected[:5], atol=1e-5)


def test_the_loss_is_hubers():
    errors = np.linspace(-4, 4, 17)
    np.testing.assert_allclose(td.td_loss(errors, 1.5), special.huber(1.5, errors))
    np.testing.assert_allclose(td.td_loss(errors, None), errors**2 / 2)
    slopes = jax.grad(lambda x: td.td_loss(x, 1.5).sum())(errors)
    np.testing.assert_allclose(slopes, errors.clip(-1.5, 1.5))


def test_exploration_is_uniform_over_the_legal_actions():
    table, legal = (np.tile(x, (40_000, 1)) for x in ([1.0, 9, 3, 2], [True, False, True, True]))
    chosen = td.epsilon_greedy(drive.key(), table, legal, 0.3)
    assert np.bincount(chosen) / 40_000 == pytest.approx([0.1, 0, 0.8, 0.1], abs=0.006)
    assert not (chosen == 1).any()


def test_a_squashed_density_follows_the_change_of_variables():
    mean, log_std = np.float32([[0.3, -1, 0]] * 50), np.float32([[-0.5, 0, 2]] * 50)
    free = np.array([[True, True, False]] * 50)
    action, log_density = jax.device_get(squash(Gaussian(mean, log_std, free), drive.key()))
    moved = action[:, :2].astype(np.float64)
    density = stats.norm.pdf(np.arctanh(moved), mean[:, :2], np.exp(log_std[:, :2]))
    np.testing.assert_allclose(log_density, np.log(density / (1 - moved**2)).sum(1), atol=1e-3)
    assert not action[:, 2].any()
    far = Gaussian(mean + 60, log_std - 20, free)
    assert np.isfinite(squash(far, drive.key())[1]).all()
