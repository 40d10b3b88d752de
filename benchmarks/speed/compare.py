"""upslope beside its peers: `python -m benchmarks.speed.compare [WORKLOAD ...] [--rounds N]`.

Contenders take turns within each round, and ratios are taken round by round, since a shared
machine's speed drifts. Run nothing else meanwhile. The exit code is 1 if a target is missed.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from statistics import median

from benchmarks.harness import peers
from benchmarks.harness.bounds import judge
from benchmarks.results import median_and_range, record
from benchmarks.speed import off_policy, on_policy

SB3 = "sb3-1", "sb3-2"
BASELINES = *SB3, "sbx"
THROUGHPUTS = {
    "ppo-compiled": ("PPO, compiled CartPole", ["rejax"], 2),
    "ppo-python": ("PPO, Python CartPole", BASELINES, 4),
    "ppo-mujoco": ("PPO, HalfCheetah", BASELINES, 4.5),
    "ppo-atari": ("PPO, Pong", SB3, 1.7),
    "trpo-python": ("TRPO, Python CartPole", SB3, 2.5),
    "dqn-compiled": ("DQN, compiled CartPole", ["rejax"], 12),
    "dqn-python": ("DQN, Python CartPole", BASELINES, 1),
    "sac-compiled": ("SAC, compiled Pendulum", ["rejax"], 1.1),
    "sac-bfloat16": ("SAC, compiled Pendulum, upslope in bfloat16", ["rejax"], 1.5),
}
"""Each workload's title, its peers, and the least ratio to the fastest of them."""

_CARTPOLE_NETS, _CHEETAH_NETS = 2 * (4 * 64 + 64**2) + 3 * 64, 2 * (17 * 64 + 64**2) + 7 * 64
_FIRST_CONVOLUTION = 400 * 256 * 32  # Its input needs no gradient.
_ATARI_NET = _FIRST_CONVOLUTION + 81 * 512 * 64 + 49 * 576 * 64 + 3_136 * 512
PRODUCTS = {
    "ppo-compiled": (1 + 3 * 4) * _CARTPOLE_NETS,
    "ppo-python": (1 + 3 * 4) * _CARTPOLE_NETS,
    "ppo-mujoco": (1 + 3 * 10) * _CHEETAH_NETS,
    "ppo-atari": (1 + 3 * 4) * _ATARI_NET - 4 * _FIRST_CONVOLUTION,
    "dqn-compiled": 16 * (1 + 3) * (4 * 64 + 64**2 + 2 * 64),
    "sac-compiled": 16 * 256**3,
}
"""The multiplications that a transition needs, with a gradient as three passes of a network."""


def race(job: str, rivals: Sequence[str], rounds: int) -> tuple[float, str, list[float]]:
    """Transitions per second of upslope, the fastest rival with its own, and each round's ratio."""
    speeds: dict[str, list[float]] = {library: [] for library in ("upslope", *rivals)}
    for seed in range(rounds):
        for library, values in speeds.items():
            values.append(peers.run(job, library, seed)["value"])
    print(f"{job}: transitions per second")
    for library, values in speeds.items():
        print(f"  {library}: {median_and_range(values, 0)}")
    best = max(rivals, key=lambda library: median(speeds[library]))
    ratios = [ours / theirs for ours, theirs in zip(speeds["upslope"], speeds[best], strict=True)]
    return median(speeds["upslope"]), f"{peers.TITLES[best]}, {median(speeds[best]):,.0f}", ratios


def throughput(job: str, rounds: int) -> bool:
    """Transitions per second in the steady state."""
    title, rivals, target = THROUGHPUTS[job]
    speed, rival, ratios = race(job, rivals, rounds)
    share = ""
    if job in PRODUCTS:
        share = f"{2 * PRODUCTS[job] * speed / peers.run('limit', 'upslope', 0)['value']:.0%}"
    if job.startswith("trpo"):
        rival = rival.replace("SB3", "sb3-contrib")
    record("throughput", title, f"{speed:,.0f}", share, rival, median_and_range(ratios, 2), rounds)
    return judge("upslope / the fastest peer", ratios, target)


def time_to_solve(job: str, title: str, goal: float, targets: Sequence[float], rounds: int) -> bool:
    """Seconds from the start of the process to an evaluation that reaches `goal`."""
    ours = "upslope, empty cache", "upslope, second run"
    tuned = [f"{library}, our preset" for library in BASELINES]
    seconds: dict[str, list[float]] = {name: [] for name in (*ours, *BASELINES, *tuned)}
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, values in seconds.items():
                settings = {"BENCHMARK_SETTINGS": "preset" if name in tuned else "zoo"}
                library = name.partition(",")[0]
                result = peers.run(job, library, seed, UPSLOPE_CACHE_DIR=cache, **settings)
                values.append(result["value"] if result["return"] >= goal else math.inf)
    best = min((seconds[library] for library in BASELINES), key=median)
    ratios = [
        [x / y if math.isfinite(x) else math.inf for x, y in zip(seconds[name], best, strict=True)]
        for name in ours
    ]
    columns = ours[:1], ours[1:], SB3, ["sbx"], tuned[:2], tuned[2:]
    times = [f"{min(median(seconds[name]) for name in names):.1f}" for names in columns]
    record("time-to-solve", title, *times, *(median_and_range(x, 2) for x in ratios), rounds)
    verdicts = [judge(*x, at_most=True) for x in zip(ours, ratios, targets, strict=True)]
    return all(verdicts)


