"""Work is never lost: crashes, interrupts and hangs."""

import ctypes
import os
import pickle
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import upslope as up
from tests.support import drive, probes, processes
from upslope.inference.policy import parts_of


class Flaky(probes.Counter):
    """Its crashes follow from its seed, as a solver's do. None comes while it is probed."""

    level = 1.0

    def __init__(self, chance=0.02, where="step"):
        super().__init__()
        self.chance, self.where = chance, where

    def gamble(self):
        if self.np_random_seed > 1 and self.np_random.random() < self.chance:
            if self.where == "process":
                os._exit(3)
            raise RuntimeError("the solver did not converge")

    def reset(self, **options):
        result = super().reset(**options)
        if self.where == "reset":
            self.gamble()
        return result

    def pay(self, action):
        if self.where != "reset":
            self.gamble()
        return self.level


def stop_at(steps, how):
    return lambda row: how() if row["steps"] == steps else None


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("how", "kind"),
    [(lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt), (fail, ZeroDivisionError)],
)
def test_whatever_ends_a_run_holds_the_run_so_far(how, kind):
    options = {"steps": 640, "eval_every": 64, "seeds": 2}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(kind, match=r"error\.run") as stopped:
        drive.train(drive.small(), probes.Lottery, callback=stop_at(128, how), **options)
    signal.signal(signal.SIGINT, previous)
    whole = drive.train(drive.small(), probes.Lottery, callback=stop_at(128, lambda: 1), **options)
    run = stopped.value.run
    assert (run.steps, drive.untimed(run.history)) == (128, drive.untimed(whole.history))
    assert drive.same_weights(run.policies[1], whole.policies[1])
    assert drive.same_weights(run.best, whole.best)


def test_a_crash_holds_the_run_and_names_the_ways_on():
    with pytest.raises(up.UpslopeError, match=r"(?s)converge.*env_restarts.*error\.run") as crash:
        drive.train(drive.small(), lambda: Flaky(0.002), steps=10**4)
    assert crash.value.run.steps > 0
    with pytest.raises(up.UpslopeError) as caught:
        drive.train(drive.small(), lambda: Flaky(1))
    assert caught.value.run is None


def test_the_best_policy_is_kept_with_or_without_a_folder_and_over_a_resume(tmp_path):
    class Fading(probes.Constant):
        def pay(self, action):
            return scores[0]

    def fade(row):
        scores.pop(0)

    for out in (None, tmp_path):
        scores = [1.0, 3.0, 2.0, 1.0, 0.0, 0.0]
        run = drive.train(drive.small(), Fading, eval_every=64, callback=fade, out=out)
        assert (parts_of(run.best).metadata.steps, run.steps) == (128, 256)
    assert drive.same_weights(drive.resume(tmp_path, env=Fading, steps=320).best, run.best)
    with pytest.raises(up.UpslopeError, match="no evaluation"):
        _ = drive.train(drive.small(), probes.Constant).best


def test_each_resume_meets_new_episodes(tmp_path):
    drive.train(drive.small(), probes.Constant, steps=64, out=tmp_path)
    seeds = []

    class Broken(probes.Constant):
        def pay(self, action):
            seeds.append(self.np_random_seed)
            raise RuntimeError

    for _ in range(3):
        with pytest.raises(up.UpslopeError):
            drive.resume(tmp_path, env=Broken, steps=128)
    assert len(set(seeds) - {0}) == 3


RESTARTED = {
    "step": (Flaky, {}),
    "reset": (lambda: Flaky(0.1, "reset"), {}),
    "vector": (lambda: SyncVectorEnv([Flaky] * 4), {}),
    "workers": (Flaky, {"env_workers": 2}),
    "dying workers": (lambda: Flaky(0.005, "process"), {"env_workers": 2}),
}


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", drive.quick_only(RESTARTED, "step", "reset", "vector", "dying workers")
)
def test_crashed_environments_are_built_again_as_the_callback_left_them(name):
    env, options = RESTARTED[name]
    options |= {
        "steps": 640,
        "callback": lambda row: row["steps"] == 64 and row.envs.set_attr("level", 2.0),
    }
    history = drive.train(drive.small(), env, env_restarts=100, **options).history
    restarts = sum(row["env/restarts"] for row in history)
    assert restarts > 1
    assert {(x["episode/return"], x["episode/length"]) for x in history[3:]} == {(10, 5)}
    with pytest.raises(up.UpslopeError, match=f"All env_restarts={restarts - 1} have been used"):
        drive.train(drive.small(), env, env_restarts=restarts - 1, **options)


def test_no_transition_joins_a_crashed_episode_to_the_next():
    settings = drive.small(up.DQN, return_steps=1, replay_capacity=4_000)
    source = drive.resolve(lambda: Flaky(0.1), None, None)
    agent, state = drive.fresh(settings, source.spaces)
    rollouts = drive.rollouts(agent, state, source, 8, restarts=1_000)
    assert any((x.truncated & (x.next_obs[..., 0] < 5)).any() for x in rollouts)
    for rows in rollouts:
        obs, next_obs = rows.obs[..., 0], rows.next_obs[..., 0]
        assert np.array_equal(next_obs, obs + 1)
        assert np.array_equal(rows.first, obs == 0)
        assert np.array_equal(obs[1:], np.where(rows.truncated, 0, next_obs)[:-1])


