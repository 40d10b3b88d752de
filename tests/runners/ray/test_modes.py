"""Each way of running on Ray, beside what one process does."""

import contextlib
import os
import time
from functools import partial

import jax
import numpy as np
import pytest

import upslope as up
from examples.simulators.reach import BitFlipping
from tests.addons.test_cost_limit import Gears
from tests.contracts.test_agents import CONTRACTS
from tests.contracts.test_custom_agents import EXAMPLES, TINY
from tests.games.test_streams import CROWD
from tests.runners.ray import envs
from tests.runners.test_runners import Counting, advance
from tests.support import drive, games, probes
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.io.config_file import read_config
from upslope.registry import given_agent
from upslope.runners.base import Schedules
from upslope.runners.ray.config import Layout

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]

FRESH = "ppo", "dice-ppo", "trpo", "a2c", "pqn", "dqn", "dice-sac", "eigenoption-critic"
ROUNDING = 1e-5 if os.environ["XLA_FLAGS"] else 0  # The quick compiler rounds by a program's shape.


def assert_same_rows(ours, theirs):
    for one, other in zip(drive.untimed(ours), drive.untimed(theirs), strict=True):
        assert one == pytest.approx(other, rel=1e-4, abs=1e-5)


@pytest.mark.exact
@pytest.mark.parametrize("name", drive.quick_only(FRESH, "ppo"))
def test_workers_in_step_give_the_host_runners_weights(name):
    """Three workers hold 1, 1 and 2 copies, so one of them acts for two members of a team."""
    settings, env = CONTRACTS[name].settings(memory="gru"), CONTRACTS[name].env(probes.Track)
    host, spread = (
        drive.train(settings, env, steps=640, runner=x) for x in (None, up.Ray(3, mode="sync"))
    )
    ours, theirs = ([drive.weights(x) for x in run.teams[0]] for run in (spread, host))
    drive.assert_trees_close(ours, theirs, ROUNDING)
    assert_same_rows(spread.history, host.history)


@pytest.mark.parametrize("mode", drive.quick_only(["sync", "async"], "sync"))
def test_workers_run_an_agent_from_the_users_own_file(mode):
    small = {name: drive.SMALL[name] for name in ("batch_size", "updates_per_step", "warmup_steps")}
    agent = given_agent(f"{EXAMPLES}/munchausen_dqn.py:MunchausenDQN").changed(**TINY, **small)
    host, spread = (
        drive.train(agent, probes.Lottery, runner=x) for x in (None, up.Ray(2, mode=mode))
    )
    assert spread.history[-1]["loss/q"] > 0
    if mode == "sync":
        drive.assert_trees_close(drive.weights(spread.policy), drive.weights(host.policy), ROUNDING)


@pytest.mark.parametrize("env", drive.quick_only([games.Crowd, games.JaxCrowd], games.Crowd))
def test_workers_give_each_agent_of_a_game_its_own_rows(env):
    teams = {"script": up.Fixed("ant_0", games.first_legal)}
    with games.rollouts() as seen:
        run = drive.train(drive.small(), env, teams=teams, addons=[up.SelfPlay()], runner=up.Ray(2))
    assert games.rows_in(seen) == [row for row in CROWD if row[0]]
    assert run.history[-1]["episode/return/ant_0"] == 2
    assert len({column.tobytes() for x in seen for column in x.action.T}) == 16


def test_each_environment_keeps_its_seed_and_no_step_is_made_in_vain(tmp_path):
    host = drive.train(drive.small(), probes.Lottery)
    run = drive.train(drive.small(), partial(envs.Logged, tmp_path), runner=up.Ray(2))
    assert drive.same_weights(run.policy, host.policy)
    assert list(envs.steps_by_process(tmp_path).values()) == [128, 128]
    assert {row["info/is_on_cpu"] for row in run.history} == {1}


@pytest.mark.slow
def test_workers_run_a_jax_environment_compiled():
    settings = drive.small(memory="gru")
    alone, spread = (drive.train(settings, probes.JaxTrack, runner=x) for x in (None, up.Ray(2)))
    assert spread.compiled
    drive.assert_trees_close(drive.weights(spread.policy), drive.weights(alone.policy), 1e-4)


