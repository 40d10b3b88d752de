"""Learning from logs, and estimating values from them. The exit code is 1 if a bound is missed.

The part "demonstrations" reads the folder that DEMONSTRATIONS names. It holds imitation's expert
rollouts as cartpole-demonstrations.csv and pendulum-demonstrations.csv.
"""

import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import upslope as up
from benchmarks.harness.parts import run_parts
from benchmarks.results import record
from examples.simulators.heating import Heating, thermostat

SEEDS, GAMMA = 3, 0.99
TABLES = {
    "CartPole": (["position", "velocity", "angle", "angular_velocity"], "push", 450),
    "Pendulum": (["cos", "sin", "angular_velocity"], "torque", -250),
}
TEST_YEAR = functools.partial(Heating, period="test")


def scored(task: str, title: str, policies: Any, env: Any, level: Any) -> float:
    """Record the returns of some policies, and give their median."""
    returns = [up.evaluate(policy, env).mean for policy in policies]
    listed = ", ".join(f"{x:.1f}" for x in returns)
    record("offline", task, title, listed, f"{np.mean(level):.1f}")
    return float(np.median(returns))


def trained(agent: Any, source: Any, **options: Any) -> Any:
    return up.train(agent, source, seeds=SEEDS, progress=False, **options).policies


def demonstrations() -> bool:
    results = []
    for name, (obs, action, bound) in TABLES.items():
        path = Path(os.environ["DEMONSTRATIONS"], f"{name.lower()}-demonstrations.csv")
        env, ordering = f"{name}-v1", {"episode": "episode", "order": "step", "ends": "truncated"}
        data = up.Dataset.read(path, env=env, obs=obs, action=action, reward="reward", **ordering)
        task = f"{name}, demonstrations"
        results.append(scored(task, "BC", trained("bc", data), env, data.returns) >= bound)
    return all(results)


class Recorded(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.rows: list[tuple[Any, ...]] = []

    def reset(self, **options: Any) -> Any:
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action: Any) -> Any:
        obs, *result, info = self.env.step(action)
        self.rows.append((self.obs, action, *result, obs))
        self.obs = obs
        return obs, *result, info


@functools.cache
def replay() -> tuple[up.Dataset, dict[str, Any]]:
    """All 20,000 steps of a slow SAC, and its policies from halfway up and from the end."""
    env, policies = Recorded(), {}

    def keep(row: Any) -> None:
        if row.get("episode/return", -np.inf) > -700:
            policies.setdefault("Half-trained", row.policy)

    agent = up.SAC(hidden=(64, 64), updates_per_step=0.25, return_steps=1, learning_rate=5e-4)
    run = up.train(agent, env, steps=20_000, seed=100, callback=keep, progress=False)
    names = "obs", "action", "reward", "terminated", "truncated", "next_obs"
    columns = map(np.array, zip(*env.rows[-run.steps :], strict=True))
    data = up.Dataset.read(up.Trajectory(**dict(zip(names, columns, strict=True))), env=env)
    return data, policies | {"Expert": run.policy}


def pendulum() -> bool:
    data, task = replay()[0], "Pendulum, a run's replay"
    bc, iql = (
        scored(task, name.upper(), trained(name, data), "Pendulum-v1", data.returns)
        for name in ("bc", "iql")
    )
    return iql >= -250 and iql > bc


def true_value(policy: Any) -> float:
    """The discounted return of 100 episodes that go on past the time limit."""
    env = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=600)
    episodes = [up.evaluate(policy, env, episodes=1, seed=seed) for seed in range(100)]
    return float(np.mean([x.first_episode["reward"] @ GAMMA ** np.arange(600) for x in episodes]))


def estimates() -> bool:
    warnings.simplefilter("ignore", up.UpslopeWarning)
    (data, policies), generator, medians = replay(), np.random.default_rng(0), []
    for name, policy in {"Random": lambda _: generator.uniform(-2, 2, 1), **policies}.items():
        found = [up.evaluate(policy, data, gamma=GAMMA, seed=seed) for seed in range(SEEDS)]
        cells = (f"{x.mean:.0f} ({x.interval[0]:.0f} to {x.interval[1]:.0f})" for x in found)
        uncovered = f"{np.median([x.uncovered_share for x in found]):.0%}"
        record("fitted-q", name, f"{true_value(policy):.0f}", ", ".join(cells), uncovered)
        medians.append(np.median([x.mean for x in found]))
    return medians == sorted(medians)


def heating() -> bool:
    data, level = up.collect(thermostat, Heating, episodes=52), up.evaluate(thermostat, TEST_YEAR)
    runs = {
        "auto, the logs alone": {"source": data},
        "auto, the logs and 5,000 steps": {"source": Heating, "data": data, "steps": 5_000},
        "auto, 5,000 steps": {"source": Heating, "steps": 5_000},
    }
    alone, both, without = (
        scored("Heating, a thermostat's year", title, trained("auto", **x), TEST_YEAR, level.mean)
        for title, x in runs.items()
    )
    return alone >= 1.03 * level.mean and both > max(level.mean, without)


if __name__ == "__main__":
    parts = demonstrations, pendulum, estimates, heating
    sys.exit(run_parts(__doc__, {part.__name__: part for part in parts}))
