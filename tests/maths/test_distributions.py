import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from tests.support import drive
from upslope.maths.distributions import Categorical, Gaussian, squash, squashed_log_prob

LOGITS, OTHER_LOGITS = np.array([0.3, 9.0, -1.0, 1.2]), np.array([1.0, 0.0, 0.5, -2.0])
LEGAL = np.array([True, False, True, True])


def categorical(logits, legal=LEGAL):
    return Categorical.of(jnp.asarray(logits)[None], legal[None])


def test_a_masked_categorical_matches_scipy_on_the_legal_choices():
    ours, p, q = categorical(LOGITS), *(special.softmax(x[LEGAL]) for x in (LOGITS, OTHER_LOGITS))
    chances = [np.exp(ours.log_prob(jnp.array([i]))) for i in range(4)]
    np.testing.assert_allclose(chances, np.insert(p, 1, 0), atol=1e-6)
    assert ours.entropy() == pytest.approx(stats.entropy(p), rel=1e-5)
    assert ours.kl(categorical(OTHER_LOGITS)) == pytest.approx(stats.entropy(p, q), rel=1e-5)
    assert ours.mode().tolist() == [3]
    draws = jax.vmap(ours.sample)(jax.random.split(drive.key(), 20_000))
    counts = np.bincount(draws[:, 0], minlength=4)
    assert counts[1] == 0
    assert stats.chisquare(counts[LEGAL], p * 20_000).pvalue > 0.001


@pytest.mark.parametrize("legal", [LEGAL, np.zeros(4, bool)])
def test_masked_logits_get_no_gradient_and_nothing_is_nan(legal):
    gradient = jax.grad(lambda logits: categorical(logits, legal).entropy())(LOGITS)
    assert np.isfinite(gradient).all()
    assert not gradient[~legal].any()


def test_a_gaussian_matches_scipy_on_its_free_entries():
    free = jnp.array([True, False])
    ours = Gaussian(jnp.array([0.5, 3.0]), jnp.log(jnp.array([0.7, 9.0])), free)
    other = Gaussian(jnp.array([-0.2, 0.0]), jnp.log(jnp.array([1.3, 1.0])), free)
    p, q = stats.norm(0.5, 0.7), stats.norm(-0.2, 1.3)
    assert ours.log_prob(jnp.array([1.1, 0.0])) == pytest.approx(p.logpdf(1.1), rel=1e-5)
    assert ours.entropy() == pytest.approx(p.entropy(), rel=1e-5)
    kl = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -10, 10)[0]
    assert ours.kl(other) == pytest.approx(kl, rel=1e-5)
    draws = jax.vmap(ours.sample)(jax.random.split(drive.key(), 5_000))
    assert stats.kstest(draws[:, 0], p.cdf).pvalue > 0.001
    assert not draws[:, 1].any()


def test_the_squashed_log_prob_is_the_derivative_of_the_distribution_function():
    values, normal = np.linspace(-0.99, 0.99, 23), stats.norm(0.5, 0.7)
    parts = np.float32([0.5, 3]), np.log(np.float32([0.7, 9])), np.array([True, False])
    gaussian = Gaussian(*(np.tile(x, (23, 1)) for x in parts))
    log_prob = jax.jit(squashed_log_prob)
    lower, upper = (normal.cdf(np.arctanh(values + step)) for step in (-1e-6, 1e-6))
    found = log_prob(gaussian, np.column_stack([values, 0 * values]))
    np.testing.assert_allclose(found, np.log((upper - lower) / 2e-6), atol=1e-4)

    samples, expected = jax.jit(squash)(gaussian, drive.key())
    np.testing.assert_allclose(log_prob(gaussian, samples), expected, atol=1e-4)
    assert np.isfinite(log_prob(gaussian, np.sign(samples))).all()
