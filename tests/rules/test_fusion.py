from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from upslope.rules import bisector, pcgrad, upgrad

elementwise, uncapped = partial(bisector, elementwise=True), partial(bisector, cap=False)
FORMS = [jax.jit(fuse) for fuse in (bisector, elementwise, pcgrad, upgrad)]
seeds = st.integers(0, 2**32 - 1)


def fused(task, other):
    return [fuse(jnp.array(task, jnp.float32), jnp.array(other, jnp.float32)) for fuse in FORMS]


def random_pair(seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(2, 5)) * 10 ** random.uniform(-2, 2, (2, 1))


def cosine(a, b):
    return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("task", "other", "expected"),
    [
        ((3, 4), (3, 4), [(3, 4), (2.2029, 2.9372), (6, 8), (3, 4)]),
        ((3, 0), (0, 4), [(1.5, 1.5), (1.5, 1.5), (3, 4), (1.5, 2)]),
        ((4, 0), (0, 3), [(1.75, 1.75), (1.75, 1.75), (4, 3), (2, 1.5)]),
        ((1, 0), (-0.6, 0.8), [(0.2, 0.4), (0.2, 0.4), (0.64, 1.28), (0.32, 0.64)]),
        ((2, 1), (-1, 3), [(0.6464, 1.5607), (0.4591, 1.1084), (1, 4), (0.5, 2)]),
        ((3, 4), (0, 0), [(3, 4), (3, 4), (3, 4), (1.5, 2)]),
        ((0, 0), (3, 4), [(0, 0), (0, 0), (3, 4), (1.5, 2)]),
        ((0, 0), (0, 0), [(0, 0)] * 4),
        ((0.3, 0.7), (-0.9, -2.1), [(0, 0)] * 4),
    ],
)
def test_by_hand(task, other, expected):
    np.testing.assert_allclose(fused(task, other), expected, atol=1e-4)


def test_without_the_cap():
    np.testing.assert_allclose(uncapped(jnp.array([3.0, 0]), jnp.array([0, 4.0])), [1.75] * 2, 1e-6)
    assert not uncapped(jnp.zeros(2), jnp.ones(2)).any()


def test_nothing_is_continuous_where_the_other_gradient_vanishes():
    projection, _, projected_sum, _ = fused((1, 0), (0, 1e-9))
    np.testing.assert_allclose([projection, projected_sum], [(0.25, 0.25), (1, 0)], atol=1e-6)
    np.testing.assert_allclose(fused((1, 0), (-6e-10, 8e-10))[2], (0.64, 0.48), atol=1e-6)


@given(seeds)
def test_no_form_harms_either_objective(seed):
    task, other = random_pair(seed)
    for result in fused(task, other):
        assert min(cosine(result, task), cosine(result, other)) > -1e-4


@given(seeds)
def test_the_bisector_halves_the_angle_and_has_the_stated_length(seed):
    task, other = random_pair(seed)
    projection, by_element, *_ = fused(task, other)
    half = np.cos(np.arccos(cosine(task, other)) / 2)
    for result in (projection, by_element):
        assert [cosine(result, task), cosine(result, other)] == pytest.approx([half] * 2, abs=1e-4)
    norms = np.linalg.norm([task, other], axis=1)
    assert np.linalg.norm(projection) == pytest.approx(half * (norms[0] + norms.min()) / 2, 1e-4)


@given(seeds)
def test_all_but_the_elementwise_form_commute_with_rotations(seed):
    pair, turn = random_pair(seed), stats.special_ortho_group.rvs(5, random_state=seed)
    gaps = [
        np.linalg.norm(turn @ np.asarray(before) - after) / np.linalg.norm(before)
        for before, after in zip(fused(*pair), fused(*pair @ turn.T), strict=True)
    ]
    assert max(gaps[0], *gaps[2:]) < 1e-4 < gaps[1]


@given(seeds)
def test_upgrad_is_the_mean_projection_onto_the_dual_cone(seed):
    pair = random_pair(seed)
    projections = [g + pair.T @ optimize.nnls(pair.T, -g)[0] for g in pair]
    expected = np.mean(projections, axis=0)
    np.testing.assert_allclose(fused(*pair)[3], expected, atol=1e-4 * np.abs(pair).max())


@pytest.mark.parametrize(("size", "mean", "sd"), [(100, 0.197, 0.014), (10_000, 0.02, 0.0002)])
def test_the_elementwise_length_shrinks_with_dimension(size, mean, sd):
    pairs = np.random.default_rng(0).normal(size=(2, 400, size)).astype(np.float32)
    short, long = (np.linalg.norm(jax.vmap(f)(*pairs), axis=1) for f in (FORMS[1], FORMS[0]))
    assert np.mean(short / long) == pytest.approx(mean, abs=sd / 3)
    assert np.std(short / long) == pytest.approx(sd, rel=0.35)
