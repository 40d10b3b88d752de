import pickle

import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.io.config_file import read_config
from upslope.training import trainer


class Periods(probes.Constant):
    """Pays its `wage`, times the "shift" of its reset's options."""

    def __init__(self, wage=1.0, limit=4):
        super().__init__(limit)
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        self.shift = (options or {}).pop("shift", 1)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *flags, _ = super().step(action)
        return obs, self.wage * self.shift, *flags, {"is_success": self.shift > 2}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_training_and_evaluation_have_their_own_options_and_arguments(workers, tmp_path, capsys):
    training = {"env_kwargs": {"limit": 2}, "reset_options": {"shift": 2}, "env_workers": workers}
    testing = {"eval_env_kwargs": {"wage": 10}, "eval_reset_options": {"shift": 3}}
    drive.train(drive.small(), Periods, out=tmp_path, progress=True, **training, **testing)
    assert "return 4, eval 60, success 100%" in capsys.readouterr().err
    run = drive.resume(tmp_path, env=Periods, steps=320)
    assert (run.history[-1]["episode/return"], run.history[-1]["eval/return"]) == (4, 60)
    assert up.evaluate(run.policy, Periods, reset_options={"shift": 5}).mean == 10


def test_the_best_policy_is_scored_again_on_another_test_period():
    first = drive.train(drive.small(), Periods, eval_reset_options={"shift": 9})
    later = drive.resume(first, steps=320, eval_reset_options={"shift": 2})
    assert (repr(first.best), repr(later.best)) == (
        "Policy(ppo, 256 steps)",
        "Policy(ppo, 320 steps)",
    )


def test_reset_options_cannot_reach_a_jax_environment():
    with pytest.raises(up.UpslopeError, match="resets itself"):
        drive.train(drive.small(), probes.JaxConstant(), reset_options={"shift": 2})


def test_every_callback_gets_each_rows_own_policy_and_can_reach_the_environments():
    rows = []

    def raise_wage(row):
        row.envs.set_attr("wage", row["steps"])
        return row["steps"] == 192

    run = drive.train(
        drive.small(), Periods, callback=[raise_wage, rows.append], reset_options={"a": 1}
    )
    assert [row["episode/return"] for row in rows] == [4, 256, 512]
    assert drive.same_weights(rows[-1].policy, run.policy)
    assert [repr(row.policy) for row in rows] == [f"Policy(ppo, {x} steps)" for x in (64, 128, 192)]


@pytest.fixture
def ticking(monkeypatch):
    """A clock that each iteration of 64 steps moves by a second."""
    now = [0.0]

    class Slow(Periods):
        def step(self, action):
            now[0] += 1 / 64 * (self.wage == 1)
            return super().step(action)

    monkeypatch.setattr(trainer, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return Slow


@pytest.mark.parametrize(("steps", "made"), [(None, 30), (64 * 100, 30), (64 * 20, 20)])
def test_schedules_span_whichever_budget_ends_the_run(steps, made, ticking, tmp_path):
    agent, testing = drive.small(learning_rate=up.Linear(1e-3, 1e-4)), {"wage": 2}
    run = drive.train(
        agent, ticking, steps=steps, minutes=0.5, eval_env_kwargs=testing, out=tmp_path
    )
    assert run.steps == 64 * made
    rates = [row["schedule/learning_rate"] for row in run.history]
    np.testing.assert_allclose(rates, np.linspace(1e-3, 1e-4, made + 1)[:-1], rtol=1e-4)
    assert sum("eval/return" in row for row in run.history) == (10 if made == 30 else 7)
    assert drive.resume(run).steps == run.steps
    with pytest.raises(up.UpslopeError, match="minutes is the new total"):
        drive.resume(run, minutes=0.1)
    longer = drive.resume(run, minutes=(made + 15) / 60)
    assert longer.steps == 64 * (made + 15)
    assert longer.history[-1]["schedule/learning_rate"] == pytest.approx(1e-4)
    assert drive.resume(run, steps=64 * 50).steps == 64 * 50


def test_a_compiled_run_keeps_to_its_minutes():
    drive.train(drive.small(), probes.JaxTrack())
    run = drive.train(drive.small(), probes.JaxTrack(), steps=None, minutes=0.02)
    assert run.history[-1]["time/total_seconds"] >= 1.2
    assert run.history[-1]["steps"] == run.steps


@pytest.mark.integration
@pytest.mark.exact
@pytest.mark.parametrize("kind", [up.PPO, up.SAC])
def test_a_run_in_memory_goes_on_exactly_and_stays_whole(kind):
    agent, env = drive.small(kind), probes.JaxTrack()
    whole = drive.train(agent, env, eval_every=64)
    half = drive.train(agent, env, eval_every=64, callback=lambda row: row["steps"] == 64)
    for resumed in (drive.resume(half), drive.resume(half)):
        assert drive.same_weights(resumed.policy, whole.policy)
        assert drive.same_weights(resumed.best, whole.best)
        assert drive.untimed(resumed.history) == drive.untimed(whole.history)
    assert len(half.history) == 1
    with pytest.raises(up.UpslopeError, match="pickled"):
        up.resume(pickle.loads(pickle.dumps(half)))


def test_a_new_learning_rate_starts_where_the_run_resumes_and_is_recorded(tmp_path):
    agent = drive.small(learning_rate=1e-3)
    first = drive.train(agent, "CartPole-v1", out=tmp_path)
    assert main(["resume", str(tmp_path), "--steps", "320", "--learning-rate", "0", "--quiet"]) == 0
    assert all(
        map(np.array_equal, drive.weights(up.load(tmp_path))[:4], drive.weights(first.policy))
    )
    falling = up.PPO(learning_rate=up.Linear(4e-3, 2e-3))
    drive.resume(tmp_path, steps=576, agent=falling, callback=lambda row: row["steps"] == 448)
    rates = [x["schedule/learning_rate"] for x in drive.resume(tmp_path).history[5:]]
    np.testing.assert_allclose(rates, [4e-3, 3.5e-3, 3e-3, 2.5e-3], rtol=1e-5)
    changes = read_config(tmp_path / "config.yaml")["changes"]
    assert [(x["before"], x["step"]) for x in changes] == [(1e-3, 256), (0, 320)]
    back = drive.resume(first, steps=640, agent=up.PPO(learning_rate=up.PPO().learning_rate))
    assert back.policy.agent.learning_rate == up.PPO().learning_rate
    with pytest.raises(up.UpslopeError, match="epochs=2, not 3, and only real-valued"):
        up.resume(first, agent=up.PPO(epochs=3))
    with pytest.raises(up.UpslopeError, match="epochs=2, not"):
        up.resume(first, agent=up.PPO(epochs=up.PPO().epochs))
