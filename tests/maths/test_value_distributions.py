import functools

import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from upslope.agent import CategoricalValue, QuantileValue, ScalarValue

close = functools.partial(np.testing.assert_allclose, atol=1e-4)
THREE_ATOMS, ONE = CategoricalValue(3, 1.0), jnp.ones(1)


def target(distribution, critics, reward, discount, bonus=0.0):
    """With one choice."""
    shift = jnp.array([reward + discount * bonus])
    return distribution.target(jnp.array(critics)[:, None], shift, jnp.float32(discount), ONE)


def test_the_categorical_target():
    logits = [np.log([0.2, 0.5, 0.3])]
    close(target(THREE_ATOMS, logits, 0.5, 0.9, bonus=0.1), [0.062, 0.343, 0.595])
    close(target(THREE_ATOMS, logits, 0.5, 0.0, bonus=0.1), [0, 0.5, 0.5])


def test_the_lower_critic_gives_its_whole_distribution():
    lower, higher = [0.5, 0.1, 0.4], [0.1, 0.7, 0.2]
    for critics in ([lower, higher], [higher, lower]):
        close(target(THREE_ATOMS, np.log(critics), 0.0, 1.0), lower)


def test_each_choice_takes_its_own_lower_critic():
    low, high = np.log([0.8, 0.1, 0.1]), np.log([0.1, 0.1, 0.8])
    outputs, weights = jnp.array([[low, high], [high, low]]), jnp.array([0.3, 0.7])
    close(THREE_ATOMS.target(outputs, jnp.zeros(2), jnp.float32(1), weights), np.exp(low))


def test_hl_gauss():
    masses = THREE_ATOMS.histogram(jnp.float32(0.25))
    close(masses, [0.1579, 0.5007, 0.3413])
    close(THREE_ATOMS.target_mean(masses), 0.1834)
    assert THREE_ATOMS.histogram(jnp.float32(1e6)).argmax() == 2


def test_truncated_quantiles():
    distribution = QuantileValue(3, dropped=1)
    particles = target(distribution, [[0.0, 2, 4], [1, 3, 9]], 1.0, 0.5)
    close(particles.values, [1, 1.5, 2, 2.5])
    close(distribution.loss(jnp.array([1.0, 2, 3]), particles), 7 / 72, atol=1e-6)


def test_quantiles_are_pooled_before_they_are_dropped():
    particles = target(QuantileValue(3, dropped=1), [[0.0, 1, 2], [7, 8, 9]], 0.0, 1.0)
    close(particles.values, [0, 1, 2, 7])
    with pytest.raises(up.UpslopeError, match="Lower dropped_quantiles"):
        QuantileValue(3, dropped=3)


def test_an_actor_climbs_the_least_value_but_the_mean_of_quantile_critics():
    values = jnp.array([1.0, 3])
    assert [x.combine(values) for x in (ScalarValue(), THREE_ATOMS, QuantileValue())] == [1, 1, 2]
