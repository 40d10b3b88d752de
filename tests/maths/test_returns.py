import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upslope.maths.returns import gae, standardize, td_errors
from upslope.maths.surrogates import clipped_surrogate, value_error


@pytest.mark.parametrize(
    ("lam", "row_1", "advantages", "targets"),
    [
        (0.8, None, [2.84432, 2.006, 2.3], [3.34432, 3.006, 3.8]),
        (0.0, None, [1.4, 0.35, 2.3], [1.9, 1.35, 3.8]),
        (1.0, None, [3.578, 2.42, 2.3], [4.078, 3.42, 3.8]),
        (0.8, "terminates", [0.68, -1, 2.3], [1.18, 0, 3.8]),
        (0.8, "truncated", [2.624, 1.7, 2.3], [3.124, 2.7, 3.8]),
    ],
)
def test_gae_by_hand(lam, row_1, advantages, targets):
    values, next_values = jnp.array([0.5, 1, 1.5]), jnp.array([1, 3 if row_1 else 1.5, 2])
    discounts = jnp.array([0.9, 0 if row_1 == "terminates" else 0.9, 0.9])
    errors = td_errors(jnp.array([1.0, 0, 2]), discounts, values, next_values)
    result = gae(errors, discounts, jnp.array([False, bool(row_1), False]), lam)
    np.testing.assert_allclose(result, advantages, atol=1e-5)
    np.testing.assert_allclose(result + values, targets, atol=1e-5)


@given(st.integers(0, 2**32 - 1), st.floats(0, 1))
def test_gae_equals_its_defining_sum(seed, lam):
    random = np.random.default_rng(seed)
    errors, ended = random.normal(size=12), random.random(12) < 0.25
    expected = np.zeros(12)
    for start in range(12):
        for t in range(start, 12):
            expected[start] += (0.9 * lam) ** (t - start) * errors[t]
            if ended[t]:
                break
    np.testing.assert_allclose(
        jax.jit(gae)(errors, np.full(12, 0.9), ended, lam), expected, atol=1e-4
    )


def test_standardising_divides_by_the_population_deviation():
    np.testing.assert_allclose(standardize(jnp.array([-7.0, 13.0])), [-1, 1])
    assert standardize(jnp.full(3, 5.0)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("advantage", "ratio", "value", "slope"),
    [(-1, 5, -5, -1), (-1, 0.5, -0.7, 0), (1, 5, 1.3, 0), (1, 0.5, 0.5, 1), (2, 1, 2, 2)],
)
def test_the_clip_by_hand(advantage, ratio, value, slope):
    result = jax.value_and_grad(clipped_surrogate)(jnp.float32(ratio), jnp.float32(advantage), 0.3)
    assert result == pytest.approx((value, slope))


def test_a_clipped_value_error_is_the_larger_one():
    values, targets, old = jnp.array([3.0, 3.0]), jnp.array([4.0, 0.0]), jnp.zeros(2)
    assert value_error(values, targets, old, None).tolist() == [1, 9]
    assert value_error(values, targets, old, 1.0).tolist() == [9, 9]
