"""Sample efficiency: MuJoCo in 50,000 steps, and "auto" on tasks in a business's units.

The exit code is 1 if SAC's mean score is under 0.5, if a larger run ends below its halfway
return, or if "auto" trails PPO on two tasks.
"""

import sys
from functools import partial

import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.parts import run_parts
from benchmarks.results import listed, record
from benchmarks.scores import few_steps
from benchmarks.scores.defaults import MARGIN
from benchmarks.scores.unseen import mean_return

SEEDS = range(3)
TD3 = {"HalfCheetah": 10_574, "Hopper": 3_226, "Walker2d": 3_946}
"""TD3's returns after a million steps, as Lee et al. (2025) report them."""
CONTENDERS = {
    "sac": ("upslope", "upslope SAC"),
    "sac-0.1": ("upslope", "upslope SAC, with the defaults of 0.1"),
    "sbx-crossq": ("sbx", "SBX CrossQ, width 256"),
}
LARGER = {"Ant": 50_000, "Humanoid": 50_000, "HalfCheetah": 300_000}
"""The steps that "auto" gets."""


def mujoco(name: str) -> bool:
    library, title = CONTENDERS[name]
    peers.python_for(library)
    runs = [(f"{name} for 50000 on {task}", library, seed) for task in TD3 for seed in SEEDS]
    results = [(x["value"], x["steps"], x["seconds"]) for x in peers.on_a_core_each(runs)]
    returns, steps, seconds = np.reshape(results, (len(TD3), len(SEEDS), 3)).transpose(2, 0, 1)
    score = (returns.mean(axis=1) / list(TD3.values())).mean()
    cost = f"{steps.mean():,.0f}", f"{seconds.max():.0f}"
    record("mujoco", title, *map(listed, returns), f"{score:.2f}", *cost, cores=1)
    return name != "sac" or score >= 0.5


def larger() -> bool:
    runs = [(f"auto for {steps} on {task}", "upslope", 0) for task, steps in LARGER.items()]
    results = list(peers.on_a_core_each(runs))
    for (task, steps), x in zip(LARGER.items(), results, strict=True):
        cells = (f"{x[name]:,.0f}" for name in ("halfway", "training", "value", "seconds"))
        record("no-collapse", task, f"{steps:,}", *cells, cores=1)
    return all(x["training"] >= x["halfway"] for x in results)


def business() -> bool:
    behind = 0
    for task, make in few_steps.BUSINESS.items():
        env = make()
        env.action_space.seed(0)
        floor = mean_return(env, lambda *_, env=env: env.action_space.sample())  # type: ignore[misc]
        jobs = f"auto for 20000 on {task}", f"ppo for 200000 on {task}"
        runs = [(job, "upslope", seed) for job in jobs for seed in SEEDS]
        auto, ppo = np.reshape([x["value"] for x in peers.on_a_core_each(runs)], (2, -1))
        share = (auto.mean() - floor) / (ppo.mean() - floor)
        record("auto", task, listed([floor]), listed(auto), listed(ppo), f"{share:.0%}", cores=1)
        behind += share < 1 - MARGIN
    return behind < 2


if __name__ == "__main__":
    parts = {name: partial(mujoco, name) for name in CONTENDERS}
    sys.exit(run_parts(__doc__, {**parts, "larger": larger, "auto": business}))
