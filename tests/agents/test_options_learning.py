"""The option agents in four rooms, over several seeds and beside controls."""

import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope.envs.gridworld import GridWorld

pytestmark = [pytest.mark.slow, pytest.mark.learning]

SEEDS, COPIES = 5, 4
BACON = up.preset("option-critic", "FourRooms-v0", gamma=0.99)


def lengths(run, goal):
    """For each seed, those of the episodes towards one goal, in order. A row gives their mean."""
    rows = [row for row in run.history if round(row.get("info/goal", -1), 6) == goal]
    tables = [
        np.array([(x["episode/length"], x["episode/count"]) for x in rows if x["seed"] == seed])
        for seed in range(SEEDS)
    ]
    return [np.repeat(x[:, 0], x[:, 1].astype(int)) for x in tables]


def ends(run, goal):
    return np.array([x[:1_000][-100:].mean() for x in lengths(run, goal)])


@pytest.fixture(scope="module")
def bacons_task():
    grid = GridWorld().grid
    south_east = grid.cells[(grid.cells[:, 0] > 7) & (grid.cells[:, 1] > 6)]
    goals = (7, 9), np.random.default_rng(0).choice(south_east)
    return GridWorld(slip="bacon", start="random", goals=goals, goal_episodes=1_000 // COPIES)


def optimum(env, goal):
    chances, steps = env.transitions(), np.zeros(104)
    others = np.arange(104) != env.grid.state(goal)
    for _ in range(500):
        steps = 1 + (chances @ (steps * others)).min(axis=1)
    return steps[others].mean()


def test_option_critic_learns_bacons_task_and_recovers_after_the_goal_moves(bacons_task):
    run = drive.train(BACON, bacons_task, steps=150_000, seeds=SEEDS)
    goals = bacons_task.grid.cells[bacons_task._goals]  # noqa: SLF001
    for stage, goal in enumerate(goals):
        print(f"goal {goal}: {ends(run, stage).round(1)}, optimum {optimum(bacons_task, goal):.1f}")
        assert (ends(run, stage) < 2.5 * optimum(bacons_task, goal)).all()
    control = drive.train(
        BACON.changed(actor_learning_rate=0), bacons_task, steps=150_000, seeds=SEEDS
    )
    print(f"with fixed policies: {ends(control, 0).round()}")
    assert (ends(control, 0) > 250).all()


@pytest.mark.parametrize("setting", ["margin", "deliberation_cost"])
def test_options_lengthen_with_the_margin_or_the_cost(bacons_task, setting):
    found = []
    for size in (0.0, 0.02, 0.1):
        history = drive.train(
            BACON.changed(**{"margin": 0, setting: size}), bacons_task, steps=150_000, seeds=SEEDS
        ).history
        found.append(np.mean([row["options/length"] for row in history[-5 * SEEDS :]]))
    print(f"option lengths: {np.round(found, 1)}")
    assert found[0] < found[1] < found[2]
    assert found[2] > 3 * found[0]


def test_deep_eigenoption_critic_learns_chelus_task():
    """The first goal is 8 steps away. It stays, so that no copy moves on before episode 1,000."""
    env = GridWorld(observation="image", goals=[(11, 7)])
    changes = {"epsilon": 0.2, "learning_rate": 4e-4, "entropy_weight": 0.01, "feature_norm": False}
    agent = up.preset("eigenoption-critic", "FourRooms-v0", gamma=0.985, **changes)
    found = ends(drive.train(agent, env, steps=100_000, seeds=SEEDS), 0)
    control = ends(drive.train(agent.changed(learning_rate=0), env, steps=40_000, seeds=SEEDS), 0)
    print(f"{found.round(1)}; with no critic over options, {control.round()}")
    assert found.mean() < 3 * 8
    assert (control > 100).all()


@pytest.mark.parametrize("agent", ["option-critic", "eigenoption-critic"])
def test_the_preset_finds_the_far_goal(agent):
    run = drive.train(agent, "FourRooms-v0", steps=None, seeds=SEEDS)
    found = [up.evaluate(x, "FourRooms-v0", episodes=1).lengths[0] for x in run.policies]
    print(f"{agent}: {np.array(found)}")
    assert np.median(found) < 1.5 * 20


def test_option_critic_learns_continuous_actions():
    agent = up.OptionCritic(gamma=0.95, gae_lambda=0.9)
    run = drive.train(agent, "Pendulum-v1", steps=500_000, seeds=SEEDS)
    found = np.array([up.evaluate(x, "Pendulum-v1", episodes=20).mean for x in run.policies])
    print(found.round())
    assert np.median(found) > -400
