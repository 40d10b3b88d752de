"""One measurement of one library, in a process of its own: `contenders.py JOB LIBRARY SEED`.

Each library runs in its own virtual environment, so imports stay inside the functions. The result
is the last line of standard output, as JSON.
"""

import json
import os
import sys
import time

import growth
import off_policy
import ray_jobs
import simulators
import unseen
from growth import CARTPOLE, ROLLOUT
from timing import baselines, has_our_settings, timed_learning, timed_rejax, timed_run

STEADY_STEPS = {"A": 500 * ROLLOUT, "B": 60 * ROLLOUT, "TRPO": 30 * 1_024}
EVAL_EVERY, EVAL_EPISODES, SOLVED = 4_096, 10, 475
RAW_UNIT_STEPS = 200_000


def upslope_speed(job: str, seed: int, steps: int | None = None) -> dict[str, float]:
    """Workloads A and B."""
    steps = steps or STEADY_STEPS[job] + ROLLOUT
    return timed_run(growth.workload_a(), CARTPOLE, steps, seed, compiled=job == "A")


def rejax_speed(seed: int) -> dict[str, float]:
    """Workload A."""
    return timed_rejax(
        "PPO",
        STEADY_STEPS["A"],
        seed,
        env=CARTPOLE,
        num_envs=16,
        num_steps=128,
        num_epochs=4,
        num_minibatches=8,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    )


def trpo_speed(library: str, seed: int) -> dict[str, float]:
    """TRPO on the Python CartPole with the RL Baselines3 Zoo's settings, after one iteration."""
    steps = STEADY_STEPS["TRPO"]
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
    """Workload B, after two iterations that compile or warm up."""
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(CARTPOLE, 16, seed=seed)
    model = baselines(library).PPO(
        "MlpPolicy", env, n_steps=128, n_epochs=4, batch_size=256, seed=seed, device="cpu"
    )
    return timed_learning(model, 2 * ROLLOUT, STEADY_STEPS["B"])


def upslope_solve(seed: int) -> dict[str, float]:
    """Task F with the preset, stopping at the first evaluation that passes."""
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
    """Task F with the RL Baselines3 Zoo's settings or with our preset's, held at their starts."""
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    zoo = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    ours = {"n_steps": 128, "batch_size": 128, "n_epochs": 8, "clip_range": 0.3}
    settings = (
        ours | {"learning_rate": 2e-3} if has_our_settings() else zoo | {"learning_rate": 1e-3}
    )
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


def upslope_raw_units(task: str, library: str, seed: int) -> dict[str, float]:
    """The defaults on the bare task, or the control with both kinds of scaling off."""
    from tasks import TASKS

    import upslope as up

    scaled = library == "upslope"
    agent = up.PPO(normalize_observations=scaled, scale_rewards=scaled)
    run = up.train(agent, TASKS[task], steps=RAW_UNIT_STEPS, seed=seed, progress=False)
    return {"value": up.evaluate(run.policy, TASKS[task], episodes=200).mean}


def expert_raw_units(task: str, seed: int) -> dict[str, float]:
    """Stable-Baselines3 on the hand-rescaled task, under `VecNormalize`."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize
    from tasks import TASKS, rescaled

    env = VecNormalize(make_vec_env(lambda: rescaled(TASKS[task]), 8, seed=seed))
    model = baselines("sb3-1").PPO("MlpPolicy", env, n_steps=256, seed=seed, device="cpu")
    model.learn(RAW_UNIT_STEPS)
    env.training = False
    return {"value": float(evaluate_policy(model, env, 200)[0]) * TASKS[task].typical_reward}


def measure(job: str, library: str, seed: int) -> dict[str, float]:
    """Dispatch on the job and the library."""
    ours = library.startswith("upslope")
    if " on " in job:
        return unseen.measure(job, library, seed)
    if job in off_policy.JOBS:
        return off_policy.measure(job, library, seed)
    if job in (shared := {**ray_jobs.JOBS, **simulators.JOBS, "TRPO": trpo_speed}):
        return shared[job](library, seed)
    if job in growth.JOBS:
        return growth.JOBS[job](seed)
    if job in STEADY_STEPS and ours:
        return upslope_speed(job, seed, int(os.environ.get("BENCHMARK_STEPS", "0")))
    if job in STEADY_STEPS:
        return rejax_speed(seed) if library == "rejax" else baselines_speed(library, seed)
    if job == "F":
        return upslope_solve(seed) if ours else baselines_solve(library, seed)
    return upslope_raw_units(job, library, seed) if ours else expert_raw_units(job, seed)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
