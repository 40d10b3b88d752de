"""The agent "auto": what it chooses, and that the choice is said, recorded and kept."""

import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.core.spaces import Spaces
from upslope.inference.policy import parts_of
from upslope.io.config_file import read_config
from upslope.training.auto import Auto

BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (32, 32, 3), np.uint8)
PROBE = f"{probes.__file__}:Constant"


def chosen(action, steps=20_000, *, observation=BOX, compiled=False):
    return Auto().choose(Spaces.of(observation, action), steps, compiled=compiled).agent


@pytest.mark.parametrize(
    ("action", "name"),
    [
        (BOX, "sac"),
        (spaces.Dict(on=spaces.Discrete(2), power=BOX), "sac"),
        (spaces.Discrete(3), "dqn"),
        (spaces.Discrete(5_000), "dqn"),
        (spaces.MultiDiscrete([4, 4]), "dqn"),
        (spaces.MultiBinary(9), "ppo"),
        (spaces.MultiBinary(40), "ppo"),
        (spaces.Tuple([BOX, spaces.MultiBinary(9)]), "ppo"),
        (spaces.Box(0, np.inf, (1,)), "ppo"),
    ],
)
def test_a_small_budget_goes_to_an_agent_with_replay_if_the_actions_allow(action, name):
    assert chosen(action).name == name


@pytest.mark.parametrize(("compiled", "most"), [(True, 200_000), (False, 1_000_000)])
def test_a_large_budget_goes_to_ppo_and_sooner_if_the_environment_is_compiled(compiled, most):
    names = [chosen(BOX, steps, compiled=compiled).name for steps in (most, most + 1)]
    assert names == ["sac", "ppo"]


@pytest.mark.parametrize("action", [BOX, spaces.Discrete(2)])
@pytest.mark.parametrize("steps", [1, 500, 20_000, 70_000, 1_000_000])
def test_the_updates_are_bounded_and_most_steps_are_learned_from(action, steps):
    agent = chosen(action, steps)
    assert 0 < agent.updates_per_step * steps <= 250_000
    assert agent.warmup_steps <= steps / 10


def test_few_continuous_actions_get_fewer_updates_and_one_step_returns():
    few, many = chosen(BOX), chosen(spaces.Box(-1, 1, (3,)))
    assert (few.updates_per_step, few.return_steps) == (1, 1)
    assert many == up.SAC()


def test_images_get_fewer_updates():
    assert chosen(BOX, observation=IMAGE).updates_per_step == 0.25 < chosen(BOX).updates_per_step


@pytest.mark.integration
def test_the_command_chooses_says_and_records_and_resuming_keeps_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", PROBE, "--steps", "128", "--hidden", "8", "--gamma", "0.5"]) == 0
    assert "auto chose dqn" in capsys.readouterr().err
    saved = read_config(tmp_path / "runs" / "auto-Constant" / "config.yaml")
    assert (saved["agent"], saved["hidden"], saved["gamma"]) == ("dqn", [8], 0.5)
    run = drive.resume("runs/auto-Constant", env=PROBE, steps=256)
    assert parts_of(run.policy).settings.warmup_steps == saved["warmup_steps"] == 12


def test_a_setting_that_the_choice_lacks_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "auto", PROBE, "--clip-range", "0.1"]) == 1
    assert "auto chose dqn, which has no setting 'clip_range'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_with_an_initial_policy_it_is_that_policys_agent():
    first = drive.train(drive.small(), probes.Constant).policy
    settings = parts_of(drive.train("auto", probes.Constant, init=first).policy).settings
    assert (settings.name, settings.hidden, settings.epochs) == ("ppo", (16,), 2)


def test_a_learner_takes_it():
    learner = up.Learner("auto", BOX, spaces.Box(0, np.inf, (1,)), steps=1_000)
    assert parts_of(learner.policy).settings.name == "ppo"


def test_its_settings_come_through_preset_and_not_through_train():
    spaces = drive.spaces_of("CartPole-v1")
    assert up.preset("auto", "", gamma=0.5).choose(spaces, 100, compiled=True).agent.gamma == 0.5
    with pytest.raises(up.UpslopeError, match=r"Set it on the agent: up.PPO\(gamma="):
        up.train("auto", "CartPole-v1", gamma=0.9)
