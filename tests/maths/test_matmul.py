from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upslope import remat
from upslope.backend.matmul import matmul


@pytest.mark.parametrize("outputs", [1, 3, 7])
def test_values_and_both_kinds_of_derivative_are_those_of_a_matrix_product(outputs):
    shapes = (5, 4), (4, outputs), (5, 4), (4, outputs), (5, outputs)
    random = np.random.default_rng(0)
    rows, weight, d_rows, d_weight, pull = (random.normal(size=x).astype("f") for x in shapes)

    value, change = jax.jvp(matmul, (rows, weight), (d_rows, d_weight))
    by_rows, by_weight = jax.vjp(matmul, rows, weight)[1](pull)

    np.testing.assert_allclose(value, rows @ weight, atol=1e-5)
    np.testing.assert_allclose(change, d_rows @ weight + rows @ d_weight, atol=1e-5)
    np.testing.assert_allclose(by_rows, pull @ weight.T, atol=1e-5)
    np.testing.assert_allclose(by_weight, rows.T @ pull, atol=1e-5)


def test_second_derivatives_under_vmap_are_those_of_a_matrix_product():
    random = np.random.default_rng(0)
    rows, weight, change = (random.normal(size=x).astype("f") for x in ((2, 5, 4), (4, 3), (4, 3)))

    def curvature(multiply):
        def loss(weight):
            return jnp.tanh(jax.vmap(multiply, (0, None))(rows, weight)).sum()

        return jax.jvp(jax.grad(loss), (weight,), (change,))

    np.testing.assert_allclose(curvature(matmul), curvature(jnp.matmul), atol=1e-5)


def test_rematerialisation_keeps_its_output_as_a_products():
    rows, weight = np.ones((5, 4), "f"), np.ones((4, 3), "f")

    def step(_, rows, weight):
        return None, jnp.sin(matmul(rows, weight))

    def kept(mode):
        def loss(weight):
            return remat.scan(partial(step, weight=weight), None, rows[None], mode)[1].sum()

        return [x.shape for x in jax.tree.leaves(jax.vjp(loss, weight)[1])]

    assert (1, 5, 3) in kept("products")
    assert (1, 5, 3) not in kept("marked")
