import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import upslope as up
from upslope.rules import Objective, bisector, descend, pruned, trust_region
from upslope.rules.surgery import cubic, erk_sparsities, order_statistic

STILL, EVERY_STEP = optax.sgd(0), {"refresh_decay": 0}
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jnp.float32(RANDOM.normal(size=shape))


def run(rule, loss, params, steps, state=None):
    """The last state, and the parameters and metrics after each step."""

    def step(carry, _):
        params, state, report = rule.step(Objective(lambda x: {"loss": loss(x)}), *carry)
        return (params, state), (params, report.metrics)

    start = params, rule.init(params) if state is None else state
    (_, state), (history, metrics) = jax.lax.scan(step, start, length=steps)
    return state, history, metrics


def with_mask(rule, params, kept, dense):
    state = rule.init(params)
    ((name, cut),) = state.cuts.items()
    return state._replace(cuts={name: cut._replace(kept=[kept], dense=[dense])})


def nothing(params):
    return 0 * sum(x.sum() for x in jax.tree.leaves(params))


@pytest.mark.parametrize("splice", [True, False])
def test_the_gradient_is_taken_at_the_masked_weights_and_reaches_every_dense_one(splice):
    x, y, dense, kept = normal(9, 4), normal(9, 3), normal(4, 3), normal(4, 3) > 0
    rule = pruned(optax.sgd(1), threshold=1, splice=splice, start_updates=5)
    start = with_mask(rule, dense, kept, dense)
    state, history, _ = run(rule, lambda w: 0.5 * ((x @ w - y) ** 2).sum(), dense * kept, 1, start)
    gradient = x.T @ (x @ (dense * kept) - y) * (1 if splice else kept)
    np.testing.assert_allclose(dense - state.cuts[""].dense[0], gradient, atol=1e-5)
    np.testing.assert_allclose(history[0], (dense - gradient) * kept, atol=1e-5)


def test_weight_decay_shrinks_masked_weights_too():
    rule = pruned(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1)), threshold=100)
    state, history, _ = run(rule, nothing, jnp.ones((2, 2)), 3)
    assert not history.any()
    assert (state.cuts[""].dense[0] == 1 / 8).all()


def test_masks_hold_inside_the_band():
    dense = jnp.array([[0.89, -0.91, 1.09, -1.11]] * 2)
    kept = jnp.array([[True] * 4, [False] * 4])
    rule = pruned(STILL, threshold=1, **EVERY_STEP)
    _, history, metrics = run(rule, nothing, dense * kept, 1, with_mask(rule, dense, kept, dense))
    assert (history[0] != 0).tolist() == [[False, True, True, True], [False, False, False, True]]
    assert (metrics["sparsity"][0], metrics["splices"][0]) == (0.5, 1)


@pytest.mark.parametrize("mode", [{"threshold": 0.5, **EVERY_STEP}, {"sparsity": 0.5}])
def test_masks_change_only_between_the_start_and_the_stop(mode):
    times = {"start_updates": 3, "ramp_updates": 0, "stop_updates": 9, "period_updates": 1}
    rule, pull = pruned(optax.sgd(0.3), **mode, **times), normal(30, 30)
    _, history, _ = run(rule, lambda w: (w * pull).sum(), 3 * pull + normal(30, 30), 15)
    masks = np.concatenate([np.ones((1, 30, 30), bool), history != 0])
    assert np.flatnonzero((masks[1:] != masks[:-1]).any(axis=(1, 2))).tolist() == [*range(3, 9)]


def test_a_layer_expects_2197_7_refreshes_and_layers_draw_apart():
    flip = optax.stateless(lambda _, w: jax.tree.map(lambda x: jnp.where(x > 1, -2.0, 2.0), w))
    assert pruned(flip, threshold=1).surgery.refresh_chance(np.arange(8_000)).sum() == (
        pytest.approx(2197.7, abs=0.05)
    )
    # One weight of each pair is large, in turns, so a refresh splices unless it finds no change.
    params = {name: jnp.array([[0.0, 2.0]]) for name in "ab"}
    state, _, metrics = run(pruned(flip, threshold=1), nothing, params, 9_000)
    chances = 1 / (1 + 1e-3 * np.arange(8_000))
    expected, even = 0.0, 1.0  # The chance that the last refresh was at an even step.
    for step, chance in enumerate(chances[1:], 1):
        expected += chance * (even if step % 2 else 1 - even)
        even = (1 - chance) * even + chance * (step % 2 == 0)
    counts = [float(cut.splices) for cut in state.cuts.values()]
    assert counts == pytest.approx([expected] * 2, rel=0.07)
    assert counts[0] != counts[1]
    assert metrics["splices"][7_999] == metrics["splices"][-1]


@pytest.mark.parametrize("splice", [True, False])
def test_the_sparsity_follows_the_cubic(splice):
    expected = [0.5203125, 0.7875, 0.8859375, 0.9, 0.9]
    assert 0.9 * cubic(np.array([0.25, 0.5, 0.75, 1, 1.25])) == pytest.approx(expected)
    rule = pruned(optax.adam(0.05), sparsity=0.9, splice=splice, ramp_updates=40, period_updates=5)
    goal = normal(80, 80)
    _, history, metrics = run(rule, lambda w: ((w - goal) ** 2).sum(), normal(80, 80), 50)
    zeros = np.asarray(history == 0)
    assert zeros[9::10].mean(axis=(1, 2)) == pytest.approx(expected, abs=2e-4)
    assert metrics["sparsity"] == pytest.approx(zeros.mean(axis=(1, 2)))
    assert metrics["splices"][-1] == (zeros[:-1] & ~zeros[1:]).sum()
    assert (metrics["splices"][-1] > 0) == splice


