"""Worker processes: the same results, clear deaths, and nothing left behind."""

import contextlib
import os
import signal
import sys
import threading
import time

import gymnasium as gym
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.envs.spec import resolve
from upslope.training import setup
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions


def troubled(folder, trouble):
    """A class that cannot be imported, like a notebook's. Environment 3 fails at step 7."""

    class Troubled(probes.Constant):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                (folder / f"{os.getpid()}.pid").touch()
                self.seed, self.steps = seed, 0
            return super().reset(seed=seed)

        def step(self, action):
            self.steps += 1
            if self.steps == 7 and self.seed == 3:
                trouble()
            return super().step(action)

    return Troubled


def pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def jam():
    raise ValueError("the conveyor jammed")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (jam, r"(?s)Environment 3, at its step 7, raised ValueError.*Traceback.*in jam"),
        (lambda: os._exit(5), "environments 2 to 3 died with exit code 5"),
        (lambda: sys.exit(6), "exit code 6"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"exit code -9 \(Killed"),
    ],
)
def test_trouble_is_reported_and_leaves_no_process(trouble, words, tmp_path, monkeypatch):
    monkeypatch.setattr("upslope.runners.host.training_seed", lambda *_: 0)
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(), troubled(tmp_path, trouble), env_workers=2)
    assert len(pids(tmp_path)) == 3  # One tried the environment out before the run.
    assert not any(map(processes.is_running, pids(tmp_path)))


def test_an_exception_in_this_process_keeps_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("upslope.runners.host.training_seed", lambda *_: 0)
    with pytest.raises(up.UpslopeError, match="Environment 3, at its step 7, raised") as raised:
        drive.train(drive.small(), troubled(tmp_path, jam), env_workers=0)
    assert isinstance(raised.value.__cause__, ValueError)


UNGUARDED = """
import os, pathlib, sys, time
import jax, upslope as up
from tests.support.probes import Constant
jax.numpy.ones(3).sum()
class Stuck(Constant):
    def step(self, action):
        if self.np_random_seed < 2:  # It is being tried out.
            return super().step(action)
        print("an environment may print")
        pathlib.Path(folder, f"{os.getpid()}.pid").write_text(os.environ["JAX_PLATFORMS"])
        time.sleep(600)
folder = sys.argv[1]
up.train("ppo", lambda: Stuck(), steps=100, env_workers=2)
"""


@pytest.mark.integration
def test_workers_of_a_killed_unguarded_script_leave_even_when_stuck(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = {**os.environ, "PYTHONPATH": str(processes.ROOT)}
    with processes.python(tmp_path / "script.py", tmp_path, env=environment) as parent:
        processes.wait_until(lambda: len(pids(tmp_path)) == 2 or parent.poll() is not None)
        parent.kill()
        processes.wait_until(lambda: not any(map(processes.is_running, pids(tmp_path))), 20)
    assert [path.read_text() for path in tmp_path.glob("*.pid")] == ["cpu", "cpu"]


@pytest.mark.integration
def test_results_do_not_depend_on_the_workers():
    runs = [drive.train(drive.small(), probes.Lottery, env_workers=n) for n in (0, None, 3)]
    assert all(drive.same_weights(run.policy, runs[0].policy) for run in runs)


class Slow(probes.Constant):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


LOCK = threading.Lock()


def unsendable(lock=LOCK):
    return lambda: lock and Slow()


@pytest.mark.parametrize(
    ("steps", "is_command", "workers", "note"),
    [(10**6, True, 2, ""), (10, True, 0, ""), (10**6, False, 0, "env_workers=2 would save")],
    ids=["a command", "too short a run", "a script"],
)
def test_workers_start_unasked_only_where_they_pay_and_lose_nothing(
    steps, is_command, workers, note, monkeypatch
):
    monkeypatch.setattr(setup, "usable_cores", lambda: 2)
    plan = RunConfig(
        agent=drive.small(), env=Slow, options=RunOptions(steps=steps), is_command=is_command
    )
    with contextlib.ExitStack() as stack:
        found = setup.set_up(plan, setup.probed(plan, stack), None, stack)
    assert (found.workers, bool(found.notes)) == (workers, bool(note))
    assert note in "".join(found.notes)


def test_only_an_installed_id_with_fixed_arguments_counts_as_free_of_a_scripts_state():
    gym.register("Slow-v0", Slow)
    assert resolve("FrozenLake-v1", {"is_slippery": False}, False).package
    assert not resolve("FrozenLake-v1", {"desc": ["SF", "FG"]}, False).package
    assert not resolve("Slow-v0", None, False).package
    del gym.registry["Slow-v0"]


def test_workers_that_were_asked_for_are_not_dropped_silently():
    with pytest.raises(up.UpslopeError, match="cannot be sent to a worker"):
        drive.train(drive.small(), unsendable(), env_workers=2)
