import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import upslope as up
from upslope.rules import Objective, bisector, descend, pcgrad
from upslope.rules.descent import flat_if_small

SGD = optax.sgd(1.0)


def linear(**gradients):
    """An objective whose named losses have these gradients."""
    return Objective(lambda p: {name: optax.tree.vdot(p, g) for name, g in gradients.items()})


def descent(rule, **gradients):
    """Minus the step that a rule takes from 0, flat, and its metrics."""
    gradients = {name: jax.tree.map(jnp.float32, g) for name, g in gradients.items()}
    params = jax.tree.map(jnp.zeros_like, next(iter(gradients.values())))
    params, _, report = rule.step(linear(**gradients), params, rule.init(params))
    assert report.losses.keys() == gradients.keys()
    return -np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)]), report.metrics


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({}, [3, 4, 12]),
        ({"max_norm": 20}, [3, 4, 12]),
        ({"max_norm": 5}, [1.153846, 1.538462, 4.615385]),
        ({"max_norm": 5, "per_tensor": True}, [3, 4, 5]),
    ],
)
def test_the_summed_gradient_is_clipped(clip, expected):
    first, second = (np.array([3, 4]), 0), (np.zeros(2), 12)
    step, metrics = descent(descend(SGD, **clip), a=first, b=second)
    np.testing.assert_allclose(step, expected, rtol=1e-6)
    length = np.linalg.norm(expected)
    assert metrics == pytest.approx(
        {"grad_norm": 13, "clipped_grad_norm": length, "clipped_share": int(length < 13)}
    )


@pytest.mark.parametrize("size", [1, 30_000])
def test_each_group_is_clipped_alone_in_either_layout(size):
    unit = np.full(size, size**-0.5)
    gradient = {"a": (3 * unit, 4 * unit), "b": (0.6 * unit,), "none": ()}
    step, metrics = descent(descend(flat_if_small(SGD), max_norm=1, per_group=True), a=gradient)
    np.testing.assert_allclose(step, np.outer([0.6, 0.8, 0.6], unit).ravel(), rtol=1e-4)
    assert metrics["grad_norm"] == pytest.approx(np.hypot(5, 0.6), rel=1e-4)


@given(st.integers(0, 2**32 - 1), st.floats(0.01, 10), st.booleans())
def test_a_clip_bounds_the_norm_and_keeps_the_direction(seed, limit, per_tensor):
    random = np.random.default_rng(seed)
    gradient = [random.normal(size=3) * random.choice([0, 0.1, 10]) for _ in range(2)]
    step, _ = descent(descend(SGD, max_norm=limit, per_tensor=per_tensor), a=gradient)
    shape = (2, 3) if per_tensor else (1, 6)
    for part, original in zip(step.reshape(shape), np.reshape(gradient, shape), strict=True):
        norm = np.linalg.norm(original)
        np.testing.assert_allclose(part, original * (limit / norm if norm > limit else 1), 1e-5)


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1), optax.sgd(0.1, momentum=0.9)])
def test_steps_equal_plain_optax(optimizer):
    def loss(params):
        return jnp.sum(jnp.sin(params["w"]) * params["b"][0])

    ours = theirs = {"w": jnp.arange(3.0), "b": (jnp.float32(2),)}
    rule, plain = (
        descend(optimizer, max_norm=1),
        optax.chain(optax.clip_by_global_norm(1), optimizer),
    )
    state, plain_state = rule.init(ours), plain.init(theirs)
    for _ in range(3):
        ours, state, _ = rule.step(Objective(lambda p: {"x": loss(p)}), ours, state)
        updates, plain_state = plain.update(jax.grad(loss)(theirs), plain_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), ours, theirs)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.MultiSteps(optax.sgd(0.4), 2),
        optax.chain(optax.sgd(0.4), optax.contrib.reduce_on_plateau()),
    ],
)
def test_optimizers_that_need_more_than_a_gradient(optimizer):
    rule, params = descend(optimizer), jnp.zeros(2)
    step = jax.jit(lambda *x: rule.step(Objective(lambda p: {"x": jnp.sum((p - 3) ** 2)}), *x)[:2])
    state = rule.init(params)
    for _ in range(12):
        params, state = step(params, state)
    np.testing.assert_allclose(params, 3, atol=1e-3)


def test_a_half_precision_gradient_is_clipped_without_overflow():
    rule, params = descend(SGD, max_norm=1), jnp.zeros(1, jnp.float16)
    objective = Objective(lambda p: {"x": 1_000 * p[0]})
    assert rule.step(objective, params, rule.init(params))[0].tolist() == [-1]


def test_a_stale_gradient_can_be_applied_to_other_parameters():
    rule = descend(SGD)
    gradient, _ = rule.gradient(Objective(lambda x: {"square": x**2}), jnp.float32(3))
    assert rule.apply(gradient, jnp.float32(10), rule.init(0.0))[0] == 4


TASK = {"actor": np.array([1, 0]), "critic": 7, "helper": 0}
OTHER = {"actor": np.array([-0.6, 0.8]), "critic": 0, "helper": 9}


@pytest.mark.parametrize("scope", ["actor", ["actor"], lambda p: {k: k == "actor" for k in p}])
def test_only_the_scope_is_fused(scope):
    step, metrics = descent(descend(SGD, fuse=bisector, scope=scope), task=TASK, novel=OTHER)
    np.testing.assert_allclose(step, [0.2, 0.4, 7, 9], atol=1e-6)
    reported = [metrics[name] for name in ("cosine", "task_grad_norm", "other_grad_norm")]
    assert reported == pytest.approx([-0.6, 1, 1])


def test_losses_are_grouped_by_name_and_clipped_after_fusing():
    rule = descend(SGD, fuse=bisector, against=["b", "d"], max_norm=1)
    x, y = np.eye(2)
    step, metrics = descent(rule, a=x, b=y, c=3 * x, d=2 * y)
    assert metrics["grad_norm"] == pytest.approx(1.75 * 2**0.5)
    np.testing.assert_allclose(step, [2**-0.5] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_norm": 0}, "max_norm must be above 0"),
        ({"max_norm": "1"}, "max_norm must be above 0"),
        ({"per_tensor": True}, "needs max_norm"),
        ({"fuse": pcgrad, "scope": {"actor": True}}, "list of keys"),
        ({"against": "b"}, "give fuse a function"),
        ({"fuse": pcgrad}, "Name some, but not all, of these in against=: a, b, c"),
        ({"fuse": pcgrad, "against": ["a", "b", "c"]}, "both sides"),
        ({"fuse": pcgrad, "against": "z"}, "Unknown loss 'z'. Valid: a, b, c"),
        ({"fuse": pcgrad, "against": "a", "scope": "actr"}, "Valid: actor, critic, helper"),
        ({"fuse": pcgrad, "against": "a", "scope": lambda _: False}, "no parameters"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(up.UpslopeError, match=words):
        descent(descend(SGD, **options), a=TASK, b=TASK, c=TASK)


@pytest.mark.parametrize(
    ("losses", "words"), [(jnp.sum, "named losses"), (lambda p: {"a": p}, "must be a scalar")]
)
def test_an_objective_gives_named_scalars(losses, words):
    with pytest.raises(up.UpslopeError, match=words):
        descend(SGD).step(Objective(losses), jnp.ones(2), SGD.init(jnp.ones(2)))
