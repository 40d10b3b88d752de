import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import upslope as up
from upslope.rules import Objective, trust_region
from upslope.rules.trust_regions import conjugate_gradients


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def mean_index(logits):
    return jax.nn.softmax(logits) @ jnp.arange(5.0)


def kl(old, new):
    return jax.nn.softmax(old) @ (jax.nn.log_softmax(old) - jax.nn.log_softmax(new))


@functools.partial(jax.jit, static_argnames="cost")
def step(logits, damping=0.1, scale=1.0, max_kl=0.01, cost=mean_index):
    objective = Objective(lambda x: {"cost": scale * cost(x)}, lambda x: kl(logits, x))
    moved, _, report = trust_region(max_kl, damping=damping).step(objective, logits, ())
    return moved, report.metrics


@pytest.mark.parametrize(
    ("damping", "length", "first_kl", "cost", "steps", "just_before"),
    [(0.0, 0.2, 0.009978, 1.80086, 19, 0.9897), (0.1, 0.163299, 0.006657, 1.83717, 22, 0.9851)],
)
def test_five_logits_by_hand(float64, damping, length, first_kl, cost, steps, just_before):
    logits, metrics = step(jnp.zeros(5), damping)
    np.testing.assert_allclose(logits, length * np.array([1, 0.5, 0, -0.5, -1]), atol=1e-6)
    assert metrics["kl"] == pytest.approx(first_kl, abs=1e-6)
    assert mean_index(logits) == pytest.approx(cost, abs=1e-5)
    assert metrics["gain_ratio"] == pytest.approx((2 - cost) / length, abs=1e-4)
    chances = [jax.nn.softmax(logits)[0]]
    while chances[-1] <= 0.99:
        logits, metrics = step(logits, damping)
        assert (metrics["accepted"], metrics["tries"]) == (1, 1)
        chances.append(jax.nn.softmax(logits)[0])
    assert (len(chances), chances[-2]) == (steps, pytest.approx(just_before, abs=1e-4))


def test_the_first_step_in_float32():
    np.testing.assert_allclose(step(jnp.zeros(5))[0], 0.163299 * np.linspace(1, -1, 5), atol=1e-5)


UNEVEN = np.array([1, 0, -1, 0.5, -0.5])


def test_the_step_is_the_natural_gradient(float64):
    logits, metrics = step(UNEVEN, damping=0.0)
    np.testing.assert_allclose(np.diff(logits - UNEVEN), -0.095409, atol=1e-6)
    assert (metrics["kl"], mean_index(logits)) == pytest.approx((0.009784, 1.23366), abs=1e-5)


def test_the_scale_of_the_loss_hardly_matters(float64):
    plain, large, small = (step(np.zeros(5), 0.1, scale)[0] for scale in (1.0, 1e3, 1e-3))
    assert np.abs(large - plain).max() < 1e-6
    assert 1e-4 < np.abs(small - plain).max() < 1e-3


def test_the_damping_is_linear_and_matches_a_dense_solve(float64):
    random = np.random.default_rng(0)
    start = {"w": random.normal(size=(5, 5)), "b": random.normal(size=5)}
    inputs, costs = random.normal(size=(2, 8, 5))
    flat, unravel = jax.flatten_util.ravel_pytree(start)

    def logits(params):
        return inputs @ params["w"] + params["b"][None]

    def loss(params):
        return jnp.sum(jax.nn.softmax(logits(params)) * costs)

    def divergence(params):
        return jax.vmap(kl)(jnp.asarray(logits(start)), logits(params)).mean()

    fisher = jax.jit(jax.hessian(lambda x: divergence(unravel(x))))(flat) + 0.1 * np.eye(30)
    direction = np.linalg.solve(fisher, jax.jit(jax.grad(lambda x: loss(unravel(x))))(flat))
    expected = flat - np.sqrt(0.02 / (direction @ fisher @ direction)) * direction
    objective = Objective(lambda params: {"loss": loss(params)}, divergence)
    moved, _, report = jax.jit(lambda p: trust_region(cg_steps=60).step(objective, p, ()))(start)
    np.testing.assert_allclose(jax.flatten_util.ravel_pytree(moved)[0], expected, atol=1e-6)
    assert report.metrics["cg_residual"] <= 1e-6


def test_conjugate_gradients_stop_at_a_direction_without_curvature():
    for curvatures in ([0.0, 0.0], [-1.0, -2.0]):
        x, residual = conjugate_gradients(lambda v, c=curvatures: jnp.array(c) * v, jnp.ones(2), 9)
        assert (x.tolist(), residual) == ([0, 0], 1)
    x, residual = conjugate_gradients(lambda v: 2 * v, jnp.ones(2), 9)  # Exact after one round.
    assert (x.tolist(), residual) == ([0.5, 0.5], 0)


HOPELESS = {
    "zero gradient": lambda x: 0 * x.sum(),
    "NaN gradient": lambda x: jnp.sqrt(x[0] - x[0]),
    "unimprovable": lambda x: x[0] - jax.lax.stop_gradient(x[0]),
    "NaN everywhere else": lambda x: x[0] + jnp.where(x[0] == 1, 0, jnp.nan),
    "minus infinity elsewhere": lambda x: x[0] + jnp.where(x[0] == 1, 0, -jnp.inf),
}


@pytest.mark.parametrize("name", HOPELESS)
def test_with_no_acceptable_step_the_weights_are_bit_identical(name):
    start = np.array([1, -0.0, 1e-30, 0.1, -3], np.float32)
    logits, metrics = step(start, cost=HOPELESS[name])
    assert np.asarray(logits).tobytes() == start.tobytes()
    assert (metrics["accepted"], metrics["tries"], metrics["kl"]) == (0, 15, 0)


def test_the_line_search_shrinks_until_the_loss_falls():
    """The full step is 1, and the loss is lower only within 0.6. 0.8**3 is the first inside."""
    objective = Objective(lambda x: {"loss": (x - 0.3) ** 2}, lambda x: 0.01 * x**2)
    moved, _, report = trust_region(0.0101, damping=0.0002).step(objective, jnp.float32(0), ())
    assert (moved, report.metrics["tries"]) == (pytest.approx(0.512, rel=1e-5), 4)


@given(st.integers(0, 2**32 - 1), st.floats(1e-3, 3), st.sampled_from([0.0, 1e-3, 0.1]))
def test_an_accepted_step_is_inside_the_bound_and_lowers_the_loss(seed, max_kl, damping):
    start = np.random.default_rng(seed).normal(0, 2, 5).astype(np.float32)
    logits, metrics = step(start, damping, max_kl=max_kl)
    assert metrics["accepted"] or not damping
    if metrics["accepted"]:
        assert kl(start, logits) <= max_kl * (1 + 1e-4)
        assert mean_index(logits) < mean_index(start)


@pytest.mark.parametrize(
    "options", [{"max_kl": 0}, {"damping": -1}, {"shrink": 1}, {"tries": 0}, {"cg_steps": 1.5}]
)
def test_bad_numbers_are_refused(options):
    with pytest.raises(up.UpslopeError, match=f"{next(iter(options))} must be"):
        trust_region(**options)
