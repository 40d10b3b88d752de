import math
import os
import warnings

import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.io import container
from upslope.registry import AGENTS
from upslope.training.final_checks import lack_of_progress
from upslope.training.intervals import Intervals
from upslope.training.launch import launch
from upslope.training.presets import PRESETS
from upslope.training.run_config import RunConfig


@pytest.mark.integration
def test_the_main_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        run = up.train("ppo", "CartPole-v1", steps=100_000, seed=0, progress=False)
    assert run.compiled
    assert up.evaluate(run.policy, "CartPole-v1", episodes=100).mean >= 475
    assert run.path is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("agent", "env"), PRESETS)
def test_a_name_means_the_preset(agent, env):
    tuned = up.preset(agent, env.replace("*", "Breakout"))
    assert tuned == AGENTS[agent].changed(**PRESETS[agent, env].settings)
    assert up.preset(agent, "Unknown-v0") == AGENTS[agent]
    assert up.preset(agent.upper(), env, gamma=0.5).member.gamma == 0.5


def test_a_near_miss_of_a_preset_is_pointed_out():
    with pytest.warns(up.UpslopeWarning, match="Did you mean 'CartPole-v1'"):
        up.preset("ppo", "cartPole-v1")


@pytest.mark.parametrize("per_iteration", [1, 7, 32, 2_500])
@pytest.mark.parametrize("start", [0, 2**31 - 3_000])
def test_intervals_count_transitions_and_fire_on_crossing(per_iteration, start):
    intervals = Intervals(per_iteration, start + 5_000, start + 5_000, 1_000, 1_000)
    iterations = range(start // per_iteration + 1, intervals.last + 1)
    crossing = [
        n for n in iterations if n * per_iteration // 1_000 > (n - 1) * per_iteration // 1_000
    ]
    for due in (intervals.next_evaluation, intervals.next_checkpoint):
        assert [n for n in iterations if due(n - 1) == n] == sorted({*crossing, intervals.last})


def test_the_best_policy_is_kept(tmp_path):
    run = drive.train(drive.small(), "CartPole-v1", steps=3_000, eval_every=500, out=tmp_path)
    scores = {row["steps"]: row["eval/return"] for row in run.history if "eval/return" in row}
    assert list(scores) == [64 * math.ceil(n / 64) for n in range(500, 3_001, 500)]
    metadata = container.read(tmp_path / "seed-0" / "best.safetensors", "policy").header["origin"]
    assert metadata["eval_return"] == scores[metadata["steps"]] == max(scores.values())


def test_a_separate_eval_env_does_not_take_the_arguments():
    options = {"env_kwargs": {"max_episode_steps": 3}, "eval_env": "CartPole-v1"}
    row = drive.train(drive.small(), "CartPole-v1", **options).history[-1]
    assert row["eval/length"] > row["episode/length"] == 3


def test_a_run_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = drive.train(drive.small(), "CartPole-v1", out="run", callback=lambda _: os.chdir(os.sep))
    assert drive.same_weights(up.load(tmp_path / "run"), run.policy)


def test_a_callback_sees_every_row_and_can_stop_all_seeds():
    seen = []
    run = drive.train(
        drive.small(),
        "CartPole-v1",
        seeds=2,
        callback=lambda row: seen.append(row) or len(seen) > 2,
    )
    assert seen == run.history
    assert (run.steps, len(seen), len(run.policies)) == (128, 4, 2)


@pytest.mark.integration
def test_training_can_start_from_a_policy(tmp_path):
    first = drive.train(drive.small(), probes.Lottery, steps=20_000).policy
    first.save(tmp_path / "first.safetensors")
    for init in (first, tmp_path / "first.safetensors", None):
        row = drive.train(drive.small(), probes.Lottery, steps=64, init=init).history[0]
        assert (row["episode/return"] > 4) == (init is not None)
    other = drive.train(drive.small(activation="relu"), probes.Lottery, steps=64, init=first)
    assert other.history[0]["episode/return"] > 4


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        (drive.small(learning_rate=0), probes.Lottery, "no better than it began"),
        (drive.small(learning_rate=0, num_envs=64, rollout_steps=8), "CartPole-v1", "no better"),
        (drive.small(), probes.Constant, "from 5 to 5"),
        (drive.small(), lambda: probes.Constant(limit=-1), "no episode ended"),
    ],
)
def test_a_run_that_learned_nothing_says_so(settings, env, words):
    with pytest.warns(up.UpslopeWarning, match=words):
        up.train(settings, env, steps=5_000, progress=False)


