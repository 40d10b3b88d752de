"""Rematerialisation changes memory and nothing else. Memory is the compiler's own count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from benchmarks.memory import remat_memory
from tests.support import drive, probes
from upslope import remat
from upslope.nets.rnn import RNN

MODES = ["marked", "products", "segments"]


def lstm_gradient(length, mode):
    """An LSTM with dropout and episode resets."""
    cell, random = RNN("lstm", 2, 8), np.random.default_rng(0)
    inputs = random.normal(size=(length, 3, 2)).astype(np.float32)
    xs = inputs, random.random((length, 3)) < 0.02, jax.random.split(drive.key(), length)

    def loss(params):
        def step(state, row):
            x, first, key = row
            state = remat.mark(cell.step(params, state, x, first))
            return state * jax.random.bernoulli(key, 0.9, state.shape), jnp.sum(state**2)

        scan = jax.lax.scan if mode == "plain" else lambda *args: remat.scan(*args, mode)
        state, outputs = scan(step, jnp.zeros((3, 16)), xs)
        return state.sum() + outputs @ jnp.linspace(0, 1, length)

    gradient = jax.jit(lambda key: jax.grad(loss)(cell.init(key)))(drive.key())
    return np.concatenate([x.ravel() for x in jax.tree.leaves(gradient)])


@pytest.mark.parametrize("length", [64, 256, 1_000, 1_024])
def test_gradients_are_unchanged(length):
    plain = lstm_gradient(length, "plain")
    for mode in MODES:
        assert np.linalg.norm(lstm_gradient(length, mode) - plain) < 1e-5 * np.linalg.norm(plain)


@pytest.mark.parametrize(
    "measure",
    drive.quick_only([remat_memory.scan_bytes, remat_memory.agent_bytes], remat_memory.scan_bytes),
)
def test_segments_grow_like_the_square_root(measure):
    plain, saved = ([measure(n, mode) for n in remat_memory.LENGTHS] for mode in (None, "segments"))
    assert remat_memory.slope(plain) > 0.9
    assert remat_memory.slope(saved) <= 0.65
    assert plain[-1] >= 5 * saved[-1]


@pytest.mark.integration
@pytest.mark.parametrize("mode", drive.quick_only(["marked", "products"], "products"))
def test_the_other_modes_save_a_constant_factor(mode):
    assert remat_memory.agent_bytes(256, mode) < 0.75 * remat_memory.agent_bytes(256, None)


def test_marks_and_products_decide_what_is_kept():
    def kept(mode, marked):
        def block(x):
            hidden = jnp.sin(jnp.ones((50, 2)) @ x)
            return jnp.sin(remat.mark(hidden) if marked else hidden)[:2]

        _, pull_back = jax.vjp(lambda x: remat.chain([block], x, mode), jnp.ones(2))
        return sum(x.shape == (50,) for x in jax.tree.leaves(pull_back))

    assert [kept("marked", False), kept("marked", True), kept("products", False)] == [0, 1, 1]


def test_a_chains_gradients_are_unchanged():
    weights = list(np.random.default_rng(0).normal(size=(7, 3, 3)).astype(np.float32))

    def loss(weights, mode):
        blocks = [lambda x, w=w: x + 0.3 * remat.mark(jnp.tanh(x @ w)) for w in weights]
        return jnp.sum(remat.chain(blocks, jnp.eye(3), mode) ** 2)

    plain, *others = (jax.jit(jax.grad(loss), static_argnums=1)(weights, x) for x in (None, *MODES))
    for gradient in others:
        drive.assert_trees_close(gradient, plain, 1e-5)


@pytest.mark.slow
def test_a_deep_chain_keeps_only_its_segments():
    plain, saved = (remat_memory.chain_bytes(100, mode) for mode in (None, "segments"))
    assert plain > 3 * saved


@pytest.mark.slow
def test_a_deep_network_in_an_agent_needs_less_memory():
    deep = {"memory": None, "hidden": (64,) * 36}
    plain, saved = (remat_memory.agent_bytes(256, mode, **deep) for mode in (None, "segments"))
    assert plain > 2 * saved


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_setting_leaves_a_run_unchanged(mode):
    shape = {"memory": "gru", "hidden": (8,) * 5, "rollout_steps": 14}
    plain, saved = (
        drive.train(drive.small(remat=x, **shape), probes.Lottery) for x in (None, mode)
    )
    drive.assert_trees_close(drive.weights(saved.policy), drive.weights(plain.policy), 1e-4)


@pytest.mark.slow
def test_the_setting_reaches_images_and_trust_regions():
    plain, saved = (
        drive.train(
            drive.small(up.TRPO, remat=x, memory="gru", cg_steps=3), probes.Everything, steps=64
        )
        for x in (None, "segments")
    )
    drive.assert_trees_close(drive.weights(saved.policy), drive.weights(plain.policy), 1e-3)


def test_bad_arguments_are_refused():
    with pytest.raises(up.UpslopeError, match="Valid: marked, products, segments"):
        remat.scan(lambda c, x: (c, x), 0.0, jnp.ones(3), "sqrt")
    with pytest.raises(up.UpslopeError, match="one length"):
        remat.scan(lambda c, x: (c, x), 0.0, None)
