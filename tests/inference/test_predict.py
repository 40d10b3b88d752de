"""Stable-Baselines3's call on a policy."""

import gymnasium as gym
import jax
import numpy as np
import pytest

from tests.support import drive, probes


@pytest.fixture(scope="module")
def policy():
    return drive.train(drive.small(memory="gru", learning_rate=0.05), probes.Track).policy


def test_with_its_state_passed_back_it_acts_as_act_does(policy):
    env, state, actions = probes.Track(), None, []
    for _ in range(2):
        (obs, info), ended, start = env.reset(), False, True
        while not ended:
            action, state = policy.predict(obs, state, [start], True, info["action_mask"])
            obs, _, terminated, truncated, info = env.step(action)
            actions, ended, start = [*actions, action], terminated or truncated, False
    drive.assert_trees_close(actions, drive.play(policy, env) * 2)


def test_a_batch_gives_a_batch_that_is_sampled_by_default(policy):
    obs, _ = gym.vector.SyncVectorEnv([probes.Track] * 3).reset()
    mask = np.array([[True, True, False]] * 3)
    sampled, _ = policy.predict(obs, action_masks=mask)
    assert len(set(sampled["tip"][:, 0])) > 1
    batch, _ = policy.predict(obs, deterministic=True, action_masks=mask)
    one, _ = policy.predict(probes.Track().reset()[0], deterministic=True, action_masks=mask[0])
    drive.assert_trees_close(jax.tree.map(lambda x: x[2], batch), one, 1e-6)


@pytest.mark.slow
def test_stable_baselines3_evaluates_it():
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    policy = drive.train("ppo", "CartPole-v1", steps=None).policy
    env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env("CartPole-v1", 4, 0)
    assert evaluation.evaluate_policy(policy, env, 8)[0] >= 475
