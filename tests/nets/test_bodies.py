import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, numpy_nets
from upslope.agent import (
    MLP,
    BatchNormLayers,
    Layers,
    ResidualLayers,
    SphericalLayers,
    with_batch_statistics,
)
from upslope.nets import batch_norm, residual
from upslope.nets.layers import project_weights

close = functools.partial(np.testing.assert_allclose, atol=1e-4)
ROWS = np.float32(np.random.default_rng(0).normal(size=(6, 3)))


def shaken(network):
    noise = np.random.default_rng(1)
    params = jax.jit(network.init_params)(drive.key())
    return network.with_params(
        jax.tree.map(lambda x: np.float32(x + noise.uniform(-0.3, 0.3, x.shape)), params)
    )


def running(mean, std, updates=0):
    return batch_norm.BatchStatistics(jnp.array([mean]), jnp.array([std**2]), jnp.float32(updates))


def scores(values, statistics, valid=None):
    rows = jnp.array(values, jnp.float32)[:, None]
    return batch_norm.batch_normalize(rows, statistics, valid, epsilon=0)[0][:, 0]


def test_a_joint_pass_keeps_two_halves_of_a_batch_apart():
    close(scores([1, 3, 5, 7], running(0.0, 1.0)), [-1.3416, -0.4472, 0.4472, 1.3416])
    for half in ([1, 3], [5, 7]):
        close(scores(half, running(0.0, 1.0)), [-1, 1])


def test_renormalization_starts_after_100_000_updates():
    close(scores([1, 3], running(0.0, 4.0, 99_999)), [-1, 1])
    close(scores([1, 3], running(0.0, 4.0, 100_000)), [0.1667, 0.8333])


def test_padding_is_left_out_of_the_statistics():
    close(scores([1, 3, 900], running(0.0, 1.0), jnp.array([True, True, False]))[:2], [-1, 1])


def test_batch_normalization_in_both_modes():
    network = shaken(MLP(BatchNormLayers(3, (5, 4), "relu"), 2))
    close(network(ROWS), numpy_nets.batch_normalized(network.params, ROWS, False)[0])
    outputs, after = with_batch_statistics(network, lambda x: x(ROWS))
    expected, statistics = numpy_nets.batch_normalized(network.params, ROWS, True)
    close(outputs, expected)
    for layer, moved in zip(after.params["hidden"], statistics, strict=True):
        close(np.array(layer["statistics"][:2]), moved)


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_take_no_gradient(training):
    network = shaken(MLP(BatchNormLayers(3, (5,), "relu"), 2))

    def total(params):
        bound = network.with_params(params)
        outputs = with_batch_statistics(bound, lambda x: x(ROWS))[0] if training else bound(ROWS)
        return jnp.square(outputs).sum()

    for layer in jax.jit(jax.grad(total))(network.params)["hidden"]:
        assert layer["gain"].any()
        assert not any(x.any() for x in layer["statistics"])


def test_the_sphere_keeps_the_size_of_its_input():
    close(residual.embed(jnp.array([[4.0], [8.0]])), [[0.8, 0.6], [0.9363, 0.3511]])
    close(residual.interpolate(*jnp.eye(2), jnp.full(2, 0.25)), [0.9487, 0.3162])


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [(ResidualLayers, numpy_nets.residual), (SphericalLayers, numpy_nets.spherical)],
)
def test_residual_bodies(kind, oracle):
    network = shaken(MLP(kind(3, (8, 8), "relu"), 2, 1))
    close(jax.jit(network.forward)(ROWS), oracle(network.params, ROWS))
    with pytest.raises(up.UpslopeError, match=r"one width, not \(8, 4\)"):
        kind(3, (8, 4), "relu")


def test_the_sphere_starts_as_published():
    first, block, _ = SphericalLayers(3, (16, 16), "relu").init(drive.key())
    close(first["gain"], (2 / 16) ** 0.5)
    close(block["expand"]["gain"], (2 / 16) ** 0.5 / 2)
    close(block["step"], 1 / 4)
    close(block["contract"]["weight"].T @ block["contract"]["weight"], np.eye(16))


def test_projection_scales_each_units_incoming_weights_and_spares_zeros():
    layer = {"weight": jnp.array([[3.0, 0, 0], [4, 2, 0]]), "bias": jnp.full(3, 7.0)}
    projected = project_weights([layer])[0]
    close(projected["weight"].T, [[0.6, 0.8], [0, 1], [0, 0]])
    close(projected["bias"], 7)


def test_projection_leaves_the_output_layer_free():
    network = shaken(MLP(Layers(3, (5,), "relu", projected=True), 2))
    params = network.project(network.params)
    close(np.linalg.norm(params["hidden"][0]["weight"], axis=0), 1)
    close(params["output"]["weight"], network.params["output"]["weight"])
