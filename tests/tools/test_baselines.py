import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from tests.tools.test_report import HOSTILE, table
from upslope.cli.main import main
from upslope.tools.report.statistics import paired_difference


class Weather(probes.Constant):
    """Each episode has its own large level of pay, and action 1 adds a little to it."""

    def __init__(self, bonus=0.1, rain=0):
        super().__init__(3)
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.ones = self.np_random.normal(0, 100), 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.time / 3])

    def step(self, action):
        obs, _, *flags, _ = super().step(action)
        self.ones += int(action)
        info = {"ones": self.ones, "cost": int(action), "level": self.level, "text": "no number"}
        return obs, self.level + self.bonus * action, *flags, info


def never(obs):
    return 0


def always(obs):
    return 1


def test_a_function_meets_a_policys_episodes_and_each_info_number_is_kept():
    policy = drive.train(drive.small(), Weather).policy
    theirs, ours = (up.evaluate(x, Weather, episodes=7, costs=["cost"]) for x in (policy, always))
    np.testing.assert_array_equal(ours.info["level"], theirs.info["level"])
    assert sorted(ours.info) == ["cost", "level", "ones"]
    assert ours.info["ones"].tolist() == ours.costs["cost"].tolist() == [3] * 7
    np.testing.assert_allclose(ours.first_episode["obs"][:, 0], [0, 1 / 3, 2 / 3])
    assert ours.first_episode["reward"].sum() == pytest.approx(ours.returns[0])
    assert up.evaluate(always, Weather, max_episode_steps=2).info["ones"].tolist() == [2] * 100


@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_meets_the_same_episodes_of_an_id(compiled):
    policy = drive.train(drive.small(), "CartPole-v1").policy
    one, other = (
        up.evaluate(x, "CartPole-v1", episodes=11, compiled=compiled) for x in (policy, policy.act)
    )
    np.testing.assert_array_equal(one.returns, other.returns)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda obs: None, "must return numbers"),
        (lambda obs: 2, "outside its space"),
        (lambda obs: 0.5, "not a value"),
        (lambda obs: obs["room"], "The function raised IndexError"),
    ],
)
def test_a_bad_function_is_named(function, words):
    with pytest.raises(up.UpslopeError, match=words):
        up.evaluate(function, Weather)


@pytest.mark.parametrize(("seeds", "spread"), [(1, 0), (2, 3), (3, 3), (5, 0.3)])
def test_the_paired_interval_holds_the_truth_95_times_in_100(seeds, spread):
    random, held = np.random.default_rng(0), 0
    for _ in range(1_000):
        found = paired_difference(random.normal(0, spread, (seeds, 1)) + random.normal(size=30))
        held += found.low < 0 < found.high
    assert 935 < held < 985


def test_policies_are_paired_with_baselines(tmp_path):
    agent = drive.small(learning_rate=0.0)  # It always takes action 0.
    runs = [drive.train(agent, Weather, env_kwargs={"rain": x}, seeds=2) for x in (0, 1)]
    baselines = {HOSTILE: up.evaluate(always, Weather, episodes=9, seed=4), "never": never}
    up.report(runs, tmp_path / "a.html", baselines=baselines, title=HOSTILE, one_panel=True)
    page = (tmp_path / "a.html").read_text()
    rows = table(page, "baselines")
    assert rows[0][:3] == ["ppo (run 1)", f"{HOSTILE} (9 episodes)", "return"]
    assert rows[0][5:] == ["-0.3", "-0.3 to -0.3", "lower"]
    assert [x[3:6] for x in rows if x[2] == "info/ones"] == [["0", "3", "-3"]] * 2
    assert [x[-1] for x in rows if x[1].startswith("never")] == ["not clearly different"] * 2
    assert len(table(page, "chances")) == 1
    assert "<img src=x" not in page
    assert "One episode" in page
    assert "The last info of episodes" in page
    with pytest.raises(up.UpslopeError, match="No run can play"):
        up.report(runs, tmp_path / "a.html", baselines={"a": up.evaluate(never, "CartPole-v1")})


def test_the_command_takes_baselines_from_a_file(tmp_path, capsys):
    drive.train(
        drive.small(learning_rate=0.0), Weather, env_kwargs={"bonus": 2}, out=tmp_path / "a"
    )
    command = ["report", str(tmp_path / "a"), "--out", str(tmp_path / "a.html")]
    command += ["--baseline", f"{__file__}:always", "--baseline", f"{__file__}:never"]
    assert main(command) == 1
    assert "--env FILE.py:NAME" in capsys.readouterr().err
    assert main([*command, "--env", f"{__file__}:Weather"]) == 0
    rows = table((tmp_path / "a.html").read_text(), "baselines")
    assert [x[5] for x in rows if x[2] == "return"] == ["-6", "+0"]


def test_tuning_takes_a_metric_and_another_environment(tmp_path):
    class Steep(Weather):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(action), *rest

    sizes = {"steps": 640, "trials": 4, "seeds": 1, "confirm_seeds": 1, "eval_episodes": 2}
    sizes |= {"space": {"learning_rate": [0.0, 0.01]}, "eval_env": Weather, "progress": False}
    agent = drive.small(learning_rate=0.02, gamma=0.0)
    found = up.tune(agent, Steep, metric="ones", minimize=True, **sizes)
    assert (found.agent.learning_rate, *found.returns, *found.start_returns) == (0, 0, 3)
    with pytest.raises(up.UpslopeError, match="Did you mean 'eval/info/ones'"):
        up.tune(agent, Steep, metric="eval/info/one", **sizes)
