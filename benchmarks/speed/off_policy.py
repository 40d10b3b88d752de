"""The contenders for DQN and SAC, and the cost of the replay buffer's capacity.

Every library steps four environments once, and then makes the same updates. In dqn-python it takes
16 steps and then 16 updates, which is upslope's default and spares the peers much Python.
"""

import time
from functools import partial
from typing import Any

from benchmarks.harness.timing import (
    baselines,
    has_our_settings,
    timed_learning,
    timed_rejax,
    timed_run,
)

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
ENVS, WARM_UP = 4, 256
SAC_BUNCHES = {"train_freq": 4, "gradient_steps": 4 * ENVS}
"""upslope's default for SAC: four steps of each environment, and then their updates."""
EVAL_EVERY, EVAL_EPISODES, SOLVED = 1_000, 10, -200


def plain_dqn(**changes: Any) -> Any:
    """DQN with none of the extensions, as in Stable-Baselines3."""
    import upslope as up

    settings = {"hidden": (64, 64), "batch_size": 64, "replay_capacity": 100_000, **changes}
    settings |= {"layer_norm": False, "huber_delta": 1.0}
    return up.DQN(
        num_envs=ENVS, warmup_steps=WARM_UP, double=False, dueling=False, return_steps=1, **settings
    )


def dqn_speed(library: str, seed: int, *, bunch: int, compiled: bool) -> dict[str, float]:
    """DQN on CartPole, with `bunch` steps and then as many updates."""
    if library == "upslope":
        agent = plain_dqn(rollout_steps=bunch)
        return timed_run(agent, CARTPOLE, 300_000, seed, compiled=compiled, skip=WARM_UP)
    if library == "rejax":
        sizes = {"num_envs": ENVS, "buffer_size": 100_000, "batch_size": 64, "fill_buffer": 0}
        network = {"activation": "relu"}  # Its layers are always 64 and 64.
        return timed_rejax(
            "DQN", 20_000, seed, env=CARTPOLE, ddqn=False, agent_kwargs=network, **sizes
        )
    sizes = {"buffer_size": 100_000, "batch_size": 64}
    sizes |= {"train_freq": bunch, "gradient_steps": bunch}
    network = {"net_arch": [64, 64]}
    model = _model(library, "DQN", CARTPOLE, ENVS, seed, policy_kwargs=network, **sizes)
    return timed_learning(model, 2 * WARM_UP, 10_000)


def sac_speed(library: str, seed: int, dtype: str = "float32") -> dict[str, float]:
    """SAC on Pendulum. The replay buffer is small, as rejax's cost grows with its capacity."""
    rows = 4_096
    if library == "upslope":
        import upslope as up
        from upslope.agents.published_sac import PUBLISHED

        sizes = {**PUBLISHED, "replay_capacity": rows, "matmul_dtype": dtype}
        agent = up.SAC(num_envs=ENVS, rollout_steps=1, warmup_steps=WARM_UP, **sizes)
        return timed_run(agent, PENDULUM, 2_000, seed, compiled=True, skip=WARM_UP)
    sizes = {"num_envs": ENVS, "num_epochs": ENVS, "batch_size": 256, "fill_buffer": 0}
    network = {"hidden_layer_sizes": (256, 256), "agent_kwargs": {"activation": "relu"}}
    return timed_rejax("SAC", 1_000, seed, env=PENDULUM, buffer_size=rows, **network, **sizes)


def sac_solve(library: str, seed: int) -> dict[str, float]:
    """Pendulum with the preset, or the RL Baselines3 Zoo's settings, until an evaluation passes."""
    if library.startswith("upslope"):
        import upslope as up

        run = up.train(
            "sac",
            PENDULUM,
            seed=seed,
            eval_every=EVAL_EVERY,
            eval_episodes=EVAL_EPISODES,
            callback=lambda row: row.get("eval/return", SOLVED - 1) >= SOLVED,
            progress=False,
        )
        return {"solved_at": time.time(), "return": run.history[-1]["eval/return"]}
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    num_envs, settings = 1, {"learning_rate": 1e-3, "learning_starts": 100}
    if has_our_settings():
        num_envs, settings = (
            ENVS,
            {"learning_rate": 3e-3, "learning_starts": 200, "batch_size": 128},
        )
        settings |= {"gamma": 0.98, "tau": 0.02, "n_steps": 3, **SAC_BUNCHES}
        settings |= {"ent_coef": "auto_0.1", "policy_kwargs": {"net_arch": [64, 64]}}
    model = _model(library, "SAC", PENDULUM, num_envs, seed, **settings)
    judge = EvalCallback(
        make_vec_env(PENDULUM, EVAL_EPISODES, seed=seed + 1_000),
        StopTrainingOnRewardThreshold(SOLVED),
        n_eval_episodes=EVAL_EPISODES,
        eval_freq=EVAL_EVERY // num_envs,
        verbose=0,
    )
    model.learn(20_000, callback=judge)
    return {"solved_at": time.time(), "return": float(judge.best_mean_reward)}


def capacity_cost(job: str, _: str, seed: int) -> dict[str, float]:
    """DQN's time per step with a million rows over that with 10,000, once both are full."""
    import dataclasses

    speeds = []
    for rows in (10_000, 1_000_000):
        agent = plain_dqn(replay_capacity=rows, prioritized=job == "prioritized")
        agent = dataclasses.replace(agent, warmup_steps=1_000_000)
        speeds.append(timed_run(agent, CARTPOLE, 1_300_000, seed, compiled=True, skip=1_000_000))
    return {"value": speeds[0]["value"] / speeds[1]["value"]}


def _model(library: str, kind: str, env: str, num_envs: int, seed: int, **settings: Any) -> Any:
    from stable_baselines3.common.env_util import make_vec_env

    settings = {"learning_starts": WARM_UP, "seed": seed, **settings}
    envs = make_vec_env(env, num_envs, seed=seed)
    return getattr(baselines(library), kind)("MlpPolicy", envs, **settings)


JOBS = {
    "dqn-compiled": partial(dqn_speed, bunch=1, compiled=True),
    "dqn-python": partial(dqn_speed, bunch=16, compiled=False),
    "sac-compiled": sac_speed,
    "sac-bfloat16": partial(sac_speed, dtype="bfloat16"),
    "solve-pendulum": sac_solve,
}
JOBS |= {job: partial(capacity_cost, job) for job in ("uniform", "prioritized")}
