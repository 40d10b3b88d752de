"""Actors that die, environments that raise, and runs that go on elsewhere."""

from functools import partial

import numpy as np
import pytest

import upslope as up
from tests.runners.ray import envs
from tests.support import drive, probes
from tests.training.test_crashes import Flaky
from upslope.core.prng import Stream, env_seed
from upslope.inference.policy import parts_of

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]

KINDS = {"impala": (up.IMPALA, 1), "ppo": (up.PPO, 1), "a3c": (up.A3C, 1), "dqn": (up.DQN, 1)}
KINDS |= {"seeds": (up.PPO, 2)}


@pytest.mark.parametrize("name", drive.quick_only(KINDS, "ppo"))
def test_a_killed_actor_is_replaced_and_its_partial_rollout_is_never_learned_from(name, tmp_path):
    (kind, seeds), env = KINDS[name], partial(envs.KilledOnce, tmp_path, 16)
    with pytest.warns(up.UpslopeWarning, match="Ray worker [01] was lost"):
        run = drive.train(drive.small(kind), env, steps=64 * 60, seeds=seeds, runner=up.Ray(2))
    assert [row["steps"] for row in run.history[::seeds]] == list(range(64, 64 * 61, 64))
    for policy in run.policies:
        snapshot = parts_of(policy).snapshot
        rewards = snapshot.normalizer.inputs.rewards
        assert (int(rewards.samples), rewards.mean, rewards.variance) == (64 * 60, 1, 0)


def test_an_environment_that_raises_stops_the_run_with_its_traceback():
    with pytest.raises(up.UpslopeError, match=r"(?s)Ray worker.*envs\.py.*the valve is stuck"):
        drive.train(drive.small(up.IMPALA), envs.Raising, runner=up.Ray(1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Ray worker")
def test_an_environment_that_always_kills_its_worker_stops_the_run():
    with pytest.raises(up.UpslopeError, match="Ray worker 0 died 4 times in a row"):
        drive.train(drive.small(), envs.Crashing, runner=up.Ray(1))


@pytest.mark.slow
def test_workers_whose_cores_were_taken_start_without_them(monkeypatch):
    monkeypatch.setattr("upslope.runners.ray.actor_pool._PLACING_SECONDS", 1.0)
    monkeypatch.setattr("upslope.runners.ray.runner.cores_for", lambda _: 1_000)
    assert drive.train(drive.small(), "CartPole-v1", runner=up.Ray(2)).steps == 256


@pytest.mark.slow
def test_an_invalid_value_names_its_environment_among_all():
    class Spoilt(probes.Constant):
        def reset(self, *, seed=None, options=None):
            self.is_spoilt = getattr(self, "is_spoilt", seed == last_seed)
            return super().reset(seed=seed)

        def pay(self, action):
            return np.nan if self.is_spoilt and self.time == 3 else 1.0

    last_seed = env_seed(0, Stream.ENVIRONMENTS, 0) + 3
    with pytest.raises(
        up.UpslopeError, match=r"Environment 3 returned a non-finite reward .* step 3"
    ):
        drive.train(drive.small(), Spoilt, runner=up.Ray(2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [up.IMPALA, up.DQN, up.EigenoptionCritic])
def test_a_compiled_run_moves_on_and_off_ray_with_any_number_of_workers(kind, tmp_path):
    drive.train(drive.small(kind), "CartPole-v1", out=tmp_path)
    drive.resume(tmp_path, steps=512, runner=up.Ray(3))
    with pytest.warns(up.UpslopeWarning, match="num_envs=4 is work for only 4 of the 5"):
        drive.resume(tmp_path, steps=768, runner=up.Ray(5))
    run = drive.resume(tmp_path, steps=1_024)
    assert [row["steps"] for row in run.history] == list(range(64, 1_025, 64))
    assert ["time/wait_seconds" in x for x in run.history] == [False] * 4 + [True] * 8 + [False] * 4


@pytest.mark.parametrize("seeds", drive.quick_only([1, 2], 1), ids=["sync", "seeds"])
def test_crashed_environments_are_built_again_and_a_callback_reaches_them(seeds):
    def raise_the_pay(row):
        if row["steps"] == 64:
            row.envs.set_attr("level", 2.0 + row["seed"])
            assert row.envs.call("level") == [2.0 + row["seed"]] * 4

    options = {"steps": 640, "seeds": seeds, "env_restarts": 100, "callback": raise_the_pay}
    run = drive.train(drive.small(), Flaky, runner=up.Ray(2), **options)
    assert sum(row["env/restarts"] for row in run.history) > 1
    assert [row["episode/return"] for row in run.history[-seeds:]] == [10, 15][:seeds]
