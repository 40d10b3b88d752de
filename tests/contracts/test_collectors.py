"""Every way of stepping an environment gives the same rows."""

import collections
import itertools
from functools import partial
from itertools import pairwise

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tests.support import drive, probes
from upslope.envs.spec import resolve

RICH = {"memory": "gru", "see_last_action": True, "see_last_reward": True}


def collect(env, count=3, workers=0, **changes):
    source = resolve(env, None, None)
    agent, state = drive.fresh(drive.small(**changes), source.spaces)
    return drive.rollouts(agent, state, source, count, workers=workers)


@pytest.fixture(scope="module")
def track_rows():
    return collect(probes.Track, **RICH)


def test_the_track_exercises_everything(track_rows):
    rows = track_rows[1]
    assert rows.terminated.any()
    assert rows.truncated.any()
    assert not rows.mask.all()
    assert rows.carry.memory.any()


def test_both_collectors_give_the_same_rows(track_rows):
    drive.assert_trees_close(collect(probes.JaxTrack, **RICH), track_rows, 1e-5)


def test_workers_give_the_same_rows(track_rows):
    drive.assert_trees_close(collect(probes.Track, workers=3, **RICH), track_rows)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_same_rows(track_rows, mode):
    env = SyncVectorEnv([probes.Track] * 4, autoreset_mode=mode, copy=False)
    drive.assert_trees_close(collect(env, **RICH), track_rows)


def test_two_rollouts_equal_one_of_twice_the_length():
    """Without sampling, since keys are drawn per rollout: the action here changes nothing."""
    halves = collect(probes.JaxCounter, 2, memory="gru")
    (whole,) = collect(probes.JaxCounter, 1, memory="gru", rollout_steps=32)
    assert np.array_equal(np.concatenate([half.obs for half in halves]), whole.obs)
    logged = np.concatenate([half.extras["log_prob"] for half in halves])
    same_action = np.concatenate([half.action for half in halves]) == whole.action
    chances = np.where(same_action, np.exp(logged), 1 - np.exp(logged))
    np.testing.assert_allclose(chances, np.exp(whole.extras["log_prob"]), atol=1e-5)


class DenseFinal(gym.vector.VectorWrapper):
    """Same-step mode as ale-py has it: a dense `final_obs` and no mask."""

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        finals = info.get("final_obs", [None] * self.num_envs)
        dense = np.array([np.full(1, -9.0) if x is None else x for x in finals], np.float32)
        return obs, reward, terminated, truncated, {"final_obs": dense}


def uneven(kind=SyncVectorEnv, **options):
    return kind([partial(probes.Counter, 2), partial(probes.Counter, 3)], **options)


UNEVEN = {
    **{mode.name: partial(uneven, autoreset_mode=mode) for mode in AutoresetMode},
    "wrapped next-step": lambda: gym.wrappers.vector.RecordEpisodeStatistics(uneven()),
    "dense same-step": lambda: DenseFinal(uneven(autoreset_mode=AutoresetMode.SAME_STEP)),
    "async": partial(uneven, AsyncVectorEnv, context="spawn"),
    "async, no shared memory": partial(
        uneven, AsyncVectorEnv, context="spawn", shared_memory=False
    ),
}


@pytest.mark.parametrize("kind", UNEVEN)
def test_every_row_is_a_real_transition(kind):
    env = UNEVEN[kind]()
    rollouts = collect(env, num_envs=2)
    for rows, later in pairwise(rollouts):
        assert (rows.truncated[-1] | (rows.next_obs[-1] == later.obs[0])[:, 0]).all()
    for rows in rollouts:
        obs, next_obs = rows.obs[..., 0], rows.next_obs[..., 0]
        assert obs.shape == (16, 2)
        assert np.array_equal(next_obs, obs + 1)
        if kind in ("wrapped next-step", "async, no shared memory"):  # Columns trade episodes.
            assert rows.truncated[next_obs == 3].all()
            assert not rows.truncated[next_obs == 1].any()
        else:
            assert np.array_equal(rows.truncated, next_obs == [2, 3])
        assert np.array_equal(rows.first, obs == 0)
        assert np.array_equal(obs[1:], np.where(rows.truncated, 0, next_obs)[:-1])
        assert (rows.reward == 1).all()
    env.close()


def test_reset_steps_reach_no_count_or_statistic():
    run = drive.train(drive.small(num_envs=2), UNEVEN["wrapped next-step"], steps=320)
    assert run.steps == 320
    for row in run.history:
        assert (
            row["episode/return"] == row["episode/length"] == pytest.approx(row["info/episode/l"])
        )


def test_memory_is_replayed_exactly_around_reset_steps():
    source = resolve(UNEVEN["wrapped next-step"], None, None)
    settings = drive.small(num_envs=2, memory="gru", see_last_action=True, frame_stack=2)
    agent, state = drive.fresh(settings, source.spaces)

    @jax.jit
    def log_prob(rows):
        net = agent.actor.net(state.model, drive.hyperparameters(settings))
        batch = agent.rollout_batch(rows)
        return net.on(batch).policy().log_prob(batch.action)

    for rows in drive.rollouts(agent, state, source, 4):
        np.testing.assert_allclose(log_prob(rows), rows.extras["log_prob"], atol=1e-6)


@pytest.mark.parametrize("limits", [(2, 3), (1, 50)])
def test_no_transition_is_lost_around_reset_steps(limits):
    made = itertools.count()

    class Numbered(probes.Constant):
        def pay(self, action):
            return float(next(made))

    env = gym.vector.VectorWrapper(SyncVectorEnv([partial(Numbered, x) for x in limits]))
    rewards = np.concatenate([rows.reward.ravel() for rows in collect(env, 60, num_envs=2)])
    total = next(made)
    assert len(set(rewards)) == len(rewards) > total - 50
    assert set(range(total - 100)) <= set(rewards)


@pytest.mark.parametrize("env", ["CartPole-v1", probes.Lottery])
def test_every_episode_of_every_environment_draws_a_fresh_start(env):
    starts = np.concatenate([rows.obs[rows.first][:, 0] for rows in collect(env, 8)])
    assert len(starts) > 10
    assert len(set(starts)) == len(starts)


def test_neighbouring_seeds_share_no_environment_stream():
    seen = []

    class Seeded(probes.Constant):
        def reset(self, *, seed=None, options=None):
            seen.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

    drive.train(drive.small(), Seeded, seeds=3, env_workers=0, eval_every=256, eval_episodes=2)
    counts = collections.Counter(seed for seed in seen if seed > 1)  # The probe takes 0 and 1.
    assert sorted(counts.values()) == [1] * 3 * 4 + [3]  # All are evaluated on one.


def test_arrays_that_an_environment_reuses_are_copied():
    shared = {"count": np.zeros(1, np.float32)}

    class Reusing(probes.Counter):
        observation_space = gym.spaces.Dict(count=probes.UNIT)

        def observe(self):
            shared["count"][:] = self.time
            return shared

    for workers in (0, 2):
        rows = jax.tree.map(np.asarray, collect(Reusing, 1, workers)[0])
        assert np.array_equal(rows.next_obs["count"], rows.obs["count"] + 1)
        assert rows.next_obs["count"].max() == 5
