"""Workloads in which upslope is compared with itself, and the machine's limit."""

import itertools
import time
import timeit
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness.timing import marked_run, timed_run
from benchmarks.speed.on_policy import CARTPOLE, ROLLOUT, cartpole_ppo


def seeds_cost(_: str, seed: int) -> dict[str, float]:
    """The time of ten seeds in one call over that of ten calls, once compiled."""
    import upslope as up

    def seconds(steps: int, first: int, seeds: int) -> float:
        started = time.perf_counter()
        up.train(cartpole_ppo(), CARTPOLE, steps=steps, seed=first, seeds=seeds, progress=False)
        return time.perf_counter() - started

    seconds(ROLLOUT, seed, 1)
    together = seconds(100 * ROLLOUT, seed, 10)
    return {"value": together / sum(seconds(100 * ROLLOUT, seed + i, 1) for i in range(10))}


class Busy(gym.Wrapper[Any, Any, Any, Any]):
    """CartPole that computes for a millisecond of its own processor time at each step."""

    def __init__(self) -> None:
        super().__init__(gym.make(CARTPOLE))

    def step(self, action: Any) -> Any:
        """Spin, and then step."""
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def workers_gain(_: str, seed: int) -> dict[str, float]:
    """The speed with two `env_workers`, over that with none."""
    one, two = (
        timed_run(cartpole_ppo(), Busy, 4 * ROLLOUT, seed, env_workers=x)["value"] for x in (0, 2)
    )
    return {"value": two / one}


def slowdown(_: str, seed: int) -> dict[str, float]:
    """The time per step in the last tenth of 10 million steps, over that in the first."""
    marks = marked_run(cartpole_ppo(), CARTPOLE, 5_000 * ROLLOUT, seed)
    paces = [(t1 - t0) / (n1 - n0) for (n0, t0), (n1, t1) in itertools.pairwise(marks)]
    tenth = len(paces) // 10
    return {"value": sum(paces[-tenth:]) / sum(paces[:tenth])}


def compile_seconds(_: str, seed: int, *, long: bool) -> dict[str, float]:
    """`long` has ten times the epochs and rollout steps, and 1,000 times the iterations."""
    import upslope as up

    agent = cartpole_ppo(epochs=40, rollout_steps=1_280) if long else cartpole_ppo()
    steps = 10_000 * ROLLOUT if long else ROLLOUT
    run = up.train(agent, CARTPOLE, steps=steps, seed=seed, callback=bool, progress=False)
    return {"value": run.history[0]["time/compile_seconds"]}


def _seconds_per_call(function: Any, argument: Any) -> float:
    function(argument)
    return min(timeit.repeat(lambda: function(argument), number=500, repeat=5)) / 500


def acting_cost(_: str, seed: int) -> dict[str, float]:
    """The time of `policy.act` over that of a network of the same sizes in NumPy."""
    import upslope as up

    policy = up.train(cartpole_ppo(), CARTPOLE, steps=ROLLOUT, seed=seed, progress=False).policy
    draw = np.random.default_rng(seed)
    shapes = (4,), (4,), (4, 64), (64,), (64, 64), (64,), (64, 2), (2,)
    mean, scale, w1, b1, w2, b2, w3, b3 = (draw.random(x, np.float32) for x in shapes)

    def plain(obs: Any) -> Any:
        hidden = np.tanh(np.clip((obs - mean) / scale, -10, 10) @ w1 + b1)
        return (np.tanh(hidden @ w2 + b2) @ w3 + b3).argmax()

    ours, theirs = (_seconds_per_call(x, np.zeros(4, np.float32)) for x in (policy.act, plain))
    return {"value": ours / theirs, "microseconds": 1e6 * ours}


class Readings(gym.Env[Any, Any]):
    """200 random numbers, divided among some keys."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, keys: int) -> None:
        part = gym.spaces.Box(0, 1, (200 // keys,))
        self.observation_space = gym.spaces.Dict({str(i): part for i in range(keys)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        keys = self.observation_space.spaces
        values = self.np_random.random(200, np.float32).reshape(len(keys), -1)
        return dict(zip(keys, values, strict=True)), float(action), values[0, 0] < 0.1, False, {}


def key_costs(_: str, seed: int, *, keys: int) -> dict[str, float]:
    """The seconds of compiling PPO, and of one `policy.act`."""
    import upslope as up

    run = up.train("ppo", partial(Readings, keys), steps=1, seed=seed, progress=False)
    acting = _seconds_per_call(run.policy.act, Readings(keys).reset(seed=0)[0])
    return {"compiling": run.history[0]["time/compile_seconds"], "acting": acting}


def product_limit(*_: Any) -> dict[str, float]:
    """The most operations per second that XLA makes in products of large matrices, on all cores."""
    import jax
    import jax.numpy as jnp

    side, times = 1_024, []
    matrix, product = jnp.ones((side, side)), jax.jit(jnp.matmul)
    for _ in range(40):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - started)
    return {"value": 2 * side**3 / min(times)}


JOBS = {
    "seeds": seeds_cost,
    "workers": workers_gain,
    "slowdown": slowdown,
    "compile-short": partial(compile_seconds, long=False),
    "compile-long": partial(compile_seconds, long=True),
    "acting": acting_cost,
    "one-key": partial(key_costs, keys=1),
    "many-keys": partial(key_costs, keys=200),
    "limit": product_limit,
}
