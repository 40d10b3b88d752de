import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upslope.maths.return_scale import ReturnScale, discounted_step


def sums(rewards, terminated=None):
    rewards = jnp.array(rewards, jnp.float32)
    rows = rewards, jnp.array(terminated or [False] * len(rewards))
    return jax.lax.scan(functools.partial(discounted_step, 0.9), jnp.float32(0), rows)[1]


def size(returns):
    return float(ReturnScale.empty().including(returns).size)


def test_the_scale_is_the_standard_deviation_or_a_fifth_of_the_largest_return():
    np.testing.assert_allclose(sums([1, 1, 1]), [1, 1.9, 2.71], rtol=1e-6)
    assert size(sums([1, 1, 1])) == pytest.approx(0.6984, abs=1e-4)
    assert size(sums([0] * 99 + [1])) == pytest.approx(0.2)


def test_it_is_1_until_a_reward_arrives():
    assert size(sums([0, 0])) == 1


def test_a_termination_restarts_the_sum():
    np.testing.assert_allclose(sums([1, 1, 1], [False, True, False]), [1, 1.9, 1], rtol=1e-6)
