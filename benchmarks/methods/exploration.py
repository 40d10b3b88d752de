"""Hard exploration, with `Curiosity` and without. The exit code is 1 if a task is not solved."""

import sys
from functools import partial

import numpy as np

import upslope as up
from benchmarks.harness.parts import run_parts
from benchmarks.results import record
from benchmarks.scores.unseen import minigrid

SOLVED, SEEDS = 0.9, 3
TASKS = {
    "deep-sea": (
        "Deep sea of size 20",
        up.DQN(),
        up.Curiosity(weight=up.Linear(30, 0)),
        {"env": "DeepSea-v0", "env_kwargs": {"size": 20}, "steps": 100_000},
    ),
    "door-key": (
        "MiniGrid DoorKey-8x8",
        up.PPO(
            hidden=(128, 128),
            activation="relu",
            layer_norm=True,
            image_layout="flat",
            epochs=4,
            learning_rate=5e-4,
            entropy_weight=0.01,
            gamma=0.95,
        ),
        up.Curiosity(kind="both", weight=up.Linear(0.01, 0)),
        {"env": partial(minigrid, "DoorKey-8x8"), "steps": 250_000},
    ),
}


def is_solved(name: str) -> bool:
    title, agent, bonus, task = TASKS[name]
    returns = []
    for addons in ([bonus], []):
        run = up.train(agent, **task, seeds=SEEDS, addons=addons, progress=False)
        returns.append([up.evaluate(x, task["env"], episodes=30).mean for x in run.policies])
    cells = (", ".join(f"{x:.2f}" for x in own) for own in returns)
    record("exploration", title, f"{task['steps']:,}", *cells)
    return bool(np.median(returns[0]) >= SOLVED)


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, {name: partial(is_solved, name) for name in TASKS}))