def test_by_sparsity_a_masked_weight_must_outgrow_a_live_one_by_a_tenth():
    rule = pruned(STILL, sparsity=0.5, ramp_updates=0)
    for size, expected in ((1.09, [1, 0]), (1.11, [0, 1.11])):
        dense, kept = jnp.array([[1, size]]), jnp.array([[True, False]])
        _, history, _ = run(rule, nothing, dense * kept, 1, with_mask(rule, dense, kept, dense))
        assert history[0, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0.1, 0.6, 1.0])
@pytest.mark.parametrize("splice", [True, False])
def test_only_splicing_recovers_the_missing_support(rate, splice):
    x = jnp.float32(np.linalg.qr(RANDOM.normal(size=(12, 8)))[0])
    truth = jnp.array([[1, -2, 1.5, -1, 0, 0, 0, 0]], jnp.float32).T
    start = truth.at[:2].set(0)

    def loss(w):
        return 0.5 * ((x @ w - x @ truth) ** 2).sum()

    rule = pruned(optax.sgd(rate), threshold=0.5, splice=splice, **EVERY_STEP)
    _, history, _ = run(rule, loss, start, 150, with_mask(rule, start, start != 0, start))
    assert ((history[-1] != 0) == ((truth if splice else start) != 0)).all()
    assert loss(history[-1]) == pytest.approx(0 if splice else 0.5 * (1 + 4), abs=1e-5)
    if splice and rate == 0.1:
        assert np.flatnonzero(history[:, 0, 0])[0] + 1 == 6


@pytest.mark.parametrize(("c", "share"), [*enumerate([0.4727, 0.2074, 0.07136, 0.01899, 0.003874])])
def test_the_share_of_gaussian_weights_that_survive_the_first_refresh(c, share):
    _, history, _ = run(pruned(STILL, deviations=c), nothing, normal(500, 500), 1)
    assert (history != 0).mean() == pytest.approx(share, abs=3 * math.sqrt(share / 500**2))


def test_a_threshold_counts_the_bias_and_no_zeros_and_is_then_frozen():
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    values = jnp.array([[0.0, 1], [-2, 3]]), jnp.array([0.5, -6])
    params = {
        "layer": eqx.tree_at(lambda x: (x.weight, x.bias), layer, values),
        "gain": jnp.ones(2),
    }
    rule = pruned(optax.sgd(1), deviations=0.25, **EVERY_STEP)
    state, history, metrics = run(rule, lambda x: -0.01 * x["layer"].weight.sum(), params, 5)
    sizes = np.array([1, 2, 3, 0.5, 6])
    assert state.cuts["layer/weight"].goal == pytest.approx(sizes.mean() + 0.25 * sizes.std())
    assert history["layer"].bias[-1].tolist() == [0, -6]
    assert history["gain"].all()
    assert metrics["masked_arrays"][-1] == 2


def test_scope_and_allocation_around_a_fused_rule():
    params = {"wide": normal(100, 100), "narrow": normal(100, 2), "spared": normal(9, 9)}
    objective = Objective(lambda x: {"task": x["wide"].sum(), "other": (x["wide"] ** 2).sum()})

    def sparsities(allocation):
        inner = descend(optax.adam(0.01), fuse=bisector)
        options = {"allocation": allocation, "scope": ["wide", "narrow"], "ramp_updates": 0}
        rule = pruned(inner, sparsity=0.9, **options)
        after, _, report = jax.jit(lambda x: rule.step(objective, x, rule.init(x)))(params)
        assert {"cosine", "sparsity"} < report.metrics.keys()
        return [float((after[name] == 0).mean()) for name in params]

    assert sparsities("uniform") == pytest.approx([0.9, 0.9, 0])
    assert sparsities("erk") == pytest.approx([1 - 820 / 10_000, 0, 0])


shapes = st.lists(st.lists(st.integers(1, 300), min_size=2, max_size=4).map(tuple), min_size=1)


@given(shapes, st.floats(0.01, 0.99))
def test_erk_meets_the_total_with_weights_in_proportion_to_the_sides(shapes, sparsity):
    shares, sizes = np.array(erk_sparsities(shapes, sparsity)), [*map(math.prod, shapes)]
    assert np.average(shares, weights=sizes) == pytest.approx(sparsity)
    per_side = (1 - shares) * sizes / [*map(sum, shapes)]
    assert (shares >= 0).all()
    assert per_side[shares > 0] == pytest.approx(per_side.max(), rel=1e-6)


@given(st.lists(st.floats(0, 2.0**100, width=32, allow_subnormal=False), min_size=7, max_size=7))
def test_an_order_statistic_is_what_a_sort_gives(values):
    found = jax.jit(jax.vmap(order_statistic, (None, 0)))(jnp.float32(values), jnp.arange(7))
    assert found.tolist() == sorted(values)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pruned(STILL), "exactly one of"),
        (lambda: pruned(STILL, sparsity=0.5, threshold=1), "exactly one of"),
        (lambda: pruned(STILL, sparsity=90), "from 0 to below 1"),
        (lambda: pruned(STILL, threshold=-1), "at least 0"),
        (lambda: pruned(STILL, sparsity=0.5, period_updates=0), "period_updates"),
        (lambda: pruned(STILL, sparsity=0.5, ramp_updates=9_000), "before pruning is complete"),
        (lambda: pruned(STILL, sparsity=0.5, allocation="global"), "erk, uniform"),
        (lambda: pruned(trust_region(), sparsity=0.5), "past its bound"),
        (lambda: pruned(STILL, sparsity=0.5).init(jnp.ones(3)), "nothing to prune"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(up.UpslopeError, match=words):
        make()
