"""DiCE beside its controls: `python -m benchmarks.methods.dice [PART ...]`.

The parts are sharing, diversity, solves, cost and mujoco.
`mujoco` needs that extra. Run nothing else beside `cost`. The exit code is 1 if a check fails.
"""

import argparse
import dataclasses
import sys
import warnings
from itertools import combinations
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import upslope as up
from benchmarks.harness.bounds import judge
from benchmarks.harness.timing import timed_run
from benchmarks.results import listed, median_and_range, record
from upslope.agents.published_sac import PUBLISHED

GOALS = 1.5 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
SAC = up.SAC(**PUBLISHED).changed(
    hidden=(32, 32), batch_size=96, learning_rate=3e-3, gamma=0.9, tau=0.02, updates_per_step=0.25
)
PPO = up.PPO(hidden=(32, 32), gamma=0.9)


class FourGoals(up.JaxEnv):
    """A point is paid for nearing any of four goals, which lie beyond a random walk's reach.

    Standing still earns about 0, and going straight to a goal about 43.
    """

    observation_space, action_space = gym.spaces.Box(-6, 6, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, key: jax.Array) -> Any:
        """Near the middle."""
        place = 0.05 * jax.random.normal(key, (2,))
        return (place, 0), place, {}

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        """An episode is 50 steps."""
        del key
        place, time = state[0] + 0.1 * action, state[1] + 1
        distance = jnp.linalg.norm(GOALS - place[None], axis=1).min()
        return (place, time), place, 1 - distance / 1.5, False, time == 50, {}


def train(agent: Any, env: Any, steps: int | None, seeds: int) -> up.Run:
    """Train with no progress bar and no warnings."""
    with warnings.catch_warnings(action="ignore", category=up.UpslopeWarning):
        return up.train(agent, env, steps=steps, seeds=seeds, progress=False)


def scores(policies: Any, env: Any, episodes: int = 50) -> np.ndarray:
    """Mean returns, on episodes that chose no member."""
    return np.array([up.evaluate(x, env, episodes=episodes).mean for x in policies])


def sharing() -> bool:
    """The first of three members only ever acts at random."""
    results = {}
    for share in ("all", "none"):
        run = train(up.DiCE(SAC, 3, random_members=1, share=share), FourGoals, 20_000, 5)
        table = np.array([scores(team, FourGoals) for team in run.teams])
        results[share] = np.median(table[:, 0])
        returns = f"{table[:, 0].min():.0f} to {table[:, 0].max():.0f}"
        record("dice-sharing", share, returns, f"{table[:, 1:].mean():.0f}")
    return results["all"] > 20 and results["none"] < 0


def distance(team: tuple[up.Policy, ...]) -> float:
    """The mean distance between two members' actions, over a fixed grid of places."""
    places = np.stack(np.meshgrid(*[np.linspace(-1.5, 1.5, 21)] * 2), -1).reshape(-1, 2)
    first = np.ones(len(places), bool)
    actions = [x.step(x.init_carry(len(places)), places, first)[0] for x in team]
    return np.mean([np.linalg.norm(a - b, axis=1).mean() for a, b in combinations(actions, 2)])


def diversity() -> bool:
    """Ten seeds with diversity, and the same ten without. Nine wins have p = 0.011 by chance.

    Only the SAC form is held to that: PPO's KL from the collector pulls its team together.
    """
    verdicts = {}
    for base, steps in ((SAC, 20_000), (PPO, 60_000)):
        distances, means = [], []
        for is_on in (True, False):
            run = train(up.DiCE(base, 3, diversity=is_on), FourGoals, steps, 10)
            distances.append(np.array([distance(team) for team in run.teams]))
            means.append(np.mean([scores(team, FourGoals) for team in run.teams]))
        verdicts[base.name] = (wins := np.greater(*distances).sum()) >= 9
        gaps, returns = (f"{x.mean():.2f}" for x in distances), (f"{x:.1f}" for x in means)
        title = f"{base.name.upper()}, {steps:,} steps"
        record("dice-diversity", title, ", ".join(gaps), wins, ", ".join(returns))
    return verdicts["sac"]


def compare(team: up.DiCE, env: str, steps: int, seeds: int, episodes: int) -> np.ndarray:
    """Record a team beside independent learners who split its budget, and one who has it all."""
    run = train(team, env, steps, seeds)
    chosen = scores(run.policies, env, episodes)
    means = np.array([scores(members, env, episodes).mean() for members in run.teams])
    apart = train(team.base, env, steps // team.size, seeds * team.size).policies
    apart = np.array(apart, object).reshape(seeds, team.size)
    trials = [[up.evaluate(x, env, episodes=10, seed=1).mean for x in row] for row in apart]
    best = apart[np.arange(seeds), np.argmax(trials, axis=1)]
    apart_means = [scores(row, env, episodes).mean() for row in apart]
    alone = scores(train(team.base, env, steps, seeds).policies, env, episodes)
    columns = chosen, means, scores(best, env, episodes), apart_means, alone
    record("dice-returns", f"{team.name}, {env}, {steps:,} steps", *map(listed, columns))
    return chosen


def solves() -> bool:
    """The presets."""
    tasks = ("dice-ppo", "CartPole-v1", 150_000, 475), ("dice-sac", "Pendulum-v1", 10_000, -200)
    verdicts = [
        compare(up.preset(name, env), env, steps, 3, 100).min() >= goal
        for name, env, steps, goal in tasks
    ]
    return all(verdicts)


def cost(rounds: int = 3) -> bool:
    """A team of 5 against one agent, with the same rollouts, batches and number of updates."""
    bases = {
        "PPO": (up.PPO(num_envs=10), "CartPole-v1", 40_000),
        "SAC, 64 × 64": (
            up.preset("sac", "Pendulum-v1", num_envs=5, batch_size=125),
            "Pendulum-v1",
            1_500,
        ),
        "SAC, 256 × 256": (
            up.SAC(**PUBLISHED).changed(num_envs=5, batch_size=255, warmup_steps=200),
            "Pendulum-v1",
            400,
        ),
    }
    verdicts = []
    for title, (base, env, steps) in bases.items():
        team = up.DiCE(base)
        agents = base, team, dataclasses.replace(team, diversity=False)
        speeds = np.array(
            [
                [timed_run(x, env, steps, seed, compiled=True, skip=200)["value"] for x in agents]
                for seed in range(rounds)
            ]
        )
        without = f"{np.median(speeds[:, 0] / speeds[:, 2]):.1f}"
        record("dice-cost", title, median_and_range(speeds[:, 0] / speeds[:, 1], 1), without)
        verdicts.append(judge("team / one agent", speeds[:, 0] / speeds[:, 1], 5, at_most=True))
    return all(verdicts)


def mujoco() -> bool:
    """It only reports, since published gains are mixed."""
    compare(up.DiCE(up.PPO()), "Hopper-v5", 250_000, 3, 20)
    return True


def main() -> int:
    """Run the chosen parts."""
    parts = {part.__name__: part for part in (sharing, diversity, solves, cost, mujoco)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    verdicts = [parts[name]() for name in parser.parse_args().parts]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
