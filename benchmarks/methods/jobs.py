"""Sets, hindsight replay and cost limits, each beside a control that lacks the feature.

point-maze and fetch-reach need gymnasium-robotics, and the latter mujoco 3.11 or older. The exit
code is 1 if a median misses its bound.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import upslope as up
from benchmarks.harness.parts import run_parts
from benchmarks.results import record
from examples.simulators.heating import Heating, thermostat
from examples.simulators.reach import BitFlipping, Reach
from examples.simulators.scheduling import Jobs, dispatching_rule

SEEDS = 3
SAC = up.SAC(gamma=0.95, updates_per_step=1)
MAZE = partial(gym.make, "gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)
GOALS = {
    "reach": ("Reach", SAC, Reach, 16_000, 0.95),
    "bits": ("Flipping 15 bits", up.DQN(gamma=0.9), BitFlipping, 30_000, 0.9),
    "point-maze": ("PointMaze, U-shaped", SAC.changed(gamma=0.98), MAZE, 20_000, 0.9),
    "fetch-reach": ("FetchReach", SAC, "gymnasium_robotics:FetchReach-v4", 20_000, 0.95),
}


def trained(agent: Any, env: Any, steps: int, *addons: Any) -> Sequence[up.Policy]:
    return up.train(agent, env, steps=steps, seeds=SEEDS, addons=addons, progress=False).policies


def shown(values: Sequence[float], digits: int = 2) -> str:
    return ", ".join(f"{x:.{digits}f}" for x in values)


def scheduling() -> bool:
    def score(policy: Any) -> float:
        return up.evaluate(policy, Jobs, env_kwargs={"jobs": (16, 20)}).mean

    agents = up.PPO(sets=[up.Set("jobs", valid="action_mask", action=True)]), up.PPO()
    ours, control = (list(map(score, trained(x, Jobs, 60_000))) for x in agents)
    cells = shown(ours), shown(control), shown([score(dispatching_rule)])
    record("jobs", "Scheduling", "Return on 16 to 20 jobs", "60,000", *cells)
    return bool(np.median(ours) >= -7.2)


def goals(name: str) -> bool:
    def success(policy: up.Policy) -> float:
        info = up.evaluate(policy, env, episodes=50).info
        return float(info.get("is_success", info.get("success")).mean())

    title, agent, env, steps, least = GOALS[name]
    ours, control = (
        list(map(success, trained(agent, env, steps, *x))) for x in ([up.Hindsight()], [])
    )
    record("jobs", title, "Success", f"{steps:,}", shown(ours), shown(control), "")
    return bool(np.median(ours) >= least)


def heating(scale: int) -> bool:
    def env() -> gym.Env[Any, Any]:
        return gym.wrappers.TransformReward(Heating(penalty=0), lambda reward: scale * reward)

    def means(*players: Any) -> dict[str, list[float]]:
        found = [
            up.evaluate(x, Heating, env_kwargs={"period": "test"}, episodes=300) for x in players
        ]
        return {name: [x.info[name].mean() for x in found] for name in ("cold_hours", "euros")}

    agent, title = up.PPO(gamma=0.95), "Heating" + f", rewards × {scale:,}" * (scale != 1)
    ours, control = (
        means(*trained(agent, env, 99_000, *x)) for x in ([up.CostLimit("cost", 0.5)], [])
    )
    for name, measure, digits in (("cold_hours", "Cold hours", 2), ("euros", "Euros", 1)):
        cells = (shown(x[name], digits) for x in (ours, control, means(thermostat)))
        record("jobs", title, f"{measure} a week", "99,328", *cells)
    return bool(np.median(ours["cold_hours"]) <= 0.75 and np.median(ours["euros"]) < 55)


if __name__ == "__main__":
    parts = {"scheduling": scheduling, **{name: partial(goals, name) for name in GOALS}}
    parts |= {"heating": partial(heating, 1), "heating-scaled": partial(heating, 1_000)}
    sys.exit(run_parts(__doc__, parts))
