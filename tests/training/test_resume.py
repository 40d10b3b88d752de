import json
import random
import signal
import time

import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.io import container

STEPS = 25_600
OPTIONS = {"steps": STEPS, "seeds": 2, "checkpoint_every": 700, "eval_every": 5_000}
AGENTS = {"ppo": drive.small(memory="gru"), "dqn": drive.small(up.DQN, prioritized=True)}

# Trains or resumes. It can be told to die half way through writing its nth file.
SCRIPT = f"""
import os, pathlib, signal, sys
import upslope as up
from tests.training.test_resume import AGENTS
out, fatal_write, kind = pathlib.Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
sync, writes = os.fsync, 0
def sync_or_die(descriptor):
    global writes
    partial = next(out.rglob("*.partial"), None)
    writes += partial is not None
    if partial and writes == fatal_write:
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    sync(descriptor)
os.fsync = sync_or_die
def report(row):
    print(row["steps"], flush=True)
if (out / "config.yaml").exists():
    up.resume(out, callback=report)
else:
    up.train(AGENTS[kind], "CartPole-v1", out=out, callback=report, **{OPTIONS})
"""


def rows_on_disk(folder, seed=0):
    lines = (folder / f"seed-{seed}" / "metrics.jsonl").read_text().splitlines()
    return drive.untimed(map(json.loads, lines))


def arrays(folder, seed, name, kind):
    saved = container.read(folder / f"seed-{seed}" / f"{name}.safetensors", kind)
    return {name: array.whole() for name, array in saved.arrays.items()}