@pytest.mark.slow
def test_a_fake_agent_goes_through():
    from upslope.runners.ray.runner import RayRunner

    source = resolve(probes.Constant, None, None)
    schedules = Schedules.of({"rate": up.Linear(8, 0, 0.5)}, 8)
    runner = RayRunner(Counting, Counting(), source, schedules, up.Ray(2), Layout("sync", 2), 8, 0)
    with contextlib.closing(runner):
        _, results = advance(runner, [runner.start(0, None)], 3)
    seen = [[x[name][0, 1] for x in results] for name in ("carry", "version", "rate")]
    assert seen == [[0, 4, 8], [0, 1, 2], [8, 6, 4]]


@pytest.mark.parametrize("depth", drive.quick_only([1, 3], 3))
def test_impalas_actors_run_ahead_of_a_slow_learner_only_as_far_as_the_queue(depth, tmp_path):
    ahead = []

    def dawdle(row):
        time.sleep(0.15)
        ahead.append(sum(envs.steps_by_process(tmp_path).values()) - row["steps"])

    agent, env = drive.small(up.IMPALA, lag_rollouts=9), partial(envs.Logged, tmp_path)
    runner = up.Ray(2, queue_rollouts=depth)
    run = drive.train(agent, env, steps=64 * 12, runner=runner, callback=dawdle)
    assert max(ahead) == 64 * depth
    lags = [row["policy/lag"] for row in run.history]
    assert lags[0] == 0
    assert depth - 1 <= np.mean(lags[4:]) <= depth


def test_ape_x_explores_by_actor_and_ranks_what_it_stores(tmp_path):
    agent = drive.small(up.DQN, learning_rate=0, warmup_steps=0, num_envs=2, rollout_steps=64)
    env = partial(envs.Logged, tmp_path)
    run = drive.train(agent, env, steps=128 * 40, runner=up.Ray(2), out=tmp_path / "run")
    config = read_config(run.path / "config.yaml")
    assert (config["prioritized"], config["epsilon"]) == (True, 0.4)
    # All values stay 0, so the greedy action is 0, and half of the random ones are 1.
    actions = [x.read_bytes()[256:] for x in tmp_path.glob("*.steps")]
    rates = sorted(2 * x.count(b"1") / len(x) for x in actions)
    assert rates == [pytest.approx(0.4**8, abs=0.01), pytest.approx(0.4, abs=0.08)]
    assert "loss/q" in run.history[-1]


LAGGING = "a3c", "impala", "dqn", "td3", "sac", "option-critic", "eigenoption-critic"


@pytest.mark.parametrize("name", drive.quick_only(LAGGING, "a3c"))
def test_lagging_workers_learn_with_the_statistics_that_they_are_sent(name):
    """Raw observations lie near 1,000, so only a worker who centres them is ever paid well."""
    settings, env = CONTRACTS[name].settings(gamma=0.5), CONTRACTS[name].env(envs.FarFromZero)
    run = drive.train(settings, env, steps=20_032, runner=up.Ray(3))
    assert run.steps == 20_032
    assert np.mean([row["episode/return"] for row in run.history[-10:]]) > 3.7  # Chance is 2.5.
    assert [run.policy.act([1_000 + x]) > 0 for x in (-1, 1)] == [False, True]
    assert np.mean([row["policy/lag"] for row in run.history]) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "kind", "mode"),
    [
        (drive.small(up.SimbaV2), "both", "sync"),
        (drive.small(up.DQN, scale_by_returns=True), "lifelong", "async"),
        (drive.small(up.IMPALA), "lifelong", "async"),
        (drive.small(up.A3C), "lifelong", "gradients"),
    ],
)
def test_a_bonus_learns_in_every_mode(agent, kind, mode):
    options = {"addons": [up.Curiosity(kind=kind, weight=0.1)], "steps": 1_280}
    run = drive.train(agent, probes.Lottery, runner=up.Ray(2, mode=mode), **options)
    errors = [row["curiosity/distillation"] for row in run.history]
    assert errors[-1] < errors[0] / 2
    if mode == "sync":
        assert_same_rows(run.history[:2], drive.train(agent, probes.Lottery, **options).history[:2])


