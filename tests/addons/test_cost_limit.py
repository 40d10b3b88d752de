import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.envs.spec import resolve
from upslope.io.config_file import read_config
from upslope.maths.lagrange import Multiplier
from upslope.registry import all_schedules, build
from upslope.runners.base import Schedules, start_state


class Throttle(probes.JaxConstant):
    """For five steps, a speed from 0 to 1 pays its square root and costs itself."""

    action_space = spaces.Box(0, 1, (1,))

    def __init__(self, pay=1.0, price=1.0):
        super().__init__(ending=("terminated",))
        self.units = pay, price

    def observe(self, time):
        return jnp.array([time / 5])

    def speed(self, action):
        return action[0]

    def step(self, key, state, action):
        time, obs, _, *flags, _ = super().step(key, state, action)
        speed = self.speed(action)
        info = {"cost": self.units[1] * speed, "wear": 1.0 * (speed > 0.5)}
        return time, obs, self.units[0] * jnp.sqrt(speed), *flags, info


class Gears(Throttle):
    action_space = spaces.Discrete(11)

    def speed(self, action):
        return action / 10


def test_the_controller_against_a_loop():
    random, state = np.random.default_rng(0), Multiplier.start()
    ended, integral, limit, step = [], 0.0, 2.0, 0.01
    for t in range(60):
        costs = random.exponential(6 if t < 30 else 1, random.integers(3) * (t > 2))
        ended += [(t, x) for x in costs]
        state = state.updated(costs.sum(), len(costs), limit, np.float32(step), (1.0, 10.0, 0.5))
        recent = slow = limit
        if ended:
            times, values = np.array(ended).T
            recent, slow = (
                np.average(values, weights=np.exp(times * step / x)) for x in (0.02, 0.05)
            )
        scale = max(slow, limit) + limit
        integral += 10 * step * (error := (recent - limit) / scale)
        expected = error + integral + 0.5 * max(recent - slow, 0) / scale
        assert state.log_value == pytest.approx(expected, abs=1e-4)


def test_advantages_are_those_of_the_lagrangian():
    settings = drive.small(
        gamma=0.9, gae_lambda=0.8, normalize_advantages=False, scale_rewards=False
    )
    source, addons = resolve(Throttle(3.0, 7.0), None, None), [up.CostLimit("cost", 1.0)]
    agent = build(settings, source.spaces, addons)
    schedules = Schedules.of(all_schedules(settings, addons), 10)
    state = start_state(agent, drive.root(0), schedules, None).agent
    critic = state.model.params["cost_critic_cost"]
    critic["output"]["weight"] += 0.3
    (rollout,) = drive.rollouts(agent, state, source, 1)
    run = jax.jit(lambda *x: drive.prepared(agent, *x))
    _, windows, metrics = run(state.model, rollout, schedules.at(np.float32(1)))
    rows = drive.rows_of(windows, (16, 4))
    cost, values = rollout.info["cost"], rows.costs["cost"]["value"]
    assert np.ptp(values) > 0.5

    def gae(errors):
        sums = np.zeros((17, 4))
        for t in reversed(range(16)):
            sums[t] = errors[t] + 0.72 * ~rollout.terminated[t] * sums[t + 1]
        return sums[:-1]

    next_values = np.where(rollout.terminated, 0, np.vstack([values[1:], values[1:2]]))
    cost_advantages = gae(cost + 0.9 * next_values - values)
    expected = gae(rollout.reward) - metrics["multiplier/cost"] * cost_advantages
    np.testing.assert_allclose(rows.advantage, expected, atol=2e-3)
    np.testing.assert_allclose(rows.value_target, gae(rollout.reward), atol=1e-4)
    np.testing.assert_allclose(rows.cost_targets["cost"], values + cost_advantages, atol=1e-3)
    assert metrics["cost/cost"].value == pytest.approx(cost[:15].sum() / 12, rel=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.SAC, up.DQN], up.PPO))
def test_the_units_of_reward_and_cost_do_not_matter(kind):
    def multipliers(pay, price):
        addons = [up.CostLimit("cost", price)]
        run = drive.train(drive.small(kind), Gears(pay, price), addons=addons, steps=512)
        return np.array([row["multiplier/cost"] for row in run.history]) * price / pay

    np.testing.assert_allclose(multipliers(1024.0, 1 / 64), multipliers(1.0, 1.0), rtol=0.02)


