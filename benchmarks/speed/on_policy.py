"""The contenders for PPO and TRPO on CartPole."""

import os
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

CARTPOLE, ROLLOUT = "CartPole-v1", 16 * 128
STEADY_STEPS = {
    "ppo-compiled": 500 * ROLLOUT,
    "ppo-python": 60 * ROLLOUT,
    "trpo-python": 30 * 1_024,
}
EVAL_EVERY, EVAL_EPISODES, SOLVED = 4_096, 10, 475
ZOO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
ZOO |= {"learning_rate": 1e-3}


def cartpole_ppo(**changes: Any) -> Any:
    """The agent of the workloads ppo-compiled and ppo-python."""
    import upslope as up

    settings = {"rollout_steps": 128, "epochs": 4, "minibatch_size": 256, "learning_rate": 3e-4}
    return up.PPO(**{"num_envs": 16, **settings, **changes})


def rejax_speed(seed: int) -> dict[str, float]:
    """PPO on the compiled CartPole."""
    return timed_rejax(
        "PPO",
        STEADY_STEPS["ppo-compiled"],
        seed,
        env=CARTPOLE,
        num_envs=16,
        num_steps=128,
        num_epochs=4,
        num_minibatches=8,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    )


def ppo_speed(job: str, library: str, seed: int) -> dict[str, float]:
    """PPO on CartPole. BENCHMARK_STEPS changes the length of upslope's run."""
    if library != "upslope":
        return rejax_speed(seed) if library == "rejax" else baselines_speed(library, seed)
    steps = int(os.environ.get("BENCHMARK_STEPS", STEADY_STEPS[job] + ROLLOUT))
    return timed_run(cartpole_ppo(), CARTPOLE, steps, seed, compiled=job == "ppo-compiled")


def trpo_speed(library: str, seed: int) -> dict[str, float]:
    """TRPO on the Python CartPole with the RL Baselines3 Zoo's settings, after one iteration."""
    steps = STEADY_STEPS["trpo-python"]
    if library == "upslope":
        import upslope as up

        agent = up.preset("trpo", CARTPOLE, line_search_tries=10)
        return timed_run(agent, CARTPOLE, steps + 1_024, seed)
    import torch
    from sb3_contrib import TRPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(int(library.removeprefix("sb3-")))
    zoo = {"n_steps": 512, "batch_size": 512, "gae_lambda": 0.98, "n_critic_updates": 20}
    env = make_vec_env(CARTPOLE, 2, seed=seed)
    model = TRPO("MlpPolicy", env, cg_damping=1e-3, seed=seed, device="cpu", **zoo)
    return timed_learning(model, 1_024, steps)


def baselines_speed(library: str, seed: int) -> dict[str, float]:
    """PPO on the Python CartPole, after two iterations that compile or warm up."""
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(CARTPOLE, 16, seed=seed)
    model = baselines(library).PPO(
        "MlpPolicy", env, n_steps=128, n_epochs=4, batch_size=256, seed=seed, device="cpu"
    )
    return timed_learning(model, 2 * ROLLOUT, STEADY_STEPS["ppo-python"])


def upslope_solve(seed: int) -> dict[str, float]:
    """CartPole with the preset, stopping at the first evaluation that passes."""
    import upslope as up

    run = up.train(
        "ppo",
        CARTPOLE,
        seed=seed,
        eval_every=EVAL_EVERY,
        eval_episodes=EVAL_EPISODES,
        callback=lambda row: row.get("eval/return", 0) >= SOLVED,
        progress=False,
    )
    return {"solved_at": time.time(), "return": run.history[-1]["eval/return"], "steps": run.steps}


def baselines_solve(library: str, seed: int) -> dict[str, float]:
    """CartPole with the RL Baselines3 Zoo's settings or with our preset's, held at their starts."""
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    ours = {"n_steps": 128, "batch_size": 128, "n_epochs": 8, "clip_range": 0.3}
    settings = ours | {"learning_rate": 2e-3} if has_our_settings() else ZOO
    env = make_vec_env(CARTPOLE, 8, seed=seed)
    model = baselines(library).PPO("MlpPolicy", env, seed=seed, device="cpu", **settings)
    judge = EvalCallback(
        make_vec_env(CARTPOLE, EVAL_EPISODES, seed=seed + 1_000),
        StopTrainingOnRewardThreshold(SOLVED),
        n_eval_episodes=EVAL_EPISODES,
        eval_freq=EVAL_EVERY // 8,
        verbose=0,
    )
    model.learn(100_000, callback=judge)
    score = float(judge.best_mean_reward)
    return {"solved_at": time.time(), "return": score, "steps": model.num_timesteps}


def ppo_solve(library: str, seed: int) -> dict[str, float]:
    """The time at which PPO has solved CartPole."""
    return upslope_solve(seed) if library == "upslope" else baselines_solve(library, seed)


def short_run(library: str, seed: int) -> dict[str, float]:
    """When 30,000 steps of the Python CartPole are over: with the preset, or the Zoo's settings."""
    if library == "upslope":
        import upslope as up

        up.train("ppo", CARTPOLE, steps=30_000, seed=seed, compiled=False, progress=False)
    else:
        from stable_baselines3.common.env_util import make_vec_env

        env = make_vec_env(CARTPOLE, 8, seed=seed)
        baselines(library).PPO("MlpPolicy", env, seed=seed, device="cpu", **ZOO).learn(30_000)
    return {"solved_at": time.time()}


JOBS = {
    "short-run": short_run,
    "ppo-compiled": partial(ppo_speed, "ppo-compiled"),
    "ppo-python": partial(ppo_speed, "ppo-python"),
    "solve-cartpole": ppo_solve,
    "trpo-python": trpo_speed,
}