def short_run(rounds: int) -> bool:
    """A whole process, from its start to the end of 30,000 steps."""
    seconds: dict[str, list[float]] = {name: [] for name in ("empty", "second", *SB3)}
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, values in seconds.items():
                library = name if name in SB3 else "upslope"
                values.append(
                    peers.run("short-run", library, seed, UPSLOPE_CACHE_DIR=cache)["value"]
                )
    best, verdicts = min((seconds[x] for x in SB3), key=median), []
    for name, title, target in (("empty", "Empty cache", 2.3), ("second", "Second run", 4.5)):
        ratios = [theirs / ours for ours, theirs in zip(seconds[name], best, strict=True)]
        times = (f"{median(x):.1f}" for x in (seconds[name], best))
        record("short-run", title, *times, median_and_range(ratios, 2), rounds)
        verdicts.append(judge(title, ratios, target))
    return all(verdicts)


def keys(rounds: int) -> bool:
    """A Dict observation of 200 numbers, as 200 keys and as one."""
    pairs = [
        [peers.run(x, "upslope", seed, UPSLOPE_CACHE_DIR="off") for x in ("many-keys", "one-key")]
        for seed in range(rounds)
    ]
    ratios = {x: [many[x] / one[x] for many, one in pairs] for x in ("compiling", "acting")}
    for name, title in (("compiling", "Compile time"), ("acting", "Time of `policy.act`")):
        shown = median_and_range(ratios[name], 2)
        record("growth", f"{title}, 200 numbers as 200 keys / as one", shown, rounds)
    return judge("compile time", ratios["compiling"], 2, at_most=True)


def own_ratio(job: str, title: str, target: float, rounds: int, *, at_most: bool = True) -> bool:
    """A ratio between two ways of running upslope, both taken in one process."""
    ratios = [peers.run(job, "upslope", seed)["value"] for seed in range(rounds)]
    record("growth", title, median_and_range(ratios, 2), rounds)
    return judge(job, ratios, target, at_most=at_most)


def capacity(rounds: int) -> bool:
    """The cost of a DQN step with a full replay buffer of a million rows, over that with 10,000."""
    title = "Time per DQN step, 1,000,000 {} replay rows / 10,000"
    verdicts = [own_ratio(x, title.format(x), 1.3, rounds) for x in ("uniform", "prioritized")]
    return all(verdicts)


def long_runs(rounds: int) -> bool:
    """Neither a step nor compiling takes longer in a longer run."""

    def compiling(job: str, seed: int) -> float:
        return peers.run(job, "upslope", seed, UPSLOPE_CACHE_DIR="off")["value"]

    title = "Time per step, last tenth of 10 million steps / first tenth"
    steady = own_ratio("slowdown", title, 1.1, rounds)
    ratios = [compiling("compile-long", x) / compiling("compile-short", x) for x in range(rounds)]
    title = "Compile time, 10 × the epochs and rollout steps and 1,000 × the iterations / 1 ×"
    record("growth", title, median_and_range(ratios, 2), rounds)
    return judge("compile time", ratios, 1.25, at_most=True) and steady


def memory(_: int) -> bool:
    """Peak memory of a run, and of one ten times longer."""
    verdicts = []
    for job, steps in (("ppo-compiled", 1_000_000), ("ppo-python", 200_000)):
        short, long = (
            peers.run(job, "upslope", 0, BENCHMARK_STEPS=str(n), UPSLOPE_CACHE_DIR="off")
            for n in (steps, 10 * steps)
        )
        sizes = short["megabytes"], long["megabytes"]
        record("run-memory", THROUGHPUTS[job][0], *(f"{x:.0f}" for x in sizes))
        verdicts.append(judge(job, [sizes[1] / sizes[0]], 1.05, at_most=True))
    return all(verdicts)


WORKLOADS = {
    **{job: partial(throughput, job) for job in THROUGHPUTS},
    "solve-cartpole": partial(
        time_to_solve, "solve-cartpole", "PPO, CartPole to 475", on_policy.SOLVED, (0.8, 0.33)
    ),
    "solve-pendulum": partial(
        time_to_solve, "solve-pendulum", "SAC, Pendulum to -200", off_policy.SOLVED, (1 / 3, 1 / 6)
    ),
    "short-run": short_run,
    "acting": partial(own_ratio, "acting", "Time of `policy.act` / the network in plain NumPy", 3),
    "keys": keys,
    "seeds": partial(own_ratio, "seeds", "Time, ten seeds in one call / ten calls", 0.65),
    "workers": partial(
        own_ratio, "workers", "Speed at 1 ms a step, two cores / one", 1.6, at_most=False
    ),
    "long-runs": long_runs,
    "capacity": capacity,
    "memory": memory,
}


def main() -> int:
    parser, names = argparse.ArgumentParser(description=__doc__), ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"some of {names}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {names}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    verdicts = [WORKLOADS[name](arguments.rounds) for name in arguments.workloads]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