def test_a_good_start_or_rising_evaluations_are_no_lack_of_progress():
    row = {"episode/count": 50, "episode/return": 80, "episode/return_std": 10, "episode/length": 9}
    assert lack_of_progress([row, row], 8)
    assert lack_of_progress([row | {"eval/return": 70}] * 2, 8)
    assert not lack_of_progress([row | {"eval/return": x} for x in (70, 75)], 8)
    wild = {"episode/return": -2e4, "episode/return_std": 1.4e5}
    assert not lack_of_progress([row | wild, row], 8)
    assert not lack_of_progress([row, row], 8, was_trained=True)
    assert "got worse" in lack_of_progress([row, row | {"episode/return": 9}], 8, was_trained=True)
    init = drive.train(drive.small(), probes.Constant).policy
    with warnings.catch_warnings():
        warnings.simplefilter("error", up.UpslopeWarning)
        up.train(drive.small(), probes.Constant, steps=256, init=init, progress=False)


def rows_of(returns):
    names = "episode/count", "episode/return", "episode/return_std", "episode/length"
    return [dict(zip(names, (len(x), x.mean(), x.std(), 200), strict=True)) for x in returns]


def test_learning_within_the_first_episodes_is_progress_and_noise_is_not():
    noise = np.random.default_rng(0).normal(-150, 90, (200, 12, 4))
    assert sum(bool(lack_of_progress(rows_of(x), 4)) for x in noise) >= 190
    noise[:, 0] -= 1_000
    assert not any(lack_of_progress(rows_of(x), 4) for x in noise)


@pytest.mark.integration
def test_a_run_says_whether_it_uses_a_preset(capsys):
    for name, words in (("CartPole-v1", "the preset for CartPole-v1"), ("Catch-v0", "No preset")):
        config = RunConfig.from_values(
            {"agent": "ppo", "env": name, "steps": 64, **drive.small().values()}
        )
        launch(config, None)
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(("last", "advice"), [(79, "Train for longer"), (40, "its best policy")])
def test_a_fall_in_the_return_gets_advice_of_its_own(last, advice):
    common = {"episode/count": 50, "episode/return_std": 10, "episode/length": 100}
    rows = [{**common, "episode/return": x} for x in (80, last)]
    assert advice in lack_of_progress(rows, num_envs=8)


@pytest.mark.parametrize(
    ("agent", "options", "words"),
    [
        ("pop", {}, "Did you mean 'ppo'"),
        (up.PPO, {}, r"up.PPO\(\)"),
        ("ppo", {"steps": None}, "no ppo preset"),
        ("ppo", {"steps": 1.5}, "steps must be a whole number"),
        ("ppo", {"steps": 0}, "steps must be at least 1"),
        ("ppo", {"seed": -1}, "seed must be at least 0"),
        ("ppo", {"seeds": [1, 2]}, "seeds must be a whole number"),
        ("ppo", {"callback": 3}, "callback must be a function"),
        ("ppo", {"init": 3}, "init must be a Policy"),
        ("ppo", {"env_kwargs": [1]}, "env_kwargs must map"),
        ("ppo", {"addons": [3]}, "add-on"),
        ("ppo", {"runner": 3}, "runner"),
        (up.PPO(num_envs=10**6, rollout_steps=10**7), {}, "Lower num_envs"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(agent, options, words, tmp_path):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(agent, probes.Constant, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(up.UpslopeError, match="Cannot write"):
        drive.train(drive.small(), probes.Constant, out=tmp_path / "file")
