"""Fast simulators, through their adapters: `make bench-simulators`.

Playground may fetch assets, so this runs under `tests/support/sealed`.
"""

import sys
from statistics import median
from unittest import mock

import upslope as up
from benchmarks.harness.bounds import judge
from benchmarks.harness.parts import run_parts
from benchmarks.harness.timing import timed_run
from benchmarks.results import listed, median_and_range, record
from upslope.envs import jax_vector

ROUNDS, BALANCE = 3, "playground/CartpoleBalance"


def balance() -> bool:
    run = up.train("auto", BALANCE, steps=2_000_000, seeds=3, progress=False)
    returns = [up.evaluate(policy, BALANCE).mean for policy in run.policies]
    random = up.check(BALANCE, steps=3_000).random_return
    title = "Return on Playground's CartpoleBalance after 2,000,000 steps, by seed"
    record("simulators", title, listed(returns), f"Random play, {random:.0f}", "")
    return median(returns) >= 900


def compared(title: str, pairs: list[tuple[float, float]], rival: str) -> bool:
    ours, theirs = (f"{median(x):,.0f}" for x in zip(*pairs, strict=True))
    ratios = [x / y for x, y in pairs]
    record("simulators", title, ours, f"{rival}, {theirs}", median_and_range(ratios, 2))
    return judge(title, ratios, 1)


def envpool() -> bool:
    def speed(env: str, seed: int) -> float:
        return timed_run(up.PPO(num_envs=16), env, 60_000, seed)["value"]

    pairs = [
        (speed("envpool/HalfCheetah-v5", x), speed("HalfCheetah-v5", x)) for x in range(ROUNDS)
    ]
    return compared("Steps per second, PPO on EnvPool's HalfCheetah", pairs, "Gymnasium's")


def resets() -> bool:
    def speed(seed: int) -> float:
        return timed_run(up.PPO(num_envs=16), BALANCE, 200_000, seed, compiled=True)["value"]

    def eagerly(seed: int) -> float:
        with mock.patch.object(jax_vector, "_MOST_CHEAP_VALUES", float("inf")):
            return speed(seed)

    pairs = [(speed(seed), eagerly(seed)) for seed in range(ROUNDS)]
    return compared("Steps per second, PPO on CartpoleBalance", pairs, "A reset at every step")


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, {part.__name__: part for part in (balance, envpool, resets)}))