@pytest.mark.parametrize("env", [probes.Constant(), "CartPole-v1"])
def test_restarts_need_something_to_build(env):
    with pytest.raises(up.UpslopeError, match="env_restarts builds Python environments again"):
        drive.train(drive.small(num_envs=None), env, env_restarts=1)


def test_a_failed_evaluation_never_stops_training_and_restarts_ride_it_out():
    options = {"eval_env": lambda: Flaky(0.1), "eval_every": 64}
    with pytest.warns(up.UpslopeWarning, match="failed, and training goes on"):
        run = drive.train(drive.small(), probes.Counter, **options)
    assert [(x["eval/failed"], "eval/return" in x) for x in run.history] == [(1, False)] * 4
    run = drive.train(drive.small(), probes.Counter, env_restarts=50, **options)
    assert [row["eval/return"] for row in run.history] == [5] * 4


def test_a_nan_in_a_run_with_replay_leaves_the_last_good_policy(tmp_path):
    class Spoilt(probes.JaxConstant):
        def pay(self, time, action):
            return jnp.where(time == 70, jnp.nan, 1.0)

    with pytest.raises(up.UpslopeError, match="non-finite reward") as fault:
        drive.train(
            drive.small(up.DQN), Spoilt(-1), steps=640, out=tmp_path, checkpoint_every=10**6
        )
    assert parts_of(up.load(tmp_path)).metadata.steps == 256
    assert drive.same_weights(up.load(tmp_path), fault.value.run.policy)
    assert pickle.loads(pickle.dumps(fault.value.run.policy)).agent.name == "dqn"


class Hanging(probes.Constant):
    def __init__(self, folder, native):
        super().__init__()
        self.folder, self.native = Path(folder), native

    def pay(self, action):
        if (self.folder / "hang").exists():
            (self.folder / "hung").touch()
            if self.native:  # A second lock of one mutex never returns, whatever signal comes.
                mutex = ctypes.create_string_buffer(64)
                for _ in range(2):
                    ctypes.CDLL(None).pthread_mutex_lock(mutex)
            time.sleep(600)
        return 1.0


HANG = """
import pathlib, sys
from tests.training.test_crashes import Hanging, drive
folder, native, workers = sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])
hang = lambda row: row["steps"] == 128 and pathlib.Path(folder, "hang").touch()
options = {"steps": 10**4, "checkpoint_every": 10**4, "callback": hang, "env_workers": workers}
drive.train(drive.small(), lambda: Hanging(folder, native), out=f"{folder}/run", **options)
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("native", "workers"),
    drive.quick_only([(False, 0)], (False, 0))
    + [pytest.param(*x, marks=pytest.mark.slow) for x in [(True, 0), (True, 2)]],
)
def test_one_sigterm_saves_names_the_stuck_environment_and_ends_the_process(
    native, workers, tmp_path
):
    with processes.python("-c", HANG, tmp_path, native, workers) as child:
        try:
            processes.wait_until(lambda: (tmp_path / "hung").exists() or child.poll() is not None)
            child.terminate()
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert ("environments 0 to 1 is stuck" if workers else "Environment 0 is stuck") in errors
    assert "Traceback" not in errors
    assert parts_of(up.load(tmp_path / "run")).metadata.steps == 128


def test_a_learner_goes_on_learning_past_a_rate_that_ends_at_zero():
    env, agent = probes.Lottery(), drive.small(num_envs=1, learning_rate=up.Linear(0.01, 0))
    learner = up.Learner(agent, env.observation_space, env.action_space, steps=16)
    obs, weights = env.reset(seed=0)[0], []
    for _ in range(64):
        obs, *result, _ = env.step(learner.act(obs))
        learner.observe(obs, *result)
        weights += [drive.weights(learner.policy)[0].tobytes()] if learner.update() else []
    assert len(set(weights[1:])) == 3


@pytest.mark.parametrize(
    ("agent", "options", "words"),
    [
        (up.DQN(priority_alpha=0.9), {}, "priority_alpha=0.9 has no effect without prioritized"),
        (up.DQN(max_value=5), {}, "without atoms above 1"),
        (up.SAC(burn_in_steps=3), {}, "without memory"),
        (up.DiCE(up.PPO(memory_size=8)), {}, "without memory"),
        (up.DiCE(up.PPO(), diversity=False, fuse="pcgrad"), {}, "without diversity"),
        (up.PPO(), {"addons": [up.Prune(threshold=0.1, ramp_share=0.2)]}, "without sparsity"),
        (up.PPO(), {"addons": [up.Auxiliary(reward=1, pretraining_share=0.2)]}, "pretraining"),
        (up.PPO(), {"checkpoint_every": 64}, "without a folder"),
        (up.PPO(), {"eval_episodes": 3}, "Set eval_every too"),
        (up.PPO(), {"runner": up.Ray(2, queue_rollouts=3)}, "only in async"),
    ],
)
def test_a_setting_without_its_switch_is_refused(agent, options, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(agent, "CartPole-v1", **options)
