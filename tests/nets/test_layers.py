import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import drive
from upslope.nets.cnn import ConvNet, convolve_by_product, convolve_large_on_cpu, convolve_natively
from upslope.nets.layers import Layers
from upslope.nets.rnn import RNN

KEY = drive.key()
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def shaken(params):
    return jax.tree.map(lambda x: 0.5 * noise(*x.shape), params)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
@pytest.mark.parametrize("filters", [2, 40])  # Sliced after the product, and before it.
@pytest.mark.parametrize("ours", [convolve_by_product, convolve_large_on_cpu])
def test_the_forms_of_convolution_agree(size, stride, filters, ours):
    images, kernel = noise(2, 19, 22, 3), noise(size, size, 3, filters)

    def result(form):
        output, pull_back = jax.vjp(lambda *x: form(*x, stride), images, kernel)
        return output, *pull_back(jnp.cos(output))

    results = (jax.jit(result, static_argnums=0)(f) for f in (ours, convolve_natively))
    for value, native in zip(*results, strict=True):
        np.testing.assert_allclose(value, native, atol=1e-3)


@pytest.mark.parametrize("shape", [(5, 7, 1), (19, 17, 2), (43, 40, 1)])
def test_every_pixel_is_seen(shape):
    net = ConvNet(shape)
    params = jax.tree.map(lambda x: np.full(x.shape, 0.01, "f"), jax.eval_shape(net.init, KEY))
    assert jax.jit(jax.grad(lambda image: net(params, image).sum()))(np.ones(shape, "f")).all()


def test_layer_normalisation_matches_equinox():
    layers, x = Layers(3, (5,), "tanh", layer_norm=True), noise(4, 3)
    (params,) = shaken(layers.init(KEY))
    theirs = jax.vmap(eqx.nn.LayerNorm(5))(x @ params["weight"] + params["bias"])
    expected = np.tanh(np.asarray(theirs) * params["gain"] + params["offset"])
    np.testing.assert_allclose(layers([params], x), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_cells_match_equinox(kind):
    memory = RNN(kind, 3, 4)
    params = shaken(jax.eval_shape(memory.init, KEY))
    fed_bias = params["state"]["bias"]
    bias = params["input"]["bias"] + np.repeat(np.arange(len(fed_bias) // 4) == 1, 4)
    state, x = noise(memory.state_size), noise(3)
    cell = (eqx.nn.GRUCell if kind == "gru" else eqx.nn.LSTMCell)(3, 4, key=KEY)
    weights = params["input"]["weight"].T, params["state"]["weight"].T
    cell = eqx.tree_at(lambda c: (c.weight_ih, c.weight_hh), cell, weights)
    if kind == "gru":
        biases = bias + np.r_[fed_bias[:8], np.zeros(4)], fed_bias[8:]
        expected = eqx.tree_at(lambda c: (c.bias, c.bias_n), cell, biases)(x, state)
    else:
        cell = eqx.tree_at(lambda c: c.bias, cell, bias + fed_bias)
        expected = np.concatenate(cell(x, (state[:4], state[4:])))
    np.testing.assert_allclose(memory.step(params, state, x, jnp.bool(False)), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_nothing_carries_across_an_episode_start(kind):
    memory = RNN(kind, 3, 4)
    params = shaken(jax.eval_shape(memory.init, KEY))
    inputs, firsts = noise(8, 1, 3), (np.arange(8) == 3)[:, None]
    changed = np.concatenate([noise(1, 1, 3), inputs[1:]])
    before, after = (
        memory.unroll(params, noise(1, memory.state_size), x, firsts) for x in (inputs, changed)
    )
    assert (before[:3] != after[:3]).all()
    assert np.array_equal(before[3:], after[3:])
