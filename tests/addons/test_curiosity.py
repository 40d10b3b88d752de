import jax
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from tests.support.replayed import CHOICES, OBSERVATION, RAW, B, T, close, made_up
from upslope.addons import curiosity
from upslope.core.spaces import Spaces
from upslope.registry import all_schedules, build
from upslope.runners.base import Schedules

SMALL = {"hidden": (8,), "features": 4}
TRACK = probes.fitted(probes.JaxTrack, "choices")


def network(params, x):
    for layer in params["hidden"]:
        x = np.maximum(x @ layer["weight"] + layer["bias"], 0)
    return x @ params["output"]["weight"] + params["output"]["bias"]


class Bench:
    """DQN with a bonus, and one hand-made rollout."""

    def __init__(self, kind, **changes):
        settings = drive.small(up.DQN, **RAW | changes).resolved(None)
        addons = [up.Curiosity(kind=kind, weight=0.5, **SMALL)]
        self.agent = build(settings, Spaces.of(OBSERVATION, CHOICES), addons)
        self.values = Schedules.of(all_schedules(settings, addons), 1).at(np.float32(0))
        self.state = jax.jit(self.agent.init)(drive.key(), self.values)
        self.rollout = made_up(self.agent, CHOICES)
        self.before = jax.device_get(self.state.model.params["curiosity"])

    def observe(self, model, rollout):
        @jax.jit
        def observe(model, rollout):
            seen = self.agent.observe(
                self.agent.actor.net(model, self.values), rollout, drive.key()
            )
            read = (rollout.obs, rollout.next_obs)
            inputs = [curiosity._read(seen.net, seen.net.params["curiosity"], x) for x in read]  # noqa: SLF001
            return seen.net.model, seen.bonus, seen.rollout.extras, inputs

        return jax.device_get(observe(model, rollout))

    def scaled(self, novelty):
        typical = np.sqrt(np.mean(self.rollout.reward**2))
        return 0.5 * typical * novelty / np.sqrt(np.mean(novelty**2))


def distillation(state, x):
    gap = network(state["trained"]["predictor"], x) - network(state["target"], x)
    return np.mean(gap**2, -1)


def elliptical(state, first, now, after):
    """By inverting each episode's covariance anew at every step."""
    now, after = (network(state["trained"]["embedding"], x) for x in (now, after))
    now, after = (np.float64(x / np.linalg.norm(x, axis=-1, keepdims=True)) for x in (now, after))
    bonus = np.zeros(first.shape)
    for env in range(first.shape[1]):
        for t in range(len(first)):
            if first[t, env]:
                seen = [now[t, env]]
            covariance = 0.1 * np.eye(4) + np.array(seen).T @ np.array(seen)
            bonus[t, env] = after[t, env] @ np.linalg.solve(covariance, after[t, env])
            seen.append(after[t, env])
    return bonus


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only(["lifelong", "episodic", "both"], "both"))
def test_the_bonus_of_a_new_rollout(kind):
    bench = Bench(kind)
    model, bonus, _, (now, after) = bench.observe(bench.state.model, bench.rollout)
    true = bench.rollout.next_obs
    close(after, (true - true.mean((0, 1))) / true.std((0, 1)), atol=0.02)
    novelty = distillation(bench.before, after) if kind != "episodic" else 1
    if kind != "lifelong":
        novelty = novelty * elliptical(bench.before, bench.rollout.first, now, after)
    close(bonus, bench.scaled(novelty), rtol=1e-3)
    if kind != "episodic":
        learned = model.params["curiosity"]
        drive.assert_trees_close(learned["target"], bench.before["target"])
        assert distillation(learned, after).mean() < distillation(bench.before, after).mean()


@pytest.mark.integration
def test_episodes_are_followed_across_rollouts_and_columns_laid_end_to_end():
    bench = Bench("episodic")
    whole = bench.observe(bench.state.model, bench.rollout)[2]["episodic_bonus"]
    halves = jax.tree.map(
        lambda x: np.concatenate(np.split(x, 2), axis=1), bench.rollout._replace(carry=None)
    )
    halves = halves._replace(carry=bench.agent.actor.init_carry(2 * B))
    assert not halves.first[0].all()
    found = bench.observe(bench.state.model, halves)[2]["episodic_bonus"]
    close(np.concatenate(np.split(found, 2, axis=1)), whole, rtol=1e-3)


