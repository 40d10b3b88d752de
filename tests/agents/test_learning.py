"""Learning over several seeds, each beside a control that lacks the mechanism."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from benchmarks.tasks import TASKS
from tests.support import drive, probes
from upslope.envs.bsuite import memory_score
from upslope.training.presets import PRESETS

pytestmark = [pytest.mark.slow, pytest.mark.learning]

GOALS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -125,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -200,
    "Catch-v0": 0.9,
}
# The medians of Stable-Baselines3 on the hand-rescaled tasks, from benchmarks/scores/raw_units.py.
EXPERT = {"Warehouse": -32_724, "ColdStore": -75_797}


def scores(agent, env, steps, seeds=5):
    run = drive.train(agent, env, steps=steps, seeds=seeds)
    return np.array([up.evaluate(policy, env, episodes=200).mean for policy in run.policies])


@pytest.mark.parametrize(("agent", "env"), [pair for pair in PRESETS if pair[1] in GOALS])
def test_a_preset_reaches_its_goal(agent, env):
    results = scores(agent, env, None)
    print(f"{agent} on {env}: {results.round()}")
    assert np.median(results) >= (400 if agent == "option-critic" else GOALS[env])


@pytest.mark.parametrize(
    ("agent", "env", "most"),
    [(x, "CartPole-v1", 200) for x in ("ppo", "dqn", "pqn", "option-critic")]
    + [(x, "Pendulum-v1", -500) for x in ("ddpg", "td3", "sac")],
)
def test_without_discounted_returns_the_goal_is_out_of_reach(agent, env, most):
    """The control of each preset: an agent that sees only the next reward."""
    results = scores(up.preset(agent, env, gamma=0), env, None, 2)
    print(f"{agent} on {env} with gamma=0: {results.round()}")
    assert results.max() < most


@pytest.mark.parametrize("agent", ["ppo", "td3"])
def test_without_noise_that_lasts_the_car_stays_in_the_valley(agent):
    env = "MountainCarContinuous-v0"
    assert np.median(scores(up.preset(agent, env, noise_hold_steps=1), env, None, 3)) < 10


def test_dqns_best_evaluation_solves_cartpole_on_every_seed(tmp_path):
    drive.train("dqn", "CartPole-v1", steps=None, seeds=5, eval_every=5_000, out=tmp_path)
    best = [up.load(path) for path in tmp_path.glob("seed-*/best.safetensors")]
    results = np.array([up.evaluate(x, "CartPole-v1").mean for x in best])
    print(f"dqn's best policies: {results.round()}")
    assert (results >= 475).tolist() == [True] * 5


@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 0.99, 1), (None, 0.35, 0.65)])
def test_dqn_recalls_a_cue_only_with_memory(memory, least, most):
    agent = up.DQN(memory=memory, memory_size=16, hidden=(32,), batch_size=16, memory_steps=8)
    results = scores(agent.without_unused(), probes.CueAndRecall(), 20_000)
    print(f"dqn with memory={memory}: {results}")
    assert ((least <= results) & (results <= most)).all()


class Heading(probes.CueAndRecall):
    """Shows a place and then a neighbouring one, and pays for naming the way it moved."""

    def reset(self, key):
        start, way = jax.random.uniform(key), jax.random.bernoulli(jax.random.fold_in(key, 1))
        return (way, start, 0), jnp.array([start, 0]), {}

    def step(self, key, state, action):
        way, start, time = state
        obs = jnp.array([start + 0.05 * (2 * way - 1), 1])
        return (way, start, time + 1), obs, (time == 1) & (action == way), time == 1, False, {}


@pytest.mark.parametrize(("frames", "least", "most"), [(2, 0.97, 1), (1, 0.35, 0.65)])
def test_motion_is_seen_only_in_stacked_frames(frames, least, most):
    results = scores(up.DQN(frame_stack=frames, hidden=(32, 32)), Heading(), 20_000, 3)
    assert ((least <= results) & (results <= most)).all()


@pytest.mark.parametrize("name", TASKS)
def test_raw_units_are_learned_as_well_as_by_an_experts_set_up(name):
    unscaled = up.PPO(normalize_observations=False, scale_rewards=False)
    raw, control = (np.median(scores(x, TASKS[name], 200_000, 3)) for x in ("ppo", unscaled))
    print(f"{name}: {raw:.0f} with the defaults, {control:.0f} with scaling off")
    assert raw >= 1.02 * EXPERT[name] > control


def test_trpo_solves_cartpole_inside_its_bound():
    run = drive.train("trpo", "CartPole-v1", steps=100_000, seeds=5)
    assert len(run.history) == 5 * run.steps // 1_024  # So each row is one step.
    assert np.median([up.evaluate(x, "CartPole-v1").mean for x in run.policies]) >= 475
    accepted = [row for row in run.history if row["actor/accepted"]]
    assert all(row["actor/kl"] <= 0.01 and row["actor/gain_ratio"] > 0 for row in accepted)
    assert len(accepted) >= 0.9 * len(run.history)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("learning_rate", "least", "most"), [(1e-3, 475, 500), (0, 0, 50)])
def test_ppo_learns_cartpole_through_a_learner_alone(seed, learning_rate, least, most):
    env, steps = gym.make("CartPole-v1"), 40_000 if learning_rate else 4_000
    agent = up.PPO(learning_rate=up.Linear(learning_rate, 0))
    learner = up.Learner(agent, env.observation_space, env.action_space, steps=steps, seed=seed)
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
        learner.observe(obs, reward, terminated, truncated)
        learner.update()
        obs = env.reset()[0] if terminated or truncated else obs
    assert least <= up.evaluate(learner.policy, "CartPole-v1").mean <= most


@pytest.mark.parametrize("length", [2, 5, 10])
def test_a2c_passes_the_memory_chain_only_with_memory(length):
    def histories(memory):
        agent = up.preset("a2c", "MemoryChain-v0", memory=memory)
        options = {"steps": 10_000 * (length + 1), "seeds": 5, "env_kwargs": {"length": length}}
        rows = drive.train(agent, "MemoryChain-v0", **options).history
        return [[row for row in rows if row["seed"] == seed] for seed in range(5)]

    def accuracy(rows):
        counts = [row["episode/count"] for row in rows]
        return (1 + np.average([row.get("episode/return", 0) for row in rows], weights=counts)) / 2

    recurrent = histories("lstm")
    assert memory_score(recurrent) >= 0.8
    assert sum(accuracy(rows[-5:]) > 0.95 for rows in recurrent) >= 4
    assert [accuracy(rows) for rows in histories(None)] == pytest.approx([0.5] * 5, abs=0.02)


@pytest.mark.parametrize("kind", [up.TRPO, up.A2C])
@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 0.99, 1), (None, 0.35, 0.65)])
def test_other_agents_recall_a_cue_only_with_memory(kind, memory, least, most):
    agent = kind(memory=memory, memory_size=16).without_unused()
    results = scores(agent, probes.CueAndRecall(), 50_000, 3)
    assert ((least <= results) & (results <= most)).all()


@pytest.mark.parametrize(
    ("memory", "least", "most"), [("gru", 0.99, 1), ("lstm", 0.99, 1), (None, 0.4, 0.6)]
)
def test_a_cue_is_recalled_after_twenty_steps(memory, least, most):
    results = scores(up.PPO(memory=memory), probes.CueAndRecall(delay=20), 100_000)
    assert ((least <= results) & (results <= most)).all()


class HiddenArm(up.JaxEnv):
    """One of two arms pays for ten pulls. Only the last action and reward can tell which."""

    observation_space, action_space = probes.UNIT, gym.spaces.Discrete(2)

    def reset(self, key):
        return (jax.random.randint(key, (), 0, 2), 0), jnp.zeros(1), {}

    def step(self, key, state, action):
        arm, time = state
        return (arm, time + 1), jnp.zeros(1), action == arm, time == 9, False, {}


@pytest.mark.parametrize(("seen", "least", "most"), [(True, 9.3, 9.7), (False, 3.5, 6.5)])
def test_the_last_action_and_reward_reveal_a_hidden_arm(seen, least, most):
    agent = up.PPO(memory="gru", see_last_action=seen, see_last_reward=seen)
    results = scores(agent, HiddenArm(), 30_000)
    assert ((least <= results) & (results <= most)).all()


@pytest.mark.parametrize("kind", [up.CrossQ, up.TQC, up.SimbaV2])
def test_the_sac_family_learns_pendulum_at_reduced_width(kind):
    """SAC's control, which sees only the next reward, stays under -500."""
    widths = (32,) if kind is up.SimbaV2 else (64, 64)
    briefly = {"batch_size": 128, "warmup_steps": 500, "updates_per_step": 1, "gamma": 0.98}
    agent = kind(hidden=widths, critic_hidden=widths, learning_rate=2e-3, **briefly)
    results = scores(agent, "Pendulum-v1", 12_000, 3)
    print(f"{agent.name} on Pendulum: {results.round()}")
    assert np.median(results) >= GOALS["Pendulum-v1"]


@pytest.mark.parametrize(("weight", "solved"), [(up.Linear(30, 0), (4, 5)), (0, (0,))])
def test_a_lifelong_bonus_solves_deep_sea_20_in_5_000_episodes(weight, solved):
    options = {
        "env_kwargs": {"size": 20},
        "addons": [up.Curiosity(weight=weight)] if weight else [],
    }
    run = drive.train(up.DQN(), "DeepSea-v0", steps=100_000, seeds=5, **options)
    results = np.array([up.evaluate(x, "DeepSea-v0", episodes=1).mean for x in run.policies])
    print(f"Deep sea with weight={weight}: {results.round(2)}")
    assert (results > 0.98).sum() in solved
