import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import upslope as up
from tests.support import drive, probes
from tests.support.strategies import EVERY_KIND
from upslope.agents import actor_critic
from upslope.envs.source import resolve
from upslope.learning.epochs import cut_windows


def prepared(settings, env=probes.Lottery):
    source = resolve(env, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    (trajectory,) = drive.rollouts(agent, state, source, 1)
    model, result = jax.jit(agent.actor.prepare)(state.model, trajectory, drive.dials(settings))
    return agent, model, trajectory, result


def mlp(params, x):
    for layer in params["hidden"]:
        x = np.tanh(x @ layer["weight"] + layer["bias"])
    return x @ params["output"]["weight"] + params["output"]["bias"]


def test_targets_and_losses_match_numpy():
    settings = drive.small(gamma=0.9, gae_lambda=0.8, entropy_weight=0.01, scale_rewards=False)
    agent, model, rows, result = prepared(settings)
    params = jax.device_get(model.params)
    values, next_values = (mlp(params["critic"], x)[..., 0] for x in (rows.obs, rows.next_obs))
    advantages, later = np.zeros_like(values), 0
    for t in reversed(range(16)):
        error = rows.reward[t] + 0.9 * next_values[t] - values[t]
        later = advantages[t] = error + 0.72 * np.where(rows.truncated[t], 0, later)
    standard = (advantages - advantages.mean()) / advantages.std()
    np.testing.assert_allclose(result.rows.value_target, advantages + values, atol=1e-5)
    np.testing.assert_allclose(result.rows.advantage, standard, atol=1e-5)

    moved = jax.tree.map(lambda x: 2 * x, params)
    log_probs = special.log_softmax(mlp(moved["actor"], rows.obs), axis=-1)
    ratio = np.exp(np.take_along_axis(log_probs, rows.action[..., None], -1)[..., 0] - rows.extras)
    assert (ratio < 0.8).any()
    assert (ratio > 1.2).any()
    expected = {
        "policy": -np.minimum(ratio * standard, ratio.clip(0.8, 1.2) * standard),
        "value": 0.5 * (mlp(moved["critic"], rows.obs)[..., 0] - advantages - values) ** 2,
        "entropy": 0.01 * (np.exp(log_probs) * log_probs).sum(-1),
    }
    (phase,) = agent.actor.phases(model.statistics, drive.dials(settings))
    losses, _ = jax.jit(phase.losses)(moved, cut_windows(result.rows, result.memory, 1))
    assert losses.keys() == expected.keys()
    for name, items in losses.items():
        np.testing.assert_allclose(items[0], expected[name].ravel(), atol=1e-4, err_msg=name)


def test_value_targets_do_not_change_with_standardising():
    on, off = (prepared(drive.small(normalize_advantages=x))[3].rows for x in (True, False))
    np.testing.assert_allclose(on.value_target, off.value_target, atol=1e-6)
    assert not np.allclose(on.advantage, off.advantage)


def test_a_time_limit_bootstraps_with_the_memory_from_before_the_reset():
    """A successor's value must be the one it would have had if the episode had gone on."""
    settings = drive.small(memory="gru", gae_lambda=0.0, gamma=1.0, scale_rewards=False)
    cut, whole = (prepared(settings, lambda n=n: probes.Counter(n))[3].rows for n in (3, 99))
    np.testing.assert_allclose(cut.value_target[2], 1 + whole.value[3], atol=1e-5)


def test_reading_a_rollout_in_parts_changes_nothing(monkeypatch):
    settings = drive.small(memory="gru")
    agent, model, trajectory, _ = prepared(settings)
    whole = agent.actor.prepare(model, trajectory, drive.dials(settings))
    monkeypatch.setattr(actor_critic, "_VALUES_AT_ONCE", 20)
    parts = agent.actor.prepare(model, trajectory, drive.dials(settings))
    drive.assert_trees_close(parts, whole, 1e-5)


def test_the_first_update_starts_from_ratios_of_one():
    run = drive.train(drive.small(epochs=1, minibatch_size=64), probes.Track)
    assert all(abs(row["policy/kl"]) < 1e-7 for row in run.history)


class Rescaled(probes.Lottery):
    def observe(self):
        return 4096 * super().observe()

    def pay(self, action):
        return 1024 * super().pay(action)


def test_learning_does_not_depend_on_the_units():
    plain, large = (
        drive.train(drive.small(), env, steps=640) for env in (probes.Lottery, Rescaled)
    )
    for ours, theirs in zip(plain.history, large.history, strict=True):
        assert 1024 * ours["episode/return"] == theirs["episode/return"]
        assert ours["loss/value"] == pytest.approx(theirs["loss/value"], rel=1e-3)


class Everything(gym.Env):
    """Every kind of leaf, in the observation and in the action, with an image and a mask."""

    def __init__(self):
        image = spaces.Box(0, 255, (2, 6, 5), np.uint8)
        self.observation_space = spaces.Tuple([EVERY_KIND, image])
        self.action_space = spaces.Dict(rest=EVERY_KIND, pick=spaces.Discrete(3, start=5))
        self.mask = {"pick": [1, 0, 1], "rest": {"z": [None] * 11, "a/b": {2: None}}}
        self.mask["rest"]["a"] = {"b": (None, None)}

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["pick"] != 6
        self.time += 1
        info = {"action_mask": self.mask}
        return self.observation_space.sample(), float(action["pick"]), False, self.time == 3, info


def test_everything_at_once(tmp_path):
    agent = drive.small(memory="lstm", see_last_action=True, see_last_reward=True)
    run = drive.train(agent, Everything, out=tmp_path, env_workers=0)
    loaded = up.load(tmp_path)
    assert loaded.action_space == Everything().action_space
    drive.assert_trees_close(*(drive.play(x, Everything(), True) for x in (run.policy, loaded)))


@pytest.mark.parametrize(
    ("memory", "least", "most"), [("gru", 0.99, 1), ("lstm", 0.99, 1), (None, 0.45, 0.55)]
)
def test_a_cue_is_recalled_only_with_memory(memory, least, most):
    env = probes.CueAndRecall(delay=5)
    run = drive.train(up.PPO(memory=memory), env, steps=20_000, seeds=3)
    for policy in run.policies:
        assert least <= up.evaluate(policy, env, episodes=2_000).mean <= most
