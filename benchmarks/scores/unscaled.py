"""The contenders on the tasks in raw units."""

from functools import partial

from benchmarks.harness.timing import baselines
from benchmarks.tasks import TASKS, rescaled

STEPS = 200_000


def upslope_raw_units(task: str, library: str, seed: int) -> dict[str, float]:
    """The defaults on the bare task, or the control with both kinds of scaling off."""
    import upslope as up

    scaled = library == "upslope"
    agent = up.PPO(normalize_observations=scaled, scale_rewards=scaled)
    run = up.train(agent, TASKS[task], steps=STEPS, seed=seed, progress=False)
    return {"value": up.evaluate(run.policy, TASKS[task], episodes=200).mean}


def expert_raw_units(task: str, seed: int) -> dict[str, float]:
    """Stable-Baselines3 on the hand-rescaled task, under `VecNormalize`."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env(lambda: rescaled(TASKS[task]), 8, seed=seed))
    model = baselines("sb3-1").PPO("MlpPolicy", env, n_steps=256, seed=seed, device="cpu")
    model.learn(STEPS)
    env.training = False
    return {"value": float(evaluate_policy(model, env, 200)[0]) * TASKS[task].typical_reward}


def trained(task: str, library: str, seed: int) -> dict[str, float]:
    """A contender's return on a task."""
    is_ours = library.startswith("upslope")
    return upslope_raw_units(task, library, seed) if is_ours else expert_raw_units(task, seed)


JOBS = {task: partial(trained, task) for task in TASKS}
