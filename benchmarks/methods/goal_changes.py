"""Learning across goal changes: `python -m benchmarks.methods.goal_changes`.

Both option agents and flat A2C run on Chelu's task, with the goal moved at fixed steps. It only
reports, since published results show no consistent winner. It needs the `report` extra.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import upslope as up
from benchmarks.results import record
from upslope.envs.gridworld import GridWorld

GOALS = (11, 7), (5, 2), (1, 10), (2, 2), (6, 2)
ENVS, GOAL_STEPS, BINS = 4, 80_000, 10
"""Steps count all environments. Each goal's steps are cut into `BINS` bins."""
AGENTS = {
    "Option-critic": up.preset(
        "option-critic",
        "FourRooms-v0",
        learning_rate=0.01,
        actor_learning_rate=0.01,
        entropy_weight=0.03,
    ),
    "Eigenoption-critic": up.preset(
        "eigenoption-critic", "FourRooms-v0", learning_rate=5e-4, epsilon=0.3
    ),
    "A2C": up.A2C(
        num_envs=ENVS,
        rollout_steps=16,
        image_layout="flat",
        gamma=0.95,
        learning_rate=3e-3,
        entropy_weight=0.03,
        normalize_advantages=False,
    ),
}


def curves(agent: object, env: GridWorld, seeds: int) -> np.ndarray:
    """Steps per goal reached [seeds, bins], which is at most the time limit."""
    with warnings.catch_warnings(action="ignore", category=up.UpslopeWarning):
        run = up.train(agent, env, steps=GOAL_STEPS * len(GOALS), seeds=seeds, progress=False)
    width, reached = GOAL_STEPS // BINS, np.zeros((seeds, BINS * len(GOALS)))
    for row in run.history:
        place = min((row["steps"] - 64) // width, reached.shape[1] - 1)  # 64 is one rollout.
        reached[row["seed"], place] += row["episode/count"] * row.get("episode/return", 0)
    return width / reached.clip(min=width / env.time_limit)


def summary(lengths: np.ndarray) -> np.ndarray:
    """The geometric mean over seeds, and its 95% bootstrap interval [3, ...]."""
    picks = np.random.default_rng(0).integers(len(lengths), size=(2_000, len(lengths)))
    logs = np.log(lengths)
    return np.exp(
        [logs.mean(axis=0), *np.percentile(logs[picks].mean(axis=1), [2.5, 97.5], axis=0)]
    )


def main() -> None:
    """Train, print the end of each goal's term, and draw."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path, default="docs/images/goal-changes.png")
    arguments, started = parser.parse_args(), time.monotonic()
    env = GridWorld(observation="image", goals=GOALS, goal_steps=GOAL_STEPS // ENVS)
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.add_subplot(
        yscale="log", xlabel="Thousand steps", ylabel="Steps per goal reached"
    )
    edges = np.linspace(0, GOAL_STEPS * len(GOALS) / 1e3, BINS * len(GOALS) + 1)
    for name, agent in AGENTS.items():
        table = summary(curves(agent, env, arguments.seeds))
        axes.plot(edges[1:], table[0], label=name)
        axes.fill_between(edges[1:], *table[1:], alpha=0.25)
        ends = ["{:.0f} ({:.0f} to {:.0f})".format(*x) for x in table[:, BINS - 1 :: BINS].T]
        print(f"{name}: {' | '.join(ends)}", flush=True)
        if arguments.seeds == parser.get_default("seeds"):
            record("goal-changes", name, *ends)
    distances = env.grid.distances(env.grid.state(env.grid.start))
    shortest = [distances[env.grid.state(goal)] for goal in GOALS]
    axes.stairs(
        shortest, edges[::BINS], baseline=None, color="black", ls=":", label="Shortest path"
    )
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=100, metadata={"Software": None})
    print(f"Shortest paths {np.array(shortest)}; {(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
