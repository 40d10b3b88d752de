"""The contenders in workloads C and J: PPO on MuJoCo and on Atari."""

from timing import baselines, timed_learning, timed_run

CHEETAH, PONG = "HalfCheetah-v5", "ALE/Pong-v5"


def cheetah_speed(library: str, seed: int) -> dict[str, float]:
    """Workload C, after one iteration."""
    rollout, iterations = 8 * 256, 10
    if library.startswith("upslope"):
        import upslope as up

        agent = up.PPO(num_envs=8, rollout_steps=256, epochs=10, minibatch_size=64)
        return timed_run(agent, CHEETAH, (1 + iterations) * rollout, seed)
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(CHEETAH, 8, seed=seed)
    model = baselines(library).PPO("MlpPolicy", env, n_steps=256, seed=seed, device="cpu")
    return timed_learning(model, rollout, iterations * rollout)


def pong_speed(library: str, seed: int) -> dict[str, float]:
    """Workload J: the preset, which has the RL Baselines3 Zoo's sizes, after one iteration."""
    rollout, iterations = 8 * 128, 3
    if library.startswith("upslope"):
        return timed_run("ppo", PONG, (1 + iterations) * rollout, seed)
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    # Its wrapper repeats actions, so the emulator must not.
    games = make_atari_env(f"ale_py:{PONG}", 8, seed=seed, env_kwargs={"frameskip": 1})
    zoo = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01}
    model = baselines(library).PPO(
        "CnnPolicy", VecFrameStack(games, 4), seed=seed, device="cpu", **zoo
    )
    return timed_learning(model, rollout, iterations * rollout)


JOBS = {"C": cheetah_speed, "J": pong_speed}
