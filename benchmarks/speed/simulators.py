"""The contenders on MuJoCo and Atari: PPO's speed, and ten minutes of HalfCheetah.

Every library steps its environments in the learner's process.
"""

import time
from functools import partial

from benchmarks.harness.timing import baselines, timed_learning, timed_run
from benchmarks.speed.off_policy import ENVS, SAC_BUNCHES

CHEETAH, PONG = "HalfCheetah-v5", "ALE/Pong-v5"
SECONDS, EPISODES = 600, 20


def cheetah_speed(library: str, seed: int) -> dict[str, float]:
    """PPO on HalfCheetah, after the iterations that compile."""
    rollout, iterations = 8 * 256, 10
    if library.startswith("upslope"):
        import upslope as up

        agent = up.PPO(num_envs=8, rollout_steps=256, epochs=10, minibatch_size=64)
        return timed_run(agent, CHEETAH, (1 + iterations) * rollout, seed, env_workers=0)
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(CHEETAH, 8, seed=seed)
    model = baselines(library).PPO("MlpPolicy", env, n_steps=256, seed=seed, device="cpu")
    return timed_learning(model, 2 * rollout, iterations * rollout)


def pong_speed(library: str, seed: int) -> dict[str, float]:
    """PPO's Pong preset, which has the RL Baselines3 Zoo's sizes, after one iteration."""
    rollout, iterations = 8 * 128, 3
    if library.startswith("upslope"):
        return timed_run("ppo", PONG, (1 + iterations) * rollout, seed, env_workers=0)
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    # Its wrapper repeats actions, so the emulator must not.
    games = make_atari_env(f"ale_py:{PONG}", 8, seed=seed, env_kwargs={"frameskip": 1})
    zoo = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01}
    model = baselines(library).PPO("CnnPolicy", VecFrameStack(games, 4), seed=seed, **zoo)
    return timed_learning(model, rollout, iterations * rollout)


def in_equal_time(agent: str, library: str, seed: int) -> dict[str, float]:
    """The greedy return after `SECONDS`, or after the million steps that published scores take.

    upslope can stop only at a report, so it stops at the last one that there is time for.
    """
    times = [time.perf_counter()]

    def is_over(_: object) -> bool:
        times[1:] = times[-1], time.perf_counter()
        return 2 * times[2] - times[1] > times[0] + SECONDS

    if library == "upslope":
        import upslope as up

        run = up.train(agent, CHEETAH, seed=seed, callback=is_over, progress=False)
        steps, score = run.steps, up.evaluate(run.policy, CHEETAH, episodes=EPISODES).mean
    else:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.evaluation import evaluate_policy

        kind = getattr(baselines(library), agent.upper())
        env = make_vec_env(CHEETAH, ENVS, seed=seed)
        model = kind("MlpPolicy", env, learning_starts=10_000, seed=seed, **SAC_BUNCHES)
        model.learn(1_000_000, callback=lambda here, _: not is_over(here))
        steps, score = model.num_timesteps, evaluate_policy(model, model.env, EPISODES)[0]
    return {"value": float(score), "steps": steps, "seconds": times[-1] - times[0]}


JOBS = {"ppo-mujoco": cheetah_speed, "ppo-atari": pong_speed}
JOBS |= {f"equal-time-{agent}": partial(in_equal_time, agent) for agent in ("sac", "td3")}