def test_seeds_are_spread_over_the_workers_and_equal_their_solo_runs(tmp_path):
    agent, env = drive.small(up.DQN), partial(envs.Logged, tmp_path)
    spread = drive.train(agent, env, seeds=3, runner=up.Ray(2))
    processes = envs.steps_by_process(tmp_path)
    assert sorted(processes.values()) == [256, 512]
    assert os.getpid() not in processes
    alone = drive.train(agent, env, seeds=3)
    assert all(map(drive.same_weights, spread.policies, alone.policies))
    assert [row.get("loss/q") for row in spread.history] == [x.get("loss/q") for x in alone.history]


@pytest.mark.slow
def test_compiled_seeds_go_on_exactly_without_ray(tmp_path):
    agent, options = drive.small(up.DQN), {"seeds": 2, "steps": 640}
    whole = drive.train(agent, "CartPole-v1", **options)
    options |= {"out": tmp_path, "callback": lambda row: row["steps"] >= 320}
    drive.train(agent, "CartPole-v1", runner=up.Ray(2), **options)
    assert all(map(drive.same_weights, drive.resume(tmp_path).policies, whole.policies))


@pytest.mark.slow
def test_with_workers_to_spare_each_seed_gets_several(tmp_path):
    spread = drive.train(drive.small(), partial(envs.Logged, tmp_path), seeds=2, runner=up.Ray(4))
    assert list(envs.steps_by_process(tmp_path).values()) == [128] * 4
    alone = drive.train(drive.small(), probes.Lottery, seeds=2)
    assert all(map(drive.same_weights, spread.policies, alone.policies))


@pytest.mark.slow
def test_the_users_encoder_loss_and_pruning_reach_gradient_workers():
    def encoder(space, key):
        weight = jax.random.normal(key, (1, 8))
        return jax.tree_util.Partial(lambda weight, obs: obs @ weight, weight)

    addons = [up.Loss("own", lambda net, _: net.value() ** 2), up.Prune(sparsity=0.5)]
    agent = drive.small(up.A3C, encoder=encoder)
    run = drive.train(agent, probes.Lottery, steps=4_000, addons=addons, runner=up.Ray(2))
    assert run.history[-1]["loss/own"] > 0
    assert run.policy.sparsity == pytest.approx(0.5, abs=0.05)
    assert parts_of(run.policy).metadata.steps == run.steps


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [(up.DQN, 1), pytest.param(up.SAC, 2, marks=pytest.mark.slow)],
)
def test_hindsight_and_a_budget_of_minutes_reach_the_workers(kind, seeds):
    agent = drive.small(kind, prioritized=False, learning_rate=up.Linear(1e-3, 1e-4))
    options = {"steps": None, "minutes": 0.5, "seeds": seeds, "runner": up.Ray(2)}
    run = drive.train(agent, partial(BitFlipping, 4), addons=[up.Hindsight()], **options)
    assert run.history[-1]["hindsight/reward_mismatch"] == 0
    assert run.history[-1]["time/total_seconds"] >= 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", [up.PPO, up.IMPALA, up.A3C, up.DQN])
def test_a_cost_limit_counts_episodes_in_every_mode(kind):
    addons = [up.CostLimit("cost", 0.1)]
    run = drive.train(drive.small(kind), Gears(), steps=1_280, addons=addons, runner=up.Ray(2))
    costs = [row["cost/cost"] for row in run.history if "cost/cost" in row]
    assert 0.1 < np.mean(costs) < 3.5
    assert run.history[-1]["multiplier/cost"] > 10 * run.history[0]["multiplier/cost"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async", "seeds"])
def test_data_beside_an_environment_reach_the_learner(mode):
    data = up.collect(lambda _: 0, "CartPole-v1", episodes=3)
    options = {"data": data, "runner": up.Ray(1, mode=mode), "compiled": False}
    run = drive.train(drive.small(up.DQN, margin_weight=1), "CartPole-v1", **options)
    assert run.history[-1]["loss/margin"] > 0
