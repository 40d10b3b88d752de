"""The contenders of `gpu`. BENCHMARK_SEEDS gives the seeds, and BENCHMARK_SCALE scales steps."""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

from benchmarks.harness.timing import marked_run, timed_rejax

_PPO = {"rollout_steps": 128, "epochs": 4, "learning_rate": 3e-4}
WORKLOADS = {  # The environments, the transitions in a batch, and the iterations for one seed.
    "ppo": (16, 256, 300),
    "wide-ppo": (2_048, 32_768, 200),
    "sac": (4, 256, 3_000),
    "pixels": (16, 256, 150),
}
_SIDE, _WARM_UP, _REPLAY_ROWS = 10, 256, 100_000


def catch() -> Any:
    """Catch on a board with a channel for the ball and one for the paddle, as MinAtar has."""
    import gymnasium as gym
    import jax
    import jax.numpy as jnp

    import upslope as up

    class Catch(up.JaxEnv):
        observation_space = gym.spaces.Box(0, 1, (_SIDE, _SIDE, 2))
        action_space = gym.spaces.Discrete(3)

        def reset(self, key: Any) -> Any:
            state = jnp.array([0, jax.random.randint(key, (), 0, _SIDE), _SIDE // 2])
            return state, self.draw(*state), {}

        def step(self, key: Any, state: Any, action: Any) -> Any:
            row, ball, paddle = state[0] + 1, state[1], (state[2] + action - 1).clip(0, _SIDE - 1)
            ended = row == _SIDE - 1
            state, reward = jnp.array([row, ball, paddle]), ended * jnp.where(ball == paddle, 1, -1)
            return state, self.draw(*state), reward.astype(float), ended, False, {}

        def draw(self, row: Any, ball: Any, paddle: Any) -> Any:
            cells = jnp.array([row * _SIDE + ball, (_SIDE - 1) * _SIDE + paddle])
            return jax.nn.one_hot(cells, _SIDE**2).T.reshape(_SIDE, _SIDE, 2)

    return Catch()


def _rejax_on_pixels() -> dict[str, Any]:
    """The same game and layers for rejax, whose actor and critic cannot share theirs."""
    import flax.linen as nn
    from gymnax.environments import environment, spaces
    from rejax.networks import DiscretePolicy, VNetwork

    game = catch()

    class Catch(environment.Environment):
        def reset_env(self, key: Any, params: Any) -> Any:
            return game.reset(key)[1::-1]

        def step_env(self, key: Any, state: Any, action: Any, params: Any) -> Any:
            state, obs, reward, ended, _, info = game.step(key, state, action)
            return obs, state, reward, ended, info

        def action_space(self, params: Any) -> Any:
            return spaces.Discrete(3)

        def observation_space(self, params: Any) -> Any:
            return SimpleNamespace(shape=game.observation_space.shape)

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, images: Any) -> Any:
            maps = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(images))
            x = nn.relu(nn.Dense(128)(maps.reshape(len(maps), -1)))
            return nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))

    class Actor(DiscretePolicy):
        def setup(self) -> None:
            self.features, self.action_logits = Encoder(), nn.Dense(self.action_dim)

    class Critic(nn.Module):
        @nn.compact
        def __call__(self, images: Any) -> Any:
            return VNetwork((), nn.tanh)(Encoder()(images))

    return {"env": Catch(), "networks": {"actor": Actor(3, (), nn.tanh), "critic": Critic()}}


def _rejax(job: str, steps: int, seed: int, seeds: int) -> dict[str, float]:
    num_envs, batch, _ = WORKLOADS[job]
    if job == "sac":
        sizes = {"num_epochs": num_envs, "batch_size": batch, "fill_buffer": 0}
        sizes |= {"buffer_size": _REPLAY_ROWS, "hidden_layer_sizes": (256, 256)}
        kind, task = "SAC", {"env": "Pendulum-v1", "agent_kwargs": {"activation": "relu"}}
    else:
        sizes = {"num_steps": 128, "num_epochs": 4, "num_minibatches": 128 * num_envs // batch}
        sizes |= {"max_grad_norm": 0.5, "agent_kwargs": {"activation": "tanh"}}
        kind, task = "PPO", _rejax_on_pixels() if job == "pixels" else {"env": "CartPole-v1"}
    return timed_rejax(kind, steps, seed, seeds=seeds, num_envs=num_envs, **sizes, **task)


def _upslope(job: str, steps: int, seed: int, seeds: int) -> dict[str, float]:
    import upslope as up
    from upslope.agents.published_sac import PUBLISHED

    num_envs, batch, _ = WORKLOADS[job]
    if job == "sac":
        sizes = {**PUBLISHED, "replay_capacity": _REPLAY_ROWS, "warmup_steps": _WARM_UP}
        agent, env = up.SAC(num_envs=num_envs, rollout_steps=1, **sizes), "Pendulum-v1"
    else:
        agent = up.PPO(num_envs=num_envs, minibatch_size=batch, **_PPO)
        env = catch() if job == "pixels" else "CartPole-v1"
    marks = marked_run(agent, env, steps, seed, seeds=seeds, compiled=True)
    first, *_, last = (mark for mark in marks[seeds - 1 :: seeds] if mark[0] > _WARM_UP)
    return {"value": seeds * (last[0] - first[0]) / (last[1] - first[1])}


def speed(job: str, library: str, seed: int) -> dict[str, float]:
    """Transitions per second, over all seeds."""
    num_envs, _, iterations = WORKLOADS[job]
    seeds, scale = int(os.environ["BENCHMARK_SEEDS"]), float(os.environ["BENCHMARK_SCALE"])
    least, rollout = (_WARM_UP // 2, num_envs) if job == "sac" else (3, 128 * num_envs)
    steps = rollout * max(least, round(iterations * scale / (1 if seeds == 1 else 3)))
    return (_rejax if library == "rejax" else _upslope)(job, steps, seed, seeds)


JOBS = {f"gpu-{job}": partial(speed, job) for job in WORKLOADS}
