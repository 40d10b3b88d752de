"""Workloads in which upslope is compared with itself, and the machine's limit."""

import itertools
import time
from functools import partial
from typing import Any

import gymnasium as gym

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
    """The speed with `env_workers` left to choose, over that with none."""
    one, two = (
        timed_run(cartpole_ppo(), Busy, 4 * ROLLOUT, seed, env_workers=x)["value"]
        for x in (0, None)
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
    "limit": product_limit,
}
