"""The measurements of `on_ray.py`, each made in a process of its own."""

import contextlib
import importlib
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

CARTPOLE = "CartPole-v1"
WORKERS, ENVS_EACH, STEPS = 2, 8, 64
BATCH = WORKERS * ENVS_EACH * STEPS


class Waiting(gym.Wrapper):
    """CartPole behind a simulator that takes 10 ms to answer."""

    def __init__(self) -> None:
        super().__init__(gym.make(CARTPOLE))

    def step(self, action: Any) -> Any:
        """Wait, using no core."""
        time.sleep(0.01)
        return super().step(action)


class Bulky(gym.Env):
    """Shows 16 kB at each step, so that a rollout left in a queue would be noticed."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (4_096,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start."""
        del options
        super().reset(seed=seed)
        return np.zeros(4_096, np.float32), {}

    def step(self, action: Any) -> Any:
        """Pay for action 1."""
        return np.zeros(4_096, np.float32), float(action), False, self.np_random.random() < 0.1, {}


def timed(agent: Any, env: Any, workers: int, seed: int, steps: int) -> dict[str, float]:
    """The speed past the first fifth of a run, and the learner's busy seconds per transition."""
    import upslope as up

    marks: list[tuple[float, dict[str, Any]]] = []
    options = {"steps": steps, "seed": seed, "compiled": False, "progress": False}
    note = lambda row: marks.append((time.perf_counter(), row))  # noqa: E731
    up.train(agent, env, runner=up.Ray(workers), callback=note, **options)
    (began, first), *later = [mark for mark in marks if mark[1]["steps"] >= steps / 5]
    made = later[-1][1]["steps"] - first["steps"]
    busy = sum(row["time/learn_seconds"] for _, row in later)
    return {"value": made / (later[-1][0] - began), "learner_seconds": busy / made}


def waiting(library: str, seed: int) -> dict[str, float]:
    """IMPALA on "upslope-N" actors, each with one environment that waits."""
    import upslope as up

    workers = int(library.removeprefix("upslope-"))
    return timed(up.IMPALA(num_envs=workers), Waiting, workers, seed, 1_280 * workers)


def cost(library: str, seed: int) -> dict[str, float]:
    """The learner's seconds per rollout of 8 actors. They wait, so it has a core to itself."""
    import upslope as up
    from upslope.runners.ray import actor_pool

    def weighed(name: str, content: bytes) -> bytes:
        sizes[name] = len(content)
        return content

    sizes: dict[str, float] = {}
    opened, send = actor_pool.opened, actor_pool.ActorPool.send
    actor_pool.opened = lambda reply: opened(weighed("received", reply))
    actor_pool.ActorPool.send = lambda self, worker, common, request: send(
        self, worker, weighed("sent", common) if isinstance(common, bytes) else common, request
    )
    agent = up.preset(
        library.removeprefix("upslope-"), "", num_envs=8, rollout_steps=32, hidden=(64, 64)
    )
    result = timed(agent, Waiting, 8, seed, 12_800)
    return {"value": 32 * result["learner_seconds"], **sizes}


def megabytes_of_ray() -> float:
    """The proportional memory of every process in this network namespace, shared pages included."""
    own, total = Path("/proc/self/ns/net").readlink(), 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "ns/net").readlink() == own:
                total += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


def memory(library: str, seed: int) -> dict[str, float]:
    """A learner that is held back for 0.3 s at every report, and actors who need a tenth of it."""
    import upslope as up

    del library
    sizes = []

    def dawdle(_: dict[str, Any]) -> None:
        time.sleep(0.3)
        sizes.append(megabytes_of_ray())

    agent = up.IMPALA(num_envs=8, hidden=(16,))
    options = {"steps": 25_600, "seed": seed, "progress": False}
    up.train(agent, Bulky, runner=up.Ray(2), callback=dawdle, **options)
    return {"early": max(sizes[10:20]), "late": max(sizes[-10:])}


def _rllib(config: Any, seed: int, env: str = CARTPOLE, **training: Any) -> dict[str, float]:
    """The transitions sampled per second, over 15 seconds that follow the first 5."""
    import ray

    ray.init("local", num_cpus=WORKERS + 2, include_dashboard=False)
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    algorithm = (
        config.environment(env)
        .env_runners(
            num_env_runners=WORKERS,
            num_envs_per_env_runner=ENVS_EACH,
            rollout_fragment_length=STEPS,
        )
        .learners(num_learners=0)
        .rl_module(model_config=network)
        .training(train_batch_size_per_learner=BATCH, lr=3e-4, **training)
        .reporting(min_time_s_per_iteration=5)
        .debugging(seed=seed)
        .build_algo()
    )
    marks: list[tuple[float, float]] = []
    for _ in range(12):  # An iteration may end before any sample has come in.
        if steps := algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime"):
            marks.append((steps, time.perf_counter()))
        if len(marks) == 4:
            break
    algorithm.stop()
    ray.shutdown()
    return {"value": (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])}


def impala(library: str, seed: int) -> dict[str, float]:
    """One update on each batch of 16 unrolls of 64 steps, from two actors."""
    if library == "rllib":
        return _rllib(importlib.import_module("ray.rllib.algorithms.impala").IMPALAConfig(), seed)
    import upslope as up

    agent = up.IMPALA(num_envs=WORKERS * ENVS_EACH, rollout_steps=STEPS, learning_rate=3e-4)
    return timed(agent, CARTPOLE, WORKERS, seed, 400 * BATCH)


def ppo(library: str, seed: int) -> dict[str, float]:
    """The same batch, in 4 epochs of minibatches of 256."""
    if library == "rllib":
        config = importlib.import_module("ray.rllib.algorithms.ppo").PPOConfig()
        return _rllib(config, seed, num_epochs=4, minibatch_size=256, use_kl_loss=False)
    import upslope as up

    shape = {"num_envs": WORKERS * ENVS_EACH, "rollout_steps": STEPS}
    agent = up.PPO(**shape, epochs=4, minibatch_size=256, learning_rate=3e-4)
    return timed(agent, CARTPOLE, WORKERS, seed, 300 * BATCH)


def spread(library: str, seed: int) -> dict[str, float]:
    return _game(library, seed, importlib.import_module("mpe2.simple_spread_v4").parallel_env, 60)


def poles(library: str, seed: int) -> dict[str, float]:
    return _game(library, seed, importlib.import_module("benchmarks.speed.poles").Poles, 150)


def _game(library: str, seed: int, make: Any, iterations: int) -> dict[str, float]:
    """The same PPO for three agents that share a policy. A step is three decisions."""
    if library == "rllib":
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
        from ray.tune import register_env

        register_env("game", lambda _: ParallelPettingZooEnv(make()))
        config = PPOConfig().multi_agent(policies={"all"}, policy_mapping_fn=lambda *_, **__: "all")
        found = _rllib(config, seed, "game", num_epochs=4, minibatch_size=256, use_kl_loss=False)
        return {"value": 3 * found["value"]}
    import upslope as up

    shape = {"num_envs": WORKERS * ENVS_EACH, "rollout_steps": STEPS}
    agent = up.PPO(**shape, epochs=4, minibatch_size=256, learning_rate=3e-4)
    return timed(agent, make, WORKERS, seed, 3 * iterations * BATCH)


JOBS = {f"ray-{job.__name__}": job for job in (waiting, cost, memory, impala, ppo, spread, poles)}
