import functools

import jax
import jax.numpy as jnp
import numpy as np

from upslope.maths import novelty
from upslope.maths.running_stats import RunningMeanStd

close = functools.partial(np.testing.assert_allclose, atol=1e-4)


def test_the_distillation_error():
    error = jax.value_and_grad(novelty.distillation_error)
    value, slope = error(jnp.array([0.0, 4]), jnp.array([1.0, 2]))
    close(value, 2.5)
    close(slope, [-1, 2])


def test_a_bonus_over_its_root_mean_square():
    for bonuses, expected in (([1, 2, 4], [0.3780, 0.7559, 1.5119]), ([0, 0], 0)):
        values = jnp.array(bonuses, jnp.float32)
        close(values / novelty.root_mean_square(RunningMeanStd.empty().including(values)), expected)


def test_the_elliptical_bonus_is_one_over_a_count():
    features = jnp.array([[1, 0], [1, 0], [1, 0], [0, 1], [0.6, 0.8]])
    inverse, bonuses = jnp.eye(2)[None] / 0.1, []
    for row in features:
        bonus, inverse = novelty.elliptical_bonus(inverse, row[None])
        bonuses.append(bonus[0])
    close(bonuses, [10, 0.9091, 0.4762, 10, 0.6979])
    close(inverse[0], np.linalg.inv(0.1 * np.eye(2) + features.T @ features))