@pytest.fixture(scope="module", params=["dqn", pytest.param("ppo", marks=pytest.mark.slow)])
def unbroken(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("unbroken")
    return drive.train(AGENTS[request.param], "CartPole-v1", out=folder, **OPTIONS)


def assert_same_as(unbroken, folder):
    run = drive.resume(folder)
    assert drive.untimed(run.history) == drive.untimed(unbroken.history)
    for seed in (0, 1):
        assert rows_on_disk(folder, seed) == rows_on_disk(unbroken.path, seed)
        for file in (("checkpoint", "checkpoint"), ("policy", "policy"), ("best", "policy")):
            drive.assert_trees_close(
                arrays(folder, seed, *file), arrays(unbroken.path, seed, *file)
            )
    assert not list(folder.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.exact
def test_kills_at_random_moments_and_in_mid_save_change_nothing(unbroken, tmp_path):
    chance = random.Random(0)
    # Write 3 is seed 0's first checkpoint. The others fall among policies and checkpoints.
    for fatal_write in (3, 0, 12, 0, 15, 0):
        arguments = tmp_path, fatal_write, unbroken.policy.agent.name
        with processes.python("-c", SCRIPT, *arguments) as process:
            if not fatal_write:
                for _ in range(chance.randrange(1, 30)):
                    process.stdout.readline()
                time.sleep(chance.uniform(0, 0.02))
                process.kill()
            assert process.wait(120) == -signal.SIGKILL, process.stderr.read()
        assert fatal_write == 0 or list(tmp_path.rglob("*.partial"))
    assert 0 < arrays(tmp_path, 0, "checkpoint", "checkpoint")["iteration/low"] < STEPS // 64
    with (tmp_path / "seed-0" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"seed": 0, "ste')
    assert_same_as(unbroken, tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize(
    "number", drive.quick_only([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], signal.SIGTERM)
)
def test_a_signal_saves_a_checkpoint(unbroken, tmp_path, number):
    never = SCRIPT.replace("'checkpoint_every': 700", "'checkpoint_every': 10**9")
    never = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + never
    never = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); " + never
    with processes.python("-c", never, tmp_path, 0, unbroken.policy.agent.name) as process:
        reported = [int(process.stdout.readline()) for _ in range(9)][-1]
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == -number
    assert f"upslope resume {tmp_path}" in errors
    saved = 64 * arrays(tmp_path, 1, "checkpoint", "checkpoint")["iteration/low"]
    assert reported <= saved < STEPS
    assert_same_as(unbroken, tmp_path)


def test_a_signal_abandons_a_python_rollout(tmp_path):
    taken, is_training = [], False

    def note(row):
        nonlocal is_training
        is_training = True

    class Interrupting(probes.Constant):
        def step(self, action):
            taken.extend([action] * is_training)
            if len(taken) == 6:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        drive.train(drive.small(), Interrupting, out=tmp_path, callback=note)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(taken) == 8
    assert arrays(tmp_path, 0, "checkpoint", "checkpoint")["iteration/low"] == 1


def test_a_longer_total_holds_the_schedules(tmp_path):
    settings = drive.small(learning_rate=up.Linear(0.5, 0.25))
    drive.train(settings, "CartPole-v1", steps=128, out=tmp_path)
    drive.resume(tmp_path, steps=192)
    run = drive.resume(tmp_path, steps=256)
    assert [row["schedule/learning_rate"] for row in run.history] == [0.5, 0.375, 0.25, 0.25]
    assert drive.same_weights(drive.resume(tmp_path).policy, run.policy)
    with pytest.raises(up.UpslopeError, match="already made 256"):
        drive.resume(tmp_path, steps=100)
    assert drive.resume(tmp_path).steps == 256


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_added_steps_learn_even_if_the_learning_rate_had_reached_zero(fraction, tmp_path):
    settings = drive.small(learning_rate=up.Linear(0.5, 0, fraction), gamma=up.Linear(0.5, 0))
    before = drive.train(settings, "CartPole-v1", out=tmp_path)
    run = drive.resume(tmp_path, steps=512)
    assert [x["schedule/learning_rate"] for x in run.history[4:]] == [0.25, 0.1875, 0.125, 0.0625]
    assert [x["schedule/gamma"] for x in run.history[4:]] == [0] * 4
    assert not np.array_equal(*(drive.weights(x.policy)[0] for x in (before, run)))


def test_a_python_environment_says_that_it_restarts(tmp_path, capsys):
    drive.train(drive.small(), "CartPole-v1", compiled=False, out=tmp_path)
    with drive.quietly():
        assert not up.resume(tmp_path, steps=512).compiled
    assert "Open episodes start again" in capsys.readouterr().err


def test_going_on_with_another_environment_is_pointed_out(tmp_path):
    drive.train(drive.small(), probes.Constant, out=tmp_path)
    with pytest.warns(up.UpslopeWarning, match="trained on Constant .* goes on with Counter"):
        drive.resume(tmp_path, env=probes.Counter)


def test_recorded_code_is_never_imported(tmp_path):
    source = tmp_path / "env.py"
    source.write_text("from tests.support.probes import Constant")
    drive.train(drive.small(), f"{source}:Constant", out=tmp_path / "run")
    source.write_text("raise SystemExit('imported')")
    with pytest.raises(up.UpslopeError, match=r"up.resume\(path, env=\.\.\.\), or --env"):
        up.resume(tmp_path / "run")


def test_arguments_are_recorded_if_they_are_data(tmp_path):
    kwargs = {"limit": 2, "ending": ("terminated",)}
    drive.train(drive.small(), probes.Constant, env_kwargs=kwargs, out=tmp_path / "data")
    run = drive.resume(tmp_path / "data", env=probes.Constant, steps=512)
    assert run.history[-1]["episode/length"] == 2

    kwargs["ending"] = {"terminated"}
    drive.train(drive.small(), probes.Constant, env_kwargs=kwargs, out=tmp_path / "code")
    with pytest.raises(up.UpslopeError, match="env_kwargs on record"):
        up.resume(tmp_path / "code", env=probes.Constant)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": "Acrobot-v1"}, "The checkpoint was made for the observation space"),
        ({"agent": up.PPO(epochs=5)}, "epochs=2, not 5"),
    ],
)
@pytest.mark.filterwarnings("ignore:The run was trained on")
def test_a_mismatch_is_refused_and_changes_nothing(options, words, tmp_path):
    drive.train(drive.small(), "CartPole-v1", out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    with pytest.raises(up.UpslopeError, match=words):
        drive.resume(tmp_path, steps=512, **options)
    assert before == {path: path.read_bytes() for path in before}


def test_a_lost_checkpoint_does_not_cost_the_rest(tmp_path):
    run = drive.train(drive.small(), "CartPole-v1", out=tmp_path)
    (tmp_path / "seed-0" / "checkpoint.safetensors").unlink()
    with pytest.raises(up.UpslopeError, match="is missing"):
        drive.resume(tmp_path)
    assert drive.same_weights(up.load(tmp_path), run.policy)
    assert len(rows_on_disk(tmp_path)) == 4


def test_a_folder_has_one_run_at_a_time(tmp_path):
    def intrude(row):
        with pytest.raises(up.UpslopeError, match="in use"):
            drive.resume(tmp_path)
        return True

    assert drive.train(drive.small(), "CartPole-v1", out=tmp_path, callback=intrude).steps == 64
    with pytest.raises(up.UpslopeError, match=f"upslope resume {tmp_path}"):
        drive.train(drive.small(), "CartPole-v1", out=tmp_path)
    with pytest.raises(up.UpslopeError, match=f"Did you mean {tmp_path}"):
        drive.resume(tmp_path / "seed-0")
