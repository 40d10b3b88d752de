import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from scipy import stats

from tests.support import drive
from upslope.backend.threefry import threefry


def test_with_twenty_rounds_it_is_jaxs_threefry():
    key, counters = jnp.array([0x13198A2E, 0x03707344], jnp.uint32), jnp.arange(8, dtype=jnp.uint32)
    ours = jax.jit(threefry, static_argnums=3)(key, counters[:4], counters[4:], 20)
    assert np.array_equal(np.concatenate(ours), jax.extend.random.threefry_2x32(key, counters))


def test_with_thirteen_one_changed_bit_flips_half_of_the_result():
    words = np.random.default_rng(0).integers(0, 2**32, (4, 4_000), np.uint32)
    hashed = jax.jit(lambda words: jnp.stack(threefry(words[:2], words[2], words[3])))
    for word in range(4):
        for bit in range(32):
            changed = words.copy()
            changed[word] ^= np.uint32(1 << bit)
            flipped = np.asarray(hashed(words) ^ hashed(changed))
            chances = np.unpackbits(flipped.T.copy().view(np.uint8), axis=1).mean(axis=0)
            assert np.abs(chances - 0.5).max() < 0.04


def test_splitting_folding_and_drawing_give_unrelated_streams():
    @jax.jit
    def draws(key):
        keys = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        return jnp.stack([jax.random.uniform(each, (20_000,)) for each in keys])

    samples = np.concatenate([draws(drive.key(0)), draws(drive.key(1))])
    assert np.abs(np.corrcoef(samples) - np.eye(10)).max() < 0.03
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 0.001


def test_no_kernel_holds_a_chain_of_hashes():
    """LLVM's vectorizer takes exponential time on one, and never finishes SAC's program."""

    def draw(key):
        for count in range(5):
            key = jax.random.split(jax.random.fold_in(key, count))[1]
        return jax.random.normal(key, (128,))

    text = jax.jit(draw).lower(drive.key()).compile().as_text()
    assert 13 <= max(part.count(" xor(") for part in text.split("\n}")) < 3 * 13
