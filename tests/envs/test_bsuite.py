"""Catch, the memory chain and their scores against the bsuite package."""

from operator import itemgetter

import jax
import numpy as np
import pandas as pd
import pytest
from bsuite.environments import catch, deep_sea, memory_chain
from bsuite.experiments.catch import analysis as catch_analysis
from bsuite.experiments.memory_len import analysis as memory_analysis
from bsuite.experiments.memory_len import sweep
from scipy import stats

import upslope as up
from tests.support import drive
from upslope.envs import bsuite

KEYS = jax.random.split(jax.random.key(0), 2_000)


def assert_same_episodes(ours, theirs):
    """Each of their starts is played on the one of our 2,000 draws that equals it."""
    states, starts, _ = jax.device_get(jax.jit(jax.vmap(ours.reset))(KEYS))
    step, random = jax.jit(ours.step), np.random.default_rng(0)
    rewards = set()
    for _ in range(30):
        moment = theirs.reset()
        same = (starts == moment.observation).all(axis=(1, 2))
        if hasattr(states, "query"):
            same &= states.query == theirs._query  # noqa: SLF001
        state = jax.tree.map(itemgetter(np.flatnonzero(same)[0]), states)
        while not moment.last():
            action = int(random.integers(ours.action_space.n))
            moment = theirs.step(action)
            state, obs, reward, terminated, truncated, _ = step(KEYS[0], state, action)
            np.testing.assert_allclose(obs, moment.observation, atol=1e-6)
            assert (reward, terminated, truncated) == (moment.reward, moment.last(), False)
        rewards.add(moment.reward)
    assert rewards == {-1, 1}
    assert stats.chisquare(np.unique(starts, axis=0, return_counts=True)[1]).pvalue > 0.001


@pytest.mark.parametrize("size", [(10, 5), (4, 2)])
def test_catch_matches(size):
    assert_same_episodes(bsuite.Catch(*size), catch.Catch(*size, seed=0))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (10, 1)])
def test_the_memory_chain_matches(size):
    assert_same_episodes(bsuite.MemoryChain(*size), memory_chain.MemoryChain(*size, seed=0))


def history(wins):
    """10,000 episodes in rows of uneven size."""
    returns = np.where(np.arange(10_000) < wins, 1, -1)
    parts = np.split(returns, [100, 7_000])
    return [
        {"episode/count": 0},
        *({"episode/count": len(x), "episode/return": x.mean()} for x in parts),
    ]


@pytest.mark.parametrize("wins", [(9_000, 8_000), (100, 200)])
def test_the_catch_score_matches(wins):
    theirs = pd.DataFrame({"episode": 10_000, "total_regret": [2 * (10_000 - n) for n in wins]})
    ours = bsuite.catch_score(history(wins[0]) + history(wins[1]))
    assert ours == pytest.approx(catch_analysis.score(theirs))


def test_the_memory_score_matches():
    assert tuple(x["memory_length"] for x in sweep.SETTINGS) == bsuite.MEMORY_LENGTHS
    wins = [9_900, 6_251, 6_249, 5_000, 7_000]
    theirs = pd.DataFrame({"episode": 10_000, "total_perfect": wins, "memory_length": range(5)})
    assert bsuite.memory_score(map(history, wins)) == memory_analysis.score(theirs) == 0.6


@pytest.mark.integration
def test_they_are_known_by_name_and_take_arguments():
    run = drive.train(drive.small(up.A2C), "MemoryChain-v0", env_kwargs={"length": 3})
    assert run.compiled
    assert run.history[-1]["episode/length"] == 4
    with pytest.raises(up.UpslopeError, match="length must be from 1"):
        drive.train("a2c", "MemoryChain-v0", env_kwargs={"length": 0})


def test_deep_sea_matches():
    ours, theirs = bsuite.DeepSea(5), deep_sea.DeepSea(5, mapping_seed=0)
    theirs._action_mapping = ours._right  # noqa: SLF001
    step, random, totals = jax.jit(ours.step), np.random.default_rng(0), set()
    for _ in range(150):
        (state, obs, _), moment, total = ours.reset(KEYS[0]), theirs.reset(), 0
        while not moment.last():
            np.testing.assert_array_equal(obs, moment.observation)
            moment = theirs.step(action := int(random.integers(2)))
            state, obs, reward, terminated, _, _ = step(KEYS[0], state, action)
            assert (reward, terminated) == (pytest.approx(moment.reward), moment.last())
            total += moment.reward
        totals.add(round(total, 6))
    assert max(totals) == 0.99
