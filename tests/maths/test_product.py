import jax
import numpy as np
import pytest

from upslope.maths.product import product


@pytest.mark.parametrize("outputs", [1, 3, 7])
def test_values_and_both_kinds_of_derivative_are_those_of_a_matrix_product(outputs):
    shapes = (5, 4), (4, outputs), (5, 4), (4, outputs), (5, outputs)
    random = np.random.default_rng(0)
    rows, weight, d_rows, d_weight, pull = (random.normal(size=x).astype("f") for x in shapes)

    value, change = jax.jvp(product, (rows, weight), (d_rows, d_weight))
    by_rows, by_weight = jax.vjp(product, rows, weight)[1](pull)

    np.testing.assert_allclose(value, rows @ weight, atol=1e-5)
    np.testing.assert_allclose(change, d_rows @ weight + rows @ d_weight, atol=1e-5)
    np.testing.assert_allclose(by_rows, pull @ weight.T, atol=1e-5)
    np.testing.assert_allclose(by_weight, rows.T @ pull, atol=1e-5)
