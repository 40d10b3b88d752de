"""The presets beside published scores.

The exit code is 1 if a target is missed.
"""

import argparse
import sys
import time
from typing import NamedTuple

import numpy as np

import upslope as up
from benchmarks.results import record
from upslope.tools.report.statistics import interquartile_mean

EPISODES = 100


class Published(NamedTuple):
    """A score, the transitions that it took, and the least that ours may be."""

    score: float
    steps: float
    target: float
    seeds: int = 3


def zoo(score: float, steps: float) -> Published:
    """One run of the RL Baselines3 Zoo. Ten seeds of ours must come within 5% of it."""
    return Published(score, steps, score - 0.05 * abs(score), 10)


CLASSIC = {
    ("ppo", "CartPole-v1"): zoo(500, 1e5),
    ("a2c", "CartPole-v1"): zoo(500, 5e5),
    ("trpo", "CartPole-v1"): zoo(500, 1e5),
    ("dqn", "CartPole-v1"): zoo(500, 5e4),
    ("ppo", "Acrobot-v1"): zoo(-73.5, 1e6),
    ("a2c", "Acrobot-v1"): zoo(-83.4, 5e5),
    ("trpo", "Acrobot-v1"): zoo(-83.1, 1e5),
    ("dqn", "Acrobot-v1"): zoo(-76.6, 1e5),
    ("ppo", "MountainCar-v0"): zoo(-110.4, 1e6),
    ("a2c", "MountainCar-v0"): zoo(-111.3, 1e6),
    ("trpo", "MountainCar-v0"): zoo(-107.3, 1e5),
    ("dqn", "MountainCar-v0"): zoo(-100.8, 1.2e5),
    ("ppo", "Pendulum-v1"): zoo(-172, 1e5),
    ("a2c", "Pendulum-v1"): zoo(-163, 1e6),
    ("trpo", "Pendulum-v1"): zoo(-175, 1e5),
    ("ddpg", "Pendulum-v1"): zoo(-152, 2e4),
    ("td3", "Pendulum-v1"): zoo(-152, 2e4),
    ("sac", "Pendulum-v1"): zoo(-157, 2e4),
    ("ppo", "MountainCarContinuous-v0"): zoo(88.3, 2e4),
    ("a2c", "MountainCarContinuous-v0"): zoo(91.2, 1e5),
    ("trpo", "MountainCarContinuous-v0"): zoo(92.5, 5e4),
    ("ddpg", "MountainCarContinuous-v0"): zoo(93.5, 3e5),
    ("td3", "MountainCarContinuous-v0"): zoo(93.5, 3e5),
    ("sac", "MountainCarContinuous-v0"): zoo(94.7, 5e4),
}
# Published scores are the Zoo's on LunarLander v2 and MuJoCo v3, and gymnax's PPO on MinAtar.
GROUPS = {
    "classic": CLASSIC,
    "box2d": {
        ("ppo", "LunarLander-v3"): Published(242.1, 1e6, 200),
        ("dqn", "LunarLander-v3"): Published(154.4, 1e5, 154.4),
        ("sac", "LunarLanderContinuous-v3"): Published(260, 5e5, 200),
    },
    "mujoco": {
        ("ppo", "HalfCheetah-v5"): Published(5_819, 1e6, 1_443),  # CleanRL's, on v4.
        ("ppo", "Hopper-v5"): Published(2_410, 1e6, 2_383),
        ("ppo", "Walker2d-v5"): Published(3_479, 1e6, 2_288),
    },
    "minatar": {
        (agent, f"gymnax/{game}-MinAtar"): Published(score, 1e7, score)
        for agent in ("ppo", "pqn")
        for game, score in (("Breakout", 28), ("SpaceInvaders", 131))
    },
}


def score(agent: str, env: str, published: Published) -> bool:
    """Record a row. Each seed's last policy plays episodes of its own, in Python if it can."""
    started = time.perf_counter()
    run = up.train(agent, env, seeds=published.seeds, progress=False)
    seconds = time.perf_counter() - started
    returns = np.array(
        [up.evaluate(x, env, episodes=EPISODES, seed=i).mean for i, x in enumerate(run.policies)]
    )
    middle = interquartile_mean([returns])
    is_met = bool(middle >= published.target)
    cells = (
        env,
        agent,
        f"{published.seeds} × {run.steps:,}",
        f"{seconds:,.0f}",
        f"{middle:.1f} ({returns.min():.1f} to {returns.max():.1f})",
        f"{published.score:,g} at {published.steps:,.0f}",
    )
    record("classic" if (agent, env) in CLASSIC else "larger", *cells)
    return is_met


def main() -> int:
    """Run the chosen rows."""
    alone = {":".join(pair): {pair: x} for rows in GROUPS.values() for pair, x in rows.items()}
    choices = GROUPS | alone
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=choices, metavar="ROW", help="%(choices)s")
    words = parser.parse_args().rows
    verdicts = [score(*pair, x) for word in words for pair, x in choices[word].items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
