import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import drive
from upslope.replay.buffer import ReplayBuffer
from upslope.replay.packing import Packing
from upslope.replay.ring import Ring
from upslope.replay.sum_tree import SumTree

DRAWS = 40_000
draw = jax.jit(lambda tree, beta: tree.draw(drive.key(), DRAWS, beta))
change = jax.jit(SumTree.set)


def test_chances_weights_and_the_priority_of_new_items():
    store = ReplayBuffer(Ring(Packing(np.float32(0)), 1, 8, 0, 1), prioritized=True)
    hyperparameters = {"priority_alpha": 0.5, "priority_beta": 1.0}

    @jax.jit
    def add(replay):
        never = np.zeros((3, 1), bool)
        return store.add(replay, np.ones((3, 1)), np.ones((3, 1)), never, never)

    replay, old = add(store.init())
    replay = jax.jit(store.update_priorities)(
        replay, old, np.float32([[1], [-4], [16]]), hyperparameters
    )
    drawn, weights = draw(replay.priorities, 1.0)
    for index, chance, weight in zip(old.ravel(), (1, 2, 4), (1, 0.5, 0.25), strict=True):
        assert (drawn == index).mean() == pytest.approx(chance / 7, abs=0.01)
        np.testing.assert_allclose(weights[drawn == index], weight, rtol=1e-5)

    replay = jax.jit(store.update_priorities)(
        replay, old, np.float32([[np.nan], [0], [np.inf]]), hyperparameters
    )
    replay, new = add(replay)
    masses = np.ravel(replay.priorities.sums[0])[np.append(old, new)]
    assert masses == pytest.approx([1, 1e-3, 4, 4, 4, 4])


@given(st.integers(0, 1_000), st.floats(0, 1))
def test_the_tree_draws_like_a_plain_array(seed, beta):
    random, size = np.random.default_rng(seed), 300  # Three levels, none of them full.
    tree, plain = SumTree.empty(size), np.zeros(size)
    for _ in range(random.integers(1, 12)):
        indices = random.choice(size, 40, replace=False).astype(np.int32)
        masses = np.float32(random.lognormal(0, 2, 40) * (random.random(40) < 0.6))
        tree, plain[indices] = change(tree, indices, masses), masses
    drawn, weights = jax.device_get(draw(tree, beta))
    chances = plain / plain.sum()
    assert plain[drawn].all()
    counts, expected = np.bincount(drawn, minlength=size), DRAWS * chances
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()
    corrections = (size * chances[drawn]) ** -beta / (size * chances[plain > 0].min()) ** -beta
    np.testing.assert_allclose(weights, corrections, rtol=1e-4)


def test_a_tree_has_more_leaves_than_one_float32_could_choose_among():
    empty = jax.eval_shape(lambda: SumTree.empty(16**6))
    sums = [np.full(x.shape, 16.0**level, np.float32) for level, x in enumerate(empty.sums)]
    drawn = np.asarray(draw(SumTree(sums, [np.ones(1)], 1.0), 1.0)[0])
    for digit in (drawn % 16, drawn // 16 % 16, drawn // 16**5):
        assert np.bincount(digit) / DRAWS == pytest.approx(np.full(16, 1 / 16), abs=0.006)
