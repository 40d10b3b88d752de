import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upslope.maths.normalizer import Normalizer
from upslope.maths.reward_range import RewardRange


@jax.jit
def _through(batches):
    def add(normalizer, turn):
        return normalizer.including(*turn), None

    before = np.arange(len(batches), dtype=np.float32) * batches.shape[1]
    return jax.lax.scan(add, Normalizer.empty(batches.shape[2:]), (batches, before))[0]


def fitted(samples, rows=16):
    return _through(np.float32(samples).reshape(-1, rows, *np.shape(samples)[1:]))


@pytest.mark.parametrize("rows", [1, 16, 1024])
@given(st.integers(0, 2**32 - 1), st.sampled_from([(0, 1), (1_000, 1), (0, 1e-12), (-1e7, 1e5)]))
def test_without_outliers_it_has_the_mean_and_the_deviation_of_one_pass(rows, seed, location):
    centre, spread = location
    drift = np.linspace(0, 3, 2048)[:, None]
    samples = centre + spread * (np.random.default_rng(seed).normal(size=(2048, 2)) + drift)
    found = fitted(samples, rows)
    np.testing.assert_allclose(found.mean, samples.mean(0), atol=2e-2 * spread)
    np.testing.assert_allclose(found.scale, samples.std(0), rtol=5e-3)


@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.parametrize("share", [0.002, 0.03])
@pytest.mark.parametrize("varies", [False, True], ids=["a sentinel", "glitches"])
def test_outliers_that_recur_rarely_set_no_scale(rows, share, varies):
    random = np.random.default_rng(0)
    samples = random.normal(size=(8192, 2))
    wild = random.choice([-1, 1], samples.shape) * 10 ** random.uniform(3, 30, samples.shape)
    found = fitted(
        np.where(random.random(samples.shape) < share, wild if varies else -9999, samples), rows
    )
    np.testing.assert_allclose([found.mean, found.scale], [[0, 0], [1, 1]], atol=0.05)


@pytest.mark.parametrize("rows", [1, 16, 1024])
@pytest.mark.parametrize("earlier", [0, 1e-4], ids=["still", "quiet"])
def test_an_entry_may_wake_up_after_an_outlier(rows, earlier):
    samples = np.random.default_rng(0).normal(size=(8192, 2))
    samples[:2048] *= earlier
    clean = samples.std(0)
    samples[100] = -1e9
    np.testing.assert_allclose(fitted(samples, rows).scale, clean, rtol=0.1)


@pytest.mark.parametrize("level", [0.0, 0.1, 20.0, 1e6])
def test_what_never_varied_scores_zero_wherever_it_moves(level):
    samples = np.full((2048, 2), level, np.float32)
    samples[::3, 1] = np.nextafter(samples[0, 1], np.float32(np.inf))  # Rounding is no change.
    assert not fitted(samples)(np.float32([[level + 1e-3] * 2, [-3e38, 3e38]])).any()


@pytest.mark.parametrize("sign", [1, -1])
def test_rare_readings_stay_distinct_and_moderate(sign):
    values = np.float32([0, 1, 2 * sign])
    samples = np.random.default_rng(0).choice(values, (16_384, 2), p=[0.998, 0.001, 0.001])
    scores = np.asarray(fitted(samples)(values[:, None].repeat(2, 1)))[:, 0]
    assert abs(scores).max() < 10
    assert abs(np.diff(scores)).min() > 1


def test_the_tails_are_compressed_and_not_cut():
    values = np.float32([-3e38, -1e9, -100, -11, -10, 0, 3, 10, 11, 100])
    scores = np.asarray(Normalizer.empty()(values))
    assert scores[4:8].tolist() == [-10, 0, 3, 10]
    assert scores[8:] == pytest.approx([10 + np.log(2), 10 + np.log(91)])
    assert (np.diff(scores) > 0).all()
    assert scores[0] >= -100


def test_a_reward_counts_in_full_once_it_has_recurred():
    seen = RewardRange.empty().including(np.ones(9, np.float32))
    clipped = []
    for _ in range(5):
        seen = seen.including(np.float32([-1e6, 0]))
        clipped.append(float(seen.clipped(np.float32(-1e6))))
    assert clipped == [-100, -100, -100, -1e6, -1e6]


def test_a_first_reward_counts_until_others_show_it_to_be_an_outlier():
    first = RewardRange.empty().including(np.float32([0, -1e6]))
    later = first.including(np.float32([0, 1]))
    assert (first.clipped(-1e6), first.shrinkage(RewardRange.empty())) == (-1e6, 1)
    assert (later.clipped(-1e6), later.shrinkage(first)) == pytest.approx((-100, 1e-4))


def test_a_large_batch_is_taken_in_parts_with_the_same_result():
    samples = np.random.default_rng(0).normal(3, 2, (1024, 4096))
    found = fitted(samples, 1024)
    np.testing.assert_allclose([found.mean, found.scale], [samples.mean(0), samples.std(0)], 1e-4)


@pytest.mark.parametrize("rows", [1, 16, 1024])
@pytest.mark.parametrize(
    "wild", [[-9999], [9999], [-9999, -5000], [1e30, 1e25], [-9999.1, -9999.3]]
)
def test_early_outliers_leave_dense_and_sparse_entries_their_scales(rows, wild):
    random = np.random.default_rng(0)
    samples = np.stack([random.normal(size=16_384), random.random(16_384) < 0.03], axis=1)
    samples[: 2 * len(wild) : 2] = np.array(wild)[:, None]
    np.testing.assert_allclose(fitted(samples, rows).scale, [1, 0.25], atol=0.05)


@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.parametrize("share", [0.06, 0.15])
def test_a_sentinel_may_be_common_but_a_nearby_value_counts(rows, share):
    random = np.random.default_rng(0)
    samples = np.where(
        random.random((8192, 2)) < share, [-9999, -20], random.normal(size=(8192, 2))
    )
    found = fitted(samples, rows)
    assert found.scale[0] == pytest.approx(1, rel=0.05)
    assert found.scale[1] == pytest.approx(samples[:, 1].std(), rel=0.15)


def test_a_quiet_spell_does_not_erase_what_came_before():
    samples = np.random.default_rng(0).normal(size=(8192, 2))
    samples[1024:] *= 1e-3
    assert (fitted(samples).scale > 0.9 * samples.std(0)).all()


def test_one_step_of_many_copies_is_one_occurrence():
    rewards = np.ones((9, 8), np.float32)
    rewards[3] = -1e6
    assert RewardRange.empty().including(rewards).clipped(-1e6) == -100
