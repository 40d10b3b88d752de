"""The contenders of `efficiency`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness.timing import baselines
from benchmarks.scores.unseen import Reservoir, Seats, mean_return
from benchmarks.tasks import ColdStore, Warehouse
from examples.simulators.heating import Heating

SECONDS = 420
"""The processor time after which a peer's run of 50,000 steps is stopped."""
MUJOCO = "HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"
BUSINESS: dict[str, Callable[[], gym.Env[Any, Any]]] = {
    kind.__name__: kind for kind in (Warehouse, ColdStore, Seats, Reservoir, Heating)
}
_EPISODES = 20


def ours(agent: str, steps: int, task: str, _: str, seed: int) -> dict[str, float]:
    """The greedy return, and the returns in training halfway through and at the end."""
    import upslope as up
    from upslope.agents.published_sac import PUBLISHED

    env = BUSINESS.get(task) or partial(gym.make, f"{task}-v5")
    first = up.SAC(**PUBLISHED).changed(learning_rate=5e-4)
    agents = {"sac": up.SAC(), "sac-0.1": first, "ppo": up.PPO(), "auto": "auto"}
    run = up.train(agents[agent], env, steps=steps, seed=seed, progress=False)
    result = {"seconds": time.process_time(), "steps": run.steps}
    for name, end in (("halfway", steps / 2), ("training", run.steps)):
        rows = [x for x in run.history if x["episode/count"] and 0 <= end - x["steps"] < steps / 10]
        result[name] = np.mean([x["episode/return"] for x in rows])
    if task in BUSINESS:
        return result | {"value": mean_return(env(), lambda obs, _: run.policy.act(obs))}
    return result | {"value": up.evaluate(run.policy, env, episodes=_EPISODES).mean}


def sbx(agent: str, task: str, library: str, seed: int) -> dict[str, float]:
    """Its updates come in bunches, which is how SBX is fastest."""
    from stable_baselines3.common.evaluation import evaluate_policy

    narrow = {"policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}}
    model = getattr(baselines(library), agent)(
        "MlpPolicy",
        f"{task}-v5",
        learning_starts=1_000,
        train_freq=12,
        gradient_steps=12,
        seed=seed,
        **(narrow if agent == "CrossQ" else {}),
    )
    model.learn(50_000, callback=lambda *_: time.process_time() < SECONDS)
    result = {"seconds": time.process_time(), "steps": model.num_timesteps}
    return result | {"value": float(evaluate_policy(model, model.env, _EPISODES)[0])}


JOBS: dict[str, Any] = {
    f"{agent} for {steps} on {task}": partial(ours, agent, steps, task)
    for agent in ("sac", "sac-0.1", "ppo", "auto")
    for steps in (20_000, 50_000, 200_000, 300_000)
    for task in (*MUJOCO, *BUSINESS)
}
JOBS |= {
    f"sbx-{agent.lower()} for 50000 on {task}": partial(sbx, agent, task)
    for agent in ("CrossQ", "TQC")
    for task in MUJOCO
}