SMALL = {"hidden": (32,), "batch_size": 64, "updates_per_step": 0.5}


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    ("agent", "env", "steps"),
    [
        (up.PPO(rollout_steps=32), Throttle, 60_000),
        (up.TRPO(rollout_steps=32), Throttle, 60_000),
        (up.IMPALA(entropy_weight=0.1), Gears, 100_000),  # Or it settles early on a low gear.
        (up.SAC(**SMALL), Throttle, 20_000),
        (up.TD3(**SMALL), Throttle, 20_000),
        (up.DQN(**SMALL), Gears, 20_000),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_the_limit_is_held_and_used(agent, env, steps):
    """The best policy goes at 0.3 and earns 2.74. Without the limit, an episode costs 5."""
    for addons, least, most in (([up.CostLimit("cost", 1.5)], 1.2, 1.75), ([], 4, 5)):
        run = drive.train(agent, env(), steps=steps, addons=addons, seeds=3)
        found = [up.evaluate(x, env(), sample=True, costs=["cost"]) for x in run.policies]
        assert least <= np.median([x.costs["cost"].mean() for x in found]) <= most
        assert np.median([x.mean for x in found]) > 2.2


@pytest.mark.integration
def test_the_best_policy_is_within_the_limits_and_a_missed_limit_is_said():
    agent, options = drive.small(learning_rate=0.02), {"steps": 1_280, "eval_every": 64}
    fixed = {"proportional_gain": 0, "integral_gain": 0, "derivative_gain": 0}
    limits = [up.CostLimit("cost", 1.5, **fixed), up.CostLimit("wear", 5, **fixed)]
    run = drive.train(agent, Throttle(), addons=limits, **options)
    within = [x["eval/return"] for x in run.history if x["eval/cost/cost"] <= 1.5]
    assert up.evaluate(run.best, Throttle()).mean == pytest.approx(max(within))
    assert max(within) < max(x["eval/return"] for x in run.history)
    with pytest.warns(up.UpslopeWarning, match="limit on cost is not met.*the limit is -1"):
        run = up.train(agent, Throttle(), addons=[up.CostLimit("cost", -1)], **options)
    with pytest.raises(up.UpslopeError, match="no evaluation within the cost limits"):
        _ = run.best


@pytest.mark.slow
def test_several_limits_from_the_command_line_are_recorded_and_resumed(tmp_path):
    env = f"{__file__}:Throttle"
    flags = "--cost-limit key=cost limit=1 --cost-limit key=wear limit=2 --quiet --steps 1024"
    assert main(["train", "ppo", env, "--out", str(tmp_path), *flags.split()]) == 0
    recorded = read_config(tmp_path / "config.yaml")["cost_limit"]
    assert [(x["key"], x["limit"]) for x in recorded] == [("cost", 1), ("wear", 2)]
    assert "multiplier/wear" in drive.resume(tmp_path, env=env, steps=2_048).history[-1]


def test_what_cannot_work_is_refused():
    with pytest.raises(up.UpslopeError, match="needs a key and a limit"):
        up.CostLimit("cost")
    for agent, addons, words in [
        (up.PPO(), [up.CostLimit("costs", 1)], "keys of this step's info: cost, wear"),
        (up.PPO(), [up.CostLimit("cost", 1), up.CostLimit("cost", 2)], "used twice"),
        (up.DiCE(up.PPO()), [up.CostLimit("cost", 1)], "A team cannot take CostLimit"),
    ]:
        with pytest.raises(up.UpslopeError, match=words):
            drive.train(agent, Throttle(), addons=addons)


@pytest.mark.integration
def test_a_resumed_episode_does_not_inherit_the_cost_of_one_left_open():
    class Costly(probes.Constant):
        def step(self, action):
            return *super().step(action)[:4], {"cost": 1.0}

    run = drive.train(drive.small(), Costly, steps=64, addons=[up.CostLimit("cost", 1)])
    assert [row["cost/cost"] for row in drive.resume(run, steps=128).history] == [5, 5]
