import jax
import numpy as np
import pytest
from scipy import stats

from tests.support import drive
from upslope.backend.shuffle import permutations

KEY = drive.key()
shuffled = jax.jit(permutations, static_argnums=(1, 2))


@pytest.mark.parametrize("size", [1, 2, 65, 2_048])
def test_each_is_a_permutation(size):
    assert (np.sort(shuffled(KEY, 3, size)) == np.arange(size)).all()


def test_every_order_of_four_is_equally_likely():
    _, counts = np.unique(shuffled(KEY, 24_000, 4), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_neighbours_are_scattered():
    gaps = np.diff(shuffled(KEY, 200, 1_000), axis=1) % 1_000
    assert stats.chisquare(np.bincount(gaps.ravel())[1:]).pvalue > 0.001
