"""Data through the front door: alone, beside an environment, and on the command line."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import upslope as up
from tests.support import drive, logs, matrix
from upslope.cli.main import main
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.registry import ONLINE_AGENTS
from upslope.testing.probe_envs import CORRIDOR_ACTIONS, CUE_ACTIONS, Corridor, Cue
from upslope.training import settling
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions

BC, IQL = (kind(hidden=(16,), batch_size=32, learning_rate=5e-3) for kind in (up.BC, up.IQL))
CHOICE, NUMBER = map(Cue, CUE_ACTIONS)


@pytest.fixture(scope="module")
def data():
    return CHOICE.log()


@pytest.fixture(scope="module")
def teacher(data):
    return drive.train(BC, data, steps=200).policy


def without_rewards():
    table = pd.DataFrame({"cue": [-1, 1] * 20, "goes_on": [0, 0, 1, 1] * 10, "choice": [0, 1] * 20})
    return up.Dataset.read(table, env=CHOICE, obs=["cue", "goes_on"], action="choice")


@pytest.mark.integration
def test_seeds_equal_their_solo_runs_and_a_run_resumes_from_its_own_copy(data, tmp_path):
    both = drive.train(BC, data, steps=200, seeds=2)
    drive.train(BC, data, steps=200, seed=1, out=tmp_path, callback=lambda row: row["steps"] == 100)
    resumed = drive.resume(tmp_path)
    assert drive.same_weights(both.policies[1], resumed.policy)
    assert not drive.same_weights(*both.policies)
    logs.assert_same(up.Dataset.read(tmp_path / "data.safetensors"), data)
    up.report(tmp_path, tmp_path / "report.html")
    assert "validation/loss" in (tmp_path / "report.html").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(["dqn", "sac", "td3"], "dqn"))
def test_an_agent_with_replay_draws_its_share_from_the_data(name):
    env = NUMBER if name == "td3" else CHOICE
    actions = np.zeros((8, 1)) if name == "td3" else np.zeros(8, int)
    data = logs.log(0.0, actions, 7, True, 0.0, env.action_space, env.observation_space)

    def shares(net, batch):
        is_marked = batch.is_logged == (batch.reward == 7)
        return batch.is_logged * batch.importance / batch.importance.mean() + 100.0 * ~is_marked

    agent = drive.small(type(ONLINE_AGENTS[name]), data_share=0.25, prioritized=name == "dqn")
    run = drive.train(agent, env, data=data, addons=[up.Loss("share", shares)])
    assert run.history[-1]["loss/share"] == pytest.approx(0.25)


@pytest.mark.slow
def test_the_margin_makes_dqn_follow_demonstrations_against_the_reward():
    wrong = up.collect(lambda obs: int(obs[0] < 0), CHOICE, episodes=64)
    agents = (drive.small(up.DQN, gamma=0, margin_weight=x) for x in (None, 50))
    runs = (drive.train(x, CHOICE, data=wrong, steps=8_000) for x in agents)
    assert [up.evaluate(x.policy, CHOICE).mean for x in runs] == [1, 0]


@pytest.mark.integration
def test_ppo_starts_as_a_clone_and_its_actor_waits_for_the_critic():
    actors = []

    def keep(row):
        actors.append(parts_of(row.policy).snapshot.params["actor"]["output"]["weight"])

    run = drive.train(drive.small(), CHOICE, data=without_rewards(), steps=1_280, callback=keep)
    assert 0.9 < run.history[0]["episode/return"] <= 1
    assert [np.array_equal(x, actors[0]) for x in actors[:3]] == [True, True, False]
    assert ["loss/warmup_value" in row for row in run.history[:3]] == [True, True, False]
    assert run.history[1]["loss/warmup_value"] < run.history[0]["loss/warmup_value"]


@pytest.mark.slow
def test_with_replay_the_critics_learn_the_clones_values_while_its_encoder_waits():
    data, policies = NUMBER.log(), []
    teacher = drive.train(BC, data, steps=300).policy
    agent = drive.small(up.TD3, gamma=0.5, memory="gru", memory_size=4, memory_steps=2)

    def keep(row):
        policies.append(row.policy)
        return row["steps"] >= 960

    agent = agent.changed(updates_per_step=1, learning_rate=1e-2)
    drive.train(agent, NUMBER, init=teacher, steps=10_000, callback=keep)
    first, last = (parts_of(x).snapshot.params for x in (policies[0], policies[-2]))
    drive.assert_trees_close(first, last, 0)
    assert [policies[-2].value([1, x]) for x in (0, 1)] == pytest.approx([1, 2], abs=0.25)


@pytest.mark.slow
def test_the_scale_of_returns_knows_the_data():
    data = logs.log(0.0, [0] * 8, 100, True, 0.0, obs_space=CHOICE.observation_space)
    run = drive.train(drive.small(up.DQN, scale_by_returns=True), CHOICE, data=data, steps=64)
    assert parts_of(run.policy).snapshot.normalizer.reward_size > 15


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(ONLINE_AGENTS, "sac"))
def test_a_policy_of_another_agent_is_distilled(name, teacher):
    agent = matrix.Case(name, "None", "", None, "", False).settings()
    if "option" in name:
        with pytest.raises(up.UpslopeError, match="cannot be distilled"):
            drive.train(agent, CHOICE, init=teacher)
        return
    env = NUMBER if name in ("ddpg", "td3", "crossq") else CHOICE
    teacher = drive.train(BC, env.log(), steps=300).policy if env is NUMBER else teacher
    run = drive.train(agent, env, init=teacher, steps=64)
    assert up.evaluate(run.policy, env).mean > 0.95


@pytest.mark.integration
def test_auto_chooses_for_data(data, teacher):
    def chosen(env, **options):
        init = options.pop("init", None)
        config = RunConfig(agent=up.preset("auto", ""), env=env, options=RunOptions(), **options)
        return settling.chosen(config, resolve(CHOICE, None, None), init and init.agent).agent.name

    assert [chosen(data), chosen(without_rewards())] == ["iql", "bc"]
    assert [chosen(CHOICE, data=data), chosen(CHOICE, data=without_rewards())] == ["dqn", "sac"]
    assert chosen(CHOICE, init=teacher) == "sac"


def test_what_cannot_work_is_refused_with_the_reason(data):
    cases = [
        ("sac", data, {}, "from data alone it would trust"),
        ("bc", CHOICE, {"data": data}, "in the environment's place"),
        ("iql", without_rewards(), {}, "the data have none"),
        ("bc", "log.csv", {}, "needs the names of its columns"),
        ("bc", data, {"eval_every": 10}, "Give eval_env"),
        ("bc", data, {"runner": up.Ray(2)}, "Ray is for environments"),
        ("iql", data, {"addons": [up.Curiosity()]}, "nothing to explore"),
        ("ppo", "CartPole-v1", {"data": data}, "The data set was made for"),
        ("dqn", CHOICE, {"data": without_rewards()}, "no actor"),
        ("dice-sac", CHOICE, {"data": data}, "A team cannot"),
        (up.DQN(margin_weight=1), CHOICE, {}, "no effect without data"),
        ("dqn", CHOICE, {"data": data, "addons": [up.Curiosity(kind="episodic")]}, "data lack"),
    ]
    for agent, env, options, message in cases:
        with pytest.raises(up.UpslopeError, match=message):
            drive.train(agent, env, **options)
    with pytest.raises(up.UpslopeError, match="whole data set"):
        up.Learner("bc", logs.LINE, logs.TWO, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [BC, IQL], ids=["bc", "iql"])
@pytest.mark.parametrize("addon", ["Loss", "Auxiliary", "Prune", "devices", "tensorboard"])
def test_offline_agents_compose(agent, addon, tmp_path):
    env = Corridor(CORRIDOR_ACTIONS[0])
    options = {"devices": {"runner": up.Devices(2)}, "tensorboard": {"tensorboard": ["gradients"]}}
    options = options.get(addon) or {"addons": matrix.ADDONS[addon](None)}
    agent = agent.changed(memory="gru", memory_size=4, memory_steps=4)
    run = drive.train(agent, env.log(), steps=1_000, out=tmp_path, **options)
    assert run.history[-1]["policy/entropy" if agent.name == "bc" else "q/mean"] != 0
    assert drive.same_weights(up.load(tmp_path), run.policy)
    assert run.policy.sparsity == pytest.approx(0.5 * (addon == "Prune"), abs=0.05)


@pytest.mark.slow
def test_a_run_beside_data_resumes_exactly(data, tmp_path):
    for name, agent in {"sac": drive.small(up.SAC, memory="gru"), "ppo": drive.small()}.items():
        options = {"data": data, "steps": 640}
        whole = drive.train(agent, CHOICE, **options)
        drive.train(agent, CHOICE, **options, out=tmp_path / name, callback=lambda _: True)
        assert drive.same_weights(drive.resume(tmp_path / name, env=CHOICE).policy, whole.policy)


def command(text):
    return main(text.split())


@pytest.mark.integration
def test_the_commands_take_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rule.py").write_text("def lean(obs):\n    return int(obs[2] > 0)\n")
    assert command("collect rule.py:lean --env CartPole-v1 --episodes 2 --out pole") == 0
    assert command("check pole") == 0
    assert "Episodes: 2" in capsys.readouterr().out
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "log.csv").write_text("x;y;a\n" + "-1;0;0\n1;0,5;1\n" * 20)
    (tmp_path / "sub" / "c.yaml").write_text(
        "data: log.csv\ncolumns: {obs: [x, y], action: a, action_space: {n: 2}}\n"
        "hidden: [16]\nbatch_size: 32\nlearning_rate: 5e-3\n"
    )
    assert command("train bc --config sub/c.yaml --steps 100 --out one") == 0
    assert command("train bc sub/log.csv --config sub/c.yaml --steps 100 --out two") == 0
    assert drive.same_weights(up.load("one"), up.load("two"))
    assert [up.load("one").act(x) for x in ([-1, 0], [1, 0.5])] == [0, 1]
    assert up.load("one").action_space == gym.spaces.Discrete(2)
    assert command("resume one --steps 150") == 0
    assert command("eval one") == 1
    assert "no environment on record" in capsys.readouterr().err


@pytest.mark.integration
def test_the_flag_puts_a_table_beside_an_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("x,v,a,w,push,pay\n" + "0,0,0,0,0,7\n0,0,0.1,0,1,7\n" * 20)
    (tmp_path / "c.yaml").write_text(
        "columns: {obs: [x, v, a, w], action: push, reward: pay, ends: truncated}\n"
        "hidden: [16]\nbatch_size: 32\nwarmup_steps: 0\nscale_rewards: false\ngamma: 0\n"
        "learning_rate: 0.02\n"
    )
    assert command("train dqn CartPole-v1 --data log.csv --config c.yaml --steps 2e3 --out a") == 0
    assert "and 39 logged transitions" in "".join(capsys.readouterr())
    assert up.load("a").q_values(np.zeros(4))[0] > 3  # CartPole itself pays only 1.


@pytest.mark.integration
def test_replayed_data_without_masks_stop_a_run_at_the_first_mask():
    class Masked(gym.Wrapper):
        def action_masks(self):
            return np.array([True, False])

    def env():
        return Masked(gym.make("CartPole-v1"))

    data = up.collect(lambda _: 0, "CartPole-v1", episodes=2)
    with pytest.raises(up.UpslopeError, match="the data have none") as caught:
        drive.train(drive.small(up.DQN), env, data=data, steps=10_000)
    assert caught.value.run.steps < 100


@pytest.mark.slow
def test_eval_estimates_from_data(data, teacher, tmp_path, capsys):
    data.save(tmp_path / "cue")
    teacher.save(path := tmp_path / "policy.safetensors")
    assert (
        main(["eval", str(path), "--data", str(tmp_path / "cue"), "--gamma", "0.5", "--json"]) == 0
    )
    (found,) = json.loads(capsys.readouterr().out)["policies"]
    assert (found["mean"], found["logged_mean"]) == pytest.approx((1.5, 1.2), abs=0.1)
