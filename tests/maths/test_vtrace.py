import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from upslope.maths.returns import gae, td_errors, vtrace


def targets_and_advantages(rewards, discounts, values, later, ended, ratios, caps):
    rho, c, weights = (np.minimum(ratios, cap) for cap in caps)
    errors = td_errors(rewards, discounts, values, later)
    gaps, advantages = jax.jit(vtrace)(errors, discounts, ended, rho, c)
    return values + np.asarray(gaps), weights * np.asarray(advantages)


@pytest.mark.parametrize(
    ("ratios", "caps", "targets", "advantages"),
    [
        ((2, 0.5, 1), (1, 1, 1), (2.989, 2.21, 3.8), (2.489, 1.21, 2.3)),
        ((2, 0.5, 1), (2, 1, 1.5), (4.389, 2.21, 3.8), (3.7335, 1.21, 2.3)),
        ((1, 1, 1), (1, 1, 1), (4.078, 3.42, 3.8), (3.578, 2.42, 2.3)),
    ],
)
def test_worked_examples(ratios, caps, targets, advantages):
    episode = np.array([(1, 0, 2), (0.9,) * 3, (0.5, 1, 1.5), (1, 1.5, 2)])
    found = targets_and_advantages(*episode, np.zeros(3, bool), np.array(ratios, float), caps)
    np.testing.assert_allclose(found, (targets, advantages), rtol=1e-6)


@hypothesis.given(st.integers(0, 2**32 - 1))
def test_against_the_recursion_with_both_kinds_of_ending(seed):
    noise = np.random.default_rng(seed)
    rewards, values, finals = noise.normal(size=(3, 9))
    ratios, caps = noise.lognormal(size=9), (1.3, 0.8, 2.0)
    terminated, truncated = noise.random((2, 9)) < 0.2
    ended = terminated | truncated
    later = np.where(ended | (np.arange(9) == 8), finals, np.roll(values, -1))
    discounts, targets, advantages = 0.9 * ~terminated, np.zeros(9), np.zeros(9)
    for t in reversed(range(9)):
        rho, c, weight = (min(ratios[t], cap) for cap in caps)
        following = later[t] if ended[t] or t == 8 else targets[t + 1]
        targets[t] = values[t] + rho * (rewards[t] + discounts[t] * later[t] - values[t])
        targets[t] += discounts[t] * c * (following - later[t])
        advantages[t] = weight * (rewards[t] + discounts[t] * following - values[t])
    found = targets_and_advantages(rewards, discounts, values, later, ended, ratios, caps)
    np.testing.assert_allclose(found, (targets, advantages), atol=1e-5)


def test_ratios_of_one_give_gae():
    errors, ended, ones = np.arange(5.0), np.arange(5) == 2, np.ones(5)
    for found in vtrace(errors, 0.9 * ones, ended, ones, ones, 0.7):
        np.testing.assert_allclose(found, gae(errors, 0.9 * ones, ended, 0.7), rtol=1e-6)


@pytest.mark.parametrize(("cap", "fixed"), [(1, (2.86385, 3.66197)), (10, (1.72973, 2.54054))])
def test_expected_updates_reach_the_value_of_the_capped_policy(cap, fixed):
    """Every path of three uniform actions from each of two states. Action a leads to state a."""
    paths = np.indices((2,) * 4).reshape(4, -1)
    states, actions = paths[:-1], paths[1:]
    rewards = np.array([(0.0, 1), (2, 0)])[states, actions]
    ratios = 2 * np.array([(0.9, 0.1), (0.2, 0.8)])[states, actions]
    values, discounts = np.zeros(2), np.full(states.shape, 0.9)
    for _ in range(300):
        targets, _ = targets_and_advantages(
            rewards, discounts, values[states], values[actions], states < 0, ratios, (cap, 1, 1)
        )
        values = targets[0].reshape(2, -1).mean(axis=1)
    np.testing.assert_allclose(values, fixed, atol=2e-5)
