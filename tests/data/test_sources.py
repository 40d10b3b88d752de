"""Data from `collect`, from a `Trajectory` and from the real Minari."""

import json
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest

import upslope as up
from tests.support import drive, logs, probes
from upslope.data import rows
from upslope.data.dataset import contents_of
from upslope.testing.probe_envs import CORRIDOR_ACTIONS, Corridor


def lean(obs):
    return int(obs[2] > 0)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def by_minari(data_format="hdf5", steps=3):
    env = gym.make("CartPole-v1", max_episode_steps=steps)
    env, seen = minari.DataCollector(env, data_format=data_format), []
    for seed in range(2):
        seen.append(env.reset(seed=seed)[0])
        seen += [env.step(step % 2)[0] for step in range(steps)]
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("pole/short-v0")
    return np.array(seen)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minaris_four_observations_are_three_transitions(data_format, tmp_path):
    seen = by_minari(data_format)
    for source in "minari:pole/short-v0", tmp_path / "pole" / "short-v0":
        data = up.Dataset.read(source)
        steps = contents_of(data).steps
        assert (data.lengths.tolist(), steps.truncated.sum()) == ([3, 3], 2)
        assert steps.action[steps.acted].tolist() == [0, 1, 0] * 2
        np.testing.assert_array_equal(steps.obs, seen)


def test_reading_never_imports_what_the_file_names(tmp_path, monkeypatch):
    by_minari()
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    path = tmp_path / "pole" / "short-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = json.dumps(
        json.loads(metadata["env_spec"]) | {"entry_point": "planted:E"}
    )
    path.write_text(json.dumps(metadata))
    assert len(up.Dataset.read("minari:pole/short-v0")) == 6
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(up.UpslopeError, match="does not record its spaces"):
        up.Dataset.read("minari:pole/short-v0")
    assert not (tmp_path / "imported").exists()


def test_minari_data_that_are_missing_or_too_large_are_refused(monkeypatch):
    with pytest.raises(up.UpslopeError, match="minari download pen/human-v2"):
        up.Dataset.read("minari:pen/human-v2")
    by_minari()
    monkeypatch.setattr(rows, "usable_bytes", lambda: 100)
    with pytest.raises(up.UpslopeError, match="GB of memory"):
        up.Dataset.read("minari:pole/short-v0")


def test_saved_data_open_in_minari_and_come_back_whole(tmp_path):
    data = Corridor(CORRIDOR_ACTIONS[0], ("cost",)).log()
    assert not contents_of(data).steps.mask.all()
    data.save(tmp_path / "corridor-v0")
    logs.assert_same(up.Dataset.read("minari:corridor-v0"), data)
    theirs = minari.load_dataset("corridor-v0")
    assert [x.rewards.sum() for x in theirs] == data.returns.tolist()
    assert theirs[0].actions["move"][0] in (0, 1)
    with pytest.raises(up.UpslopeError, match="already exists"):
        data.save(tmp_path / "corridor-v0")


@pytest.mark.parametrize("name", ["log.csv", "log.pq"])
def test_data_are_not_saved_under_a_name_that_would_be_read_as_a_table(name, tmp_path):
    data = up.collect(lambda _: 0, "CartPole-v1", episodes=1)
    with pytest.raises(up.UpslopeError, match="saved as a folder"):
        data.save(tmp_path / name)


def test_saved_images_lose_nothing(tmp_path):
    space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    frames = np.random.default_rng(0).integers(0, 256, (3, *space.shape), np.uint8)
    data = logs.log(frames[:2], [0, 1], 1, False, frames[1:], obs_space=space)
    data.save(tmp_path / "frames")
    np.testing.assert_array_equal(
        contents_of(up.Dataset.read(tmp_path / "frames")).steps.obs, frames
    )


def test_collect_keeps_the_episodes_that_evaluate_plays():
    policy = drive.train(drive.small(), "CartPole-v1").policy
    for player in lean, policy:
        data = up.collect(player, "CartPole-v1", episodes=11, seed=3)
        played = up.evaluate(player, "CartPole-v1", episodes=11, seed=3)
        assert data.returns.tolist() == data.lengths.tolist() == played.returns.tolist()
    steps = contents_of(data).steps
    assert steps.terminated.sum() == 11
    assert (abs(steps.obs[~steps.acted, 2]) > 0.209).all()  # The pole has fallen.
    assert [policy.act(x) for x in steps.obs[steps.acted]] == steps.action[steps.acted].tolist()


def test_collect_samples_the_actions_that_evaluate_does():
    policy = drive.train(drive.small(), "CartPole-v1").policy
    options = {"episodes": 20, "sample": True}
    data = up.collect(policy, "CartPole-v1", **options)
    assert data.returns.tolist() == up.evaluate(policy, "CartPole-v1", **options).returns.tolist()


def test_collect_truncates_at_max_episode_steps():
    steps = contents_of(up.collect(lean, "CartPole-v1", episodes=2, max_episode_steps=4)).steps
    assert (steps.truncated.tolist(), steps.terminated.any()) == ([0, 0, 0, 1, 0] * 2, False)


@pytest.mark.integration
def test_collect_takes_every_kind_of_space():
    policy = drive.train(drive.small(), probes.Everything, env_workers=0).policy
    data = up.collect(policy, probes.Everything, episodes=3, sample=True)
    assert data.action_space == probes.Everything().action_space
    assert len(data.lengths) == 3


def test_a_trajectorys_streams_become_episodes_and_break_where_rows_do_not_join():
    obs = np.array([[0, 5], [1, 7], [2, 8]], np.float32)[..., None]
    zeros = np.zeros((3, 2), int)
    flags = {"terminated": [[0, 0], [0, 0], [1, 0]], "truncated": zeros}
    trajectory = up.Trajectory(obs=obs, action=zeros, reward=obs[..., 0], next_obs=obs + 1, **flags)
    data = up.Dataset.read(trajectory, observation_space=logs.LINE, action_space=logs.TWO)
    assert contents_of(data).steps.obs[:, 0].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert (data.lengths.tolist(), data.returns.tolist()) == ([3, 1, 2], [3, 5, 15])
