import json
import os

import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.cli.main import main
from upslope.io.config_file import read_config

SMALL = ["--num-envs", "4", "--rollout_steps", "16", "--hidden", "16", "--epochs", "2"]
SMALL += ["--minibatch-size", "32"]
PROBE = f"{probes.__file__}:Constant"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_team_and_addons_come_from_a_config_and_flags_and_resume_unnamed(tmp_path, capsys):
    config = (
        "agent: dice-ppo\nsize: 2\nPrune: {Sparsity: 0.9, ramp-share: 0}\nauxiliary: {reward: 1}"
    )
    (tmp_path / "team.yaml").write_text(config)
    flags = ["--prune", "sparsity=0.5", "--auxiliary", "slowness=Linear(0, 1)", "probes=forward"]
    arguments = ["--config", "team.yaml", "--env", PROBE, "--steps", "128", "--out", "run", *SMALL]
    assert main(["train", *arguments, *flags, "--no-diversity"]) == 0
    saved = read_config(tmp_path / "run" / "config.yaml")
    assert up.Prune(**saved["prune"]) == up.Prune(sparsity=0.5, ramp_share=0)
    expected = up.Auxiliary(reward=1, slowness=up.Linear(0, 1), probes=["forward"])
    assert up.Auxiliary(**saved["auxiliary"]) == expected
    assert (saved["size"], saved["diversity"], saved["addons"]) == (2, False, [])
    assert main(["resume", "run", "--steps", "192", "--env", PROBE]) == 0
    assert "team's mean return 5" in capsys.readouterr().out
    assert up.load("run").sparsity >= 0.5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prune", "0.9"], "--prune takes settings such as sparsity=0.9"),
        (["--prune", "sparsty=0.9"], "Did you mean 'sparsity'"),
        (["--auxiliary", "{inverse: -1}"], "inverse must be at least 0"),
        (["--auxiliary", "{inverse: "], "--auxiliary: this is not valid YAML"),
        (["--auxiliary", "fuse=mine.py:f"], "Unknown fusion"),
        (["--size", "3"], "agent that has it: dice-ppo, dice-sac"),
        (["--sparsity", "0.9"], "--prune sparsity="),
        (["--prune", "sparsity=0.9", "ppo", "CartPole-v1"], "Put them first"),
    ],
)
def test_a_wrong_addon_flag_is_refused(flags, words, capsys):
    assert main(["train", "ppo", "CartPole-v1", *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.integration
def test_train_resume_and_eval(tmp_path, capsys):
    flags = ["--steps", "2.56e2", "--seeds=2", "--learning-rate", "Linear(1e-3, 1e-4)"]
    assert main(["train", "ppo", "CartPole-v1", *flags, *SMALL]) == 0
    folder = tmp_path / "runs" / "ppo-CartPole-v1"
    assert sorted(path.name for path in (folder / "seed-1").iterdir()) == [
        "best.safetensors",
        "checkpoint.safetensors",
        "metrics.jsonl",
        "policy.safetensors",
    ]
    assert main(["resume", str(folder), "--steps", "512"]) == 0
    assert "Seed 1: 512 steps" in capsys.readouterr().out
    assert main(["resume", str(folder), "--steps", "1024", "--epochs", "2"]) != 0
    assert "--epochs cannot change when a run is resumed" in capsys.readouterr().err

    assert main(["eval", str(folder), "--episodes", "5", "--json"]) == 0
    means = [
        up.evaluate(up.load(folder / f"seed-{n}"), "CartPole-v1", episodes=5).mean for n in (0, 1)
    ]
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(sum(means) / 2)
    assert main(["eval", str(folder), "--episodes", "5", "--best"]) == 0
    assert "best.safetensors: mean return" in capsys.readouterr().out

    assert main(["train", "--config", str(folder / "config.yaml")]) == 0
    assert drive.same_weights(up.load("runs/ppo-CartPole-v1-2"), up.load(folder))


def test_flags_override_the_config_which_overrides_the_preset(tmp_path):
    (tmp_path / "c.yaml").write_text("gamma: 0.5\nclip_range: 0.3\nsteps: 64")
    flags = ["--config", "c.yaml", "--gamma", "0.7", "--out", "run", "--quiet", *SMALL]
    assert main(["train", "ppo", "CartPole-v1", *flags]) == 0
    agent = up.load("run").agent
    assert (agent.gamma, agent.clip_range) == (0.7, 0.3)
    tuned = up.preset("ppo", "CartPole-v1")
    assert agent.learning_rate == tuned.learning_rate != up.PPO().learning_rate


def test_code_is_named_on_the_command_line_each_time(tmp_path, capsys):
    kwargs = ["--env-kwargs", "{limit: 3}"]
    assert main(["train", "ppo", PROBE, "--steps", "64", *kwargs, *SMALL]) == 0
    assert read_config(tmp_path / "runs" / "ppo-Constant" / "config.yaml")["env"] == PROBE
    for command in (
        ["eval", "runs/ppo-Constant"],
        ["resume", "runs/ppo-Constant"],
        ["train", "--config", "runs/ppo-Constant/config.yaml"],
    ):
        assert main(command) == 1
        assert "never imports code" in capsys.readouterr().err
    assert main(["resume", "runs/ppo-Constant", "--env", PROBE, "--steps", "128"]) == 0
    assert "upslope: warning: Seed 0: the run ended no better" in capsys.readouterr().err
    assert main(["eval", "runs/ppo-Constant", "--env", PROBE, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == 3


@pytest.mark.integration
def test_an_encoder_can_be_named(tmp_path, capsys):
    (tmp_path / "net.py").write_text("def doubled(space, key): return lambda obs: 2 * obs")
    encoder = ["--encoder", "net.py:doubled"]
    assert main(["train", "ppo", PROBE, "--steps", "64", "--out", "run", *encoder, *SMALL]) == 0
    for command in ("eval", "resume"):
        assert main([command, "run", "--env", PROBE]) == 1
        assert "--encoder FILE.py:NAME" in capsys.readouterr().err
        assert main([command, "run", "--env", PROBE, *encoder]) == 0


@pytest.mark.integration
def test_add_ons_can_be_named(tmp_path):
    (tmp_path / "more.py").write_text("import upslope as up; one = up.Loss('one', lambda *_: 1)")
    addons = ["--addons", "more.py:one"]
    assert main(["train", "trpo", "CartPole-v1", "--steps=64", "--out=run", *addons, *SMALL]) == 0
    assert json.loads((tmp_path / "run/seed-0/metrics.jsonl").read_text())["loss/one"] == 1
    assert main(["resume", "run"]) == 1
    assert main(["resume", "run", *addons]) == 0


def test_run_names_are_legal_everywhere(tmp_path, monkeypatch):
    gym = probes.gym
    spec = gym.envs.registration.EnvSpec("ALE/Pong.x-v5", probes.Constant)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert main(["train", "ppo", f"json:{spec.id}", "--steps", "64", *SMALL]) == 0
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["ppo-ALE-Pong-x-v5"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "No env is given"),
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo", "No env is given"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPole-v9", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 1", "Did you mean '--gamma'"),
        ("train ppo CartPole-v1 --steps 1.5", "whole number"),
        ("train ppo CartPole-v1 --learning-rate -1e-3", "at least 0"),
        ("train ppo CartPole-v1 --steps", "expected one argument"),
        ("train ppo CartPole-v1 --config none.yaml", "Cannot read the config"),
        ("train ppo CartPole-v1 --env-kwargs {", "not valid YAML"),
        ("train ppo CartPole-v1 --no-compiled --env-workers 99", "more than num_envs"),
        ("resume nowhere", "not a run folder"),
        ("eval nowhere", "Cannot read the policy"),
        ("eval .", "holds no policy"),
    ],
)
def test_a_refusal_is_one_message(command, words, tmp_path, capsys):
    assert main(command.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("upslope: error: ")
    assert words in message
    assert not list(tmp_path.iterdir())


def test_list(capsys):
    assert main(["list"]) == 0
    assert {"ppo", "Pendulum-v1", "100,000"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["train", "resume", "eval", "list"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: upslope {command}")


def test_help_imports_nothing_heavy():
    script = "import sys; from upslope.cli.main import main; main(['--help']); print(*sys.modules)"
    words = processes.finish(processes.python("-c", script)).split()
    assert "resume" in words
    assert not {"jax", "numpy", "gymnasium"} & set(words)


def test_importing_every_name_starts_no_backend():
    script = "from upslope import *; import upslope.cli.commands; PPO()"
    environment = {**os.environ, "JAX_PLATFORMS": "nonexistent"}
    processes.finish(processes.python("-c", script, env=environment))
    failing = processes.python("-c", "import jax; jax.devices()", env=environment)
    assert "nonexistent" in failing.communicate()[1]


@pytest.mark.parametrize(("own", "expected"), [(None, "false"), ("true", "true")])
def test_gpu_memory_is_not_preallocated_unless_the_user_says_so(own, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_PREALLOCATE": own} if own else {})
    main(["list"])
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == expected


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train CartPole-v1 ppo", "Name the agent first"),
        ("tune ppo --env CartPole-v1", "Usage: upslope tune AGENT ENV"),
        ("eval --sample runs", "A flag may have taken it"),
        ("check garden:Garden", "Did you mean garden.py:Garden?"),
        ("check CartPole-v1 --env-kwargs {beds:4}", "a space after each colon"),
        ("check CartPole-v1 --env-kwargs beds=4", "as in '{size: 5}'"),
        ("train --config .", "Did you mean best.yaml?"),
    ],
)
def test_a_newcomers_slip_is_named(command, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "garden.py").touch()
    (tmp_path / "best.yaml").touch()
    assert main(command.split()) == 1
    assert words in "".join(capsys.readouterr())


def test_check_blames_a_data_set_for_its_own_error(tmp_path, capsys):
    data = up.collect(lambda _: 0, "CartPole-v1", episodes=2)
    data.save(tmp_path / "pole")
    assert main(["check", str(tmp_path / "pole"), "--sets", "absent"]) == 1
    assert "The data set has an error" in capsys.readouterr().err
