import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upslope.core.counter import Counter
from upslope.maths.running_stats import RunningMeanStd

including = jax.jit(RunningMeanStd.including)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(0, 1), (1_000, 1), (0, 1e-6), (-1e7, 1e5)]))
def test_merged_batches_equal_one_pass(seed, location):
    centre, spread = location
    random = np.random.default_rng(seed)
    data = centre + spread * (random.normal(size=(4, 5, 6, 2)) + np.arange(4)[:, None, None, None])
    moments = RunningMeanStd.empty((2,))
    for batch in data:
        moments = including(moments, batch)
    assert int(moments.samples) == 120
    np.testing.assert_allclose(moments.mean, data.mean((0, 1, 2)), atol=1e-3 * spread)
    np.testing.assert_allclose(moments.scale, data.std((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e6])
def test_a_constant_normalises_to_zero(value):
    batch = jnp.full(1_000, value)
    assert not including(including(RunningMeanStd.empty(), batch), batch).normalize(batch).any()


@pytest.mark.parametrize("count", [2**24, 2**32 - 1])
def test_the_count_never_sticks(count):
    moments = including(RunningMeanStd.empty()._replace(samples=Counter.of(count)), jnp.ones(1))
    assert int(moments.samples) == count + 1
    assert moments.mean == pytest.approx(1 / (count + 1), rel=1e-5)


def test_a_least_share_lets_old_samples_fade():
    old = RunningMeanStd(Counter.of(10**9), jnp.float32(0), jnp.float32(0))
    mixed = old.including(jnp.full(4, 10.0), least_share=0.1)
    assert (mixed.mean, mixed.variance) == pytest.approx((1, np.var([0] * 9 + [10])))