@pytest.mark.integration
def test_replay_keeps_the_episodic_bonus_and_works_the_lifelong_one_out_again():
    bench = Bench("both", scale_rewards=True, return_steps=2)
    agent, rollout = bench.agent, bench.rollout
    model, _, extras, (_, after) = bench.observe(bench.state.model, rollout)

    @jax.jit
    def returns(model):
        net = agent.actor.net(model, bench.values)
        replay, indices = agent.replay.add(
            net, agent.init_replay(), rollout._replace(extras=extras)
        )
        return agent.replay.prepared_at(net, replay, indices, drive.key())[1].n_step_return

    typical, episodic = np.sqrt(np.mean(rollout.reward**2)), extras["episodic_bonus"]
    assert model.normalizer.reward_size == pytest.approx(typical, rel=1e-5)
    scale = np.sqrt(np.mean((episodic * distillation(bench.before, after)) ** 2))
    bonus = 0.5 * episodic * distillation(model.params["curiosity"], after) / scale
    rewards, goes_on = rollout.reward / typical + bonus, ~(rollout.terminated | rollout.truncated)
    expected = rewards[:-1] + 0.9 * goes_on[:-1] * rewards[1:]
    close(returns(model).reshape(T, B)[:-1], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.integration
def test_return_scaling_counts_the_bonus():
    def scale(weight):
        addons = [up.Curiosity(weight=weight, **SMALL)]
        settings = drive.small(up.DQN, scale_by_returns=True, gamma=0.9)
        learned = drive.learned(settings, probes.JaxCounter(), 64, addons)
        return learned.state.model.normalizer.reward_size

    assert scale(3.0) > 2 * scale(0.0)


class Late(probes.JaxCounter):
    """Pays nothing for two rollouts."""

    def __init__(self, unit):
        super().__init__(limit=60)
        self.unit = unit

    def pay(self, time, action):
        return self.unit * (time > 36) * (1 + action)


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        drive.small(),
        pytest.param(drive.small(up.DQN, scale_by_returns=True), marks=pytest.mark.slow),
    ],
)
def test_the_units_of_a_reward_that_comes_late_do_not_matter(settings):
    addons = [up.Curiosity(weight=1.0, **SMALL)]
    one, small = (drive.learned(settings, Late(x), 320, addons) for x in (1.0, 2.0**-10))
    name = "loss/value" if settings.name == "ppo" else "loss/q"
    assert small.history[-1][name] == pytest.approx(one.history[-1][name], rel=1e-2)


@pytest.mark.integration
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(up.PPO, marks=pytest.mark.exact),
        pytest.param(up.PQN, marks=pytest.mark.slow),
        *(
            pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.learning])
            for kind in (up.DQN, up.SAC, up.A3C)
        ),
    ],
)
def test_with_weight_0_the_run_is_the_plain_agents(kind):
    """XLA may round two programs apart, so each agent has the compiler that keeps its bits."""
    plain, zero, curious = (
        drive.train(drive.small(kind), TRACK, addons=addons)
        for addons in ([], *([up.Curiosity(kind="both", weight=x, **SMALL)] for x in (0, 1)))
    )
    assert drive.same_weights(plain.policy, zero.policy)
    assert not drive.same_weights(plain.policy, curious.policy)
    assert curious.history[0]["episode/return"] == plain.history[0]["episode/return"]
    assert curious.history[0]["curiosity/bonus"] > 0


@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.DQN], up.PPO))
def test_a_run_resumes_exactly_with_the_bonus_from_its_config(kind, tmp_path):
    settings, addons = drive.small(kind), [up.Curiosity(kind="both", **SMALL)]
    whole = drive.train(settings, TRACK, addons=addons)
    drive.train(settings, TRACK, addons=addons, out=tmp_path, callback=lambda x: x["steps"] >= 128)
    assert drive.same_weights(whole.policy, drive.resume(tmp_path, env=TRACK).policy)


def test_what_cannot_work_is_refused():
    with pytest.raises(up.UpslopeError, match="A team cannot take Curiosity"):
        drive.train(up.DiCE(drive.small(), 2), TRACK, addons=[up.Curiosity()])
    with pytest.raises(up.UpslopeError, match="Use Ray's mode sync, or kind='lifelong'"):
        drive.train("dqn", "CartPole-v1", addons=[up.Curiosity(kind="both")], runner=up.Ray(2))
