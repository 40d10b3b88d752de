"""The commands and tools, by agent or team."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

import upslope as up
from tests.cli.test_commands import SMALL
from tests.support import drive, games
from upslope.cli.main import main

GAME = f"{games.__file__}:LastWord"


def always_two(obs):
    return 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run in which X learns, and O is fixed."""
    out = tmp_path_factory.mktemp("game") / "run"
    teams = ["--teams", "{rival: {agents: [o], player: random}}"]
    assert main(["train", "ppo", GAME, "--steps", "256", "--out", str(out), *teams, *SMALL]) == 0
    return out


def test_check_shows_the_teams_and_each_agents_return(capsys):
    assert main(["check", f"{games.__file__}:Crowd", "--steps", "50"]) == 0
    shown = capsys.readouterr().out
    assert "one policy: ant (ant_0, ant_1, ant_2)" in shown
    assert "2 for ant_0, 4 for ant_1, 4 for ant_2" in shown
    assert "Masks: found" in shown
    assert up.check("classic/tictactoe-v3", steps=300).findings == ()
    fitting = up.check(games.Signal, steps=20).agents
    assert {"ppo", "sac"} <= set(fitting)
    assert {"dqn", "td3", "dice-ppo"}.isdisjoint(fitting)


def test_eval_keeps_the_fixed_players_and_takes_others(folder, capsys):
    player = ["--player", f"x={__file__}:always_two"]
    assert main(["eval", str(folder), "--env", GAME, "--json", "--episodes", "5", *player]) == 0
    means = json.loads(capsys.readouterr().out)["means"]
    assert (means["return/x"], means["wins/x"], means["losses/o"]) == (1, 1, 1)
    assert main(["eval", str(folder), "--env", GAME, "--player", "x"]) == 1
    assert "AGENT=PLAYER" in capsys.readouterr().err


def test_a_policy_outside_its_seeds_folder_takes_no_players_from_a_config(folder, tmp_path, capsys):
    moved = shutil.copytree(folder, tmp_path / "run")
    file = (moved / "seed-0").rename(moved / "other") / "policy.safetensors"
    assert main(["eval", str(file), "--env", GAME]) == 1
    assert "Nothing plays o" in capsys.readouterr().err


def test_resume_and_record_need_no_teams(folder, tmp_path):
    assert main(["resume", str(folder), "--env", GAME, "--steps", "320"]) == 0
    assert main(["record", str(folder), "--env", GAME, "--out", str(tmp_path / "a.gif")]) == 0
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF")


def test_a_report_is_by_agent_and_a_baseline_meets_the_same_opponent(folder, tmp_path):
    out, loser = tmp_path / "report.html", lambda _: 0
    up.report(folder, out, env=games.LastWord, baselines={"a": always_two, "b": loser}, episodes=5)
    page = out.read_text()
    assert "Returns by agent" in page
    assert "return/x" in page


def test_export_writes_an_agent_or_a_team(tmp_path, capsys):
    run = drive.train(drive.small(), games.Turns, out=tmp_path / "run")
    command, obs = ["export", str(run.path), "--out"], np.array([[1, 1], [2, 0]], np.float32)
    assert main([*command, str(tmp_path / "a.onnx")]) == 1
    assert "--for" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "o.onnx"), "--for", "o"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "o.onnx")
    (given,) = session.get_inputs()
    actions = session.run(None, {given.name: obs})[0]
    assert actions.tolist() == [run.agents["o"].act(x) for x in obs]
    up.export(run.policy.teams["x"], tmp_path / "team.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "team.onnx")
    assert len(session.get_inputs()) == 2
