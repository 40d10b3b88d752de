"""What is settled or refused before Ray starts."""

import sys
import threading
from pathlib import Path

import gymnasium as gym
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.cli import commands
from upslope.cli.main import main
from upslope.envs.spec import resolve
from upslope.registry import ONLINE_AGENTS
from upslope.runners.ray.serialization import SerializedCode
from upslope.training import settling
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def settled(agent, is_new=True, **options):
    plan = RunConfig(agent=agent, env="CartPole-v1", options=RunOptions(steps=1, **options))
    return settling.settled(plan, resolve(plan.env, None, None), is_new=is_new).agent


def test_each_agent_has_its_mode():
    modes = {name: up.Ray(4).layout(x, 1).mode for name, x in ONLINE_AGENTS.items()}
    lagging = dict.fromkeys(("impala", "dqn", "ddpg", "td3", "sac"), "async")
    lagging |= dict.fromkeys(("crossq", "tqc", "simba-v2"), "async")
    lagging |= dict.fromkeys(("a3c", "option-critic", "eigenoption-critic"), "gradients")
    assert modes == dict.fromkeys(ONLINE_AGENTS, "sync") | lagging


@pytest.mark.parametrize(
    ("ray", "seeds", "layout"),
    [
        (up.Ray(1), 1, ("async", 1)),
        (up.Ray(5), 3, ("seeds", 5)),
        (up.Ray(6), 3, ("async", 2)),
        (up.Ray(2, mode="SYNC"), 3, ("sync", 1)),
    ],
)
def test_workers_are_divided_among_seeds(ray, seeds, layout):
    assert ray.layout(up.DQN(), seeds) == layout


def test_automatic_environments_grow_only_until_each_worker_has_one():
    agents = up.PPO(), up.A3C(), up.DiCE(up.PPO()), up.PPO(num_envs=3)
    counts = [[settled(x, ray_workers=n).values()["num_envs"] for x in agents] for n in (3, 11)]
    assert settled(up.A3C(num_envs=6), ray_workers=3).gradient_workers == 2
    assert counts == [[8, 8, 10, 3], [16, 16, 20, 3]]


def test_dqn_becomes_ape_x_only_where_the_user_has_not_chosen():
    def chosen(agent, **options):
        agent = settled(agent, **{"ray_workers": 2, **options})
        return agent.prioritized, agent.epsilon

    assert chosen(up.DQN()) == (True, 0.4)
    assert chosen(up.DQN(prioritized=False, epsilon=0.2)) == (False, 0.2)
    for options in ({"ray_workers": 0}, {"ray_mode": "sync"}, {"seeds": 2}, {"is_new": False}):
        assert chosen(up.DQN(), **options) == (False, up.DQN().epsilon)


def vector():
    return gym.vector.SyncVectorEnv([probes.Constant] * 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"runner": up.Ray(2, mode="async")}, "ppo needs fresh data"),
        ({"agent": "trpo", "runner": up.Ray(2, mode="gradients")}, "trpo needs fresh data"),
        ({"agent": "sac", "runner": up.Ray(2, mode="gradients")}, "modes async, sync and seeds"),
        ({"env": probes.Constant()}, "An instance is never cloned"),
        ({"env": vector}, "cannot be divided among 2 Ray workers"),
        ({"env": probes.Constant, "env_workers": 2}, "Ray and env_workers"),
        ({}, r"pip install 'upslope\[ray\]'"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(up.UpslopeError, match=message):
        drive.train(
            **{"agent": "ppo", "env": "CartPole-v1", "runner": up.Ray(2), **changes}, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray-address auto", "ray_address needs ray_workers"),
        ("--ray-workers 2 --ray-address ray://head:10001", "must run on a node"),
        ("--ray-workers 2 --ray-address head", "is HOST:PORT"),
        ("--ray-workers 2 --ray-mode asinc", "Did you mean 'async'"),
        ("--ray-workers 2 --devices 2", "Ray and devices"),
    ],
)
def test_refusals_of_flags(flags, message, capsys):
    assert main(["train", "ppo", "CartPole-v1", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_config_from_a_cluster_runs_without_ray(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ray.yaml").write_text("ray_workers: 8\nray_address: 10.9.8.7:6379\nray_mode: sync\n")
    monkeypatch.setattr(commands, "launch", lambda plan, *_, **__: plans.append(plan))
    monkeypatch.setattr(commands, "_summarize", lambda _: None)
    plans, command = [], ["train", "ppo", "CartPole-v1", "--config", "ray.yaml"]
    assert main(command) == main([*command, "--ray-workers", "0"]) == 0
    assert [x.options.ray for x in plans] == [up.Ray(8, "10.9.8.7:6379", mode="sync"), None]


def test_serialized_code_holds_the_users_modules_for_a_machine_that_lacks_them(
    tmp_path, monkeypatch
):
    (tmp_path / "own_rewards.py").write_text("def pay():\n    return 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    import own_rewards

    serialized = SerializedCode.of(own_rewards.pay)
    assert serialized.open() is own_rewards.pay
    monkeypatch.setitem(sys.modules, "own_rewards", None)
    assert serialized.open()() == 7
    assert serialized.open().__code__.co_filename == str(tmp_path / "own_rewards.py")
    with pytest.raises(up.UpslopeError, match="Install the same version"):
        serialized._replace(version="0.0").open()
    with pytest.raises(up.UpslopeError, match="cannot be sent to a Ray worker"):
        SerializedCode.of(threading.Lock())
