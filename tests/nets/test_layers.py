import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tests.support import drive
from upslope.core.counter import Counter
from upslope.core.spaces import Space
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.cnn import ConvNet, convolve_by_product, convolve_natively
from upslope.nets.layers import Layers
from upslope.nets.policies import PolicyHead, ValueHead, rescaled
from upslope.nets.rnn import RNN

KEY = drive.key()
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def shaken(params):
    return jax.tree.map(lambda x: 0.5 * noise(*x.shape), params)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
@pytest.mark.parametrize("filters", [2, 40])  # Sliced after the product, and before it.
def test_both_forms_of_convolution_agree(size, stride, filters):
    images, kernel = noise(2, 19, 22, 3), noise(size, size, 3, filters)

    def result(convolve):
        output, pull_back = jax.vjp(lambda *x: convolve(*x, stride), images, kernel)
        return output, *pull_back(jnp.cos(output))

    results = (
        jax.jit(result, static_argnums=0)(f) for f in (convolve_by_product, convolve_natively)
    )
    for ours, native in zip(*results, strict=True):
        np.testing.assert_allclose(ours, native, atol=1e-3)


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


def test_a_composite_actions_probabilities_sum_to_one():
    space = spaces.Dict(b=spaces.MultiDiscrete([[2], [3]]), a=spaces.Tuple([spaces.MultiBinary(2)]))
    head = PolicyHead(Space(space, "action"), Layers(3, (4,), "tanh"))
    params = shaken(jax.eval_shape(head.init, KEY, 1.0))
    choices = np.array(list(itertools.product(range(2), range(2), range(2), range(3))))
    action = {"a": (choices[:, :2],), "b": choices[:, 2:, None]}
    mask = np.tile(np.array([1, 1, 1, 1, 1, 1, 1, 0, 1], bool), (24, 1))
    policy = head(params, np.tile(noise(3), (24, 1)), mask)
    chances = np.exp(policy.log_prob(action))
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    assert np.array_equal(chances == 0, choices[:, 3] == 1)
    legal = chances[chances > 0]
    assert policy.entropy()[0] == pytest.approx(-(legal * np.log(legal)).sum(), rel=1e-5)


def test_new_units_change_the_critics_values_only_by_the_shift():
    head = ValueHead(Layers(3, (4,), "tanh"))
    params, features = shaken(jax.eval_shape(head.init, KEY)), noise(5, 3)
    old = RunningMeanStd(Counter.of(9), jnp.float32(-40), jnp.float32(9))
    new = RunningMeanStd(Counter.of(18), jnp.float32(7), jnp.float32(100))
    after = 7 + 10 * head(rescaled(params, old, new, 0.5), features)
    np.testing.assert_allclose(after, -39.5 + 3 * head(params, features), rtol=1e-5)
