"""upslope beside its peers: `python benchmarks/speed.py [A B C ...] [--rounds N]`.

Contenders take turns within each round, and ratios are taken round by round, since a shared
machine's speed drifts. Run nothing else meanwhile. The exit code is 1 if a target is missed.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from functools import partial

import off_policy
import on_policy
import peers

BASELINES = ("sb3-1", "sb3-2", "sbx")

_CARTPOLE_NETS, _CHEETAH_NETS = 2 * (4 * 64 + 64**2) + 3 * 64, 2 * (17 * 64 + 64**2) + 7 * 64
_FIRST_CONVOLUTION = 400 * 256 * 32  # Its input needs no gradient.
_ATARI_NET = _FIRST_CONVOLUTION + 81 * 512 * 64 + 49 * 576 * 64 + 3_136 * 512
PRODUCTS = {
    "A": (1 + 3 * 4) * _CARTPOLE_NETS,
    "B": (1 + 3 * 4) * _CARTPOLE_NETS,
    "C": (1 + 3 * 10) * _CHEETAH_NETS,
    "D": 16 * (1 + 3) * (4 * 64 + 64**2 + 2 * 64),
    "E": 16 * 256**3,
    "J": (1 + 3 * 4) * _ATARI_NET - 4 * _FIRST_CONVOLUTION,
}
"""The multiplications that a transition needs, with a gradient as three passes of a network."""


def spread(values: Sequence[float], digits: int) -> str:
    """The median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def judge(title: str, ratios: Sequence[float], target: float, *, at_most: bool = False) -> bool:
    """Print a ratio beside its target."""
    median = statistics.median(ratios)
    met = median <= target if at_most else median >= target
    bound = f"{'at most' if at_most else 'at least'} {target:.2f}"
    print(f"  {title}: {spread(ratios, 2)}; target {bound}: {'met' if met else 'MISSED'}")
    return met


def throughput(job: str, rivals: Sequence[str], target: float, rounds: int) -> bool:
    """Transitions per second in the steady state."""
    speeds: dict[str, list[float]] = {library: [] for library in ("upslope", *rivals)}
    for seed in range(rounds):
        for library, values in speeds.items():
            values.append(peers.run(job, library, seed)["value"])
    print(f"{job}. Transitions per second")
    for library, values in speeds.items():
        print(f"  {library}: {spread(values, 0)}")
    if job in PRODUCTS:
        limit = peers.run("limit", "upslope", 0)["value"]
        share = 2 * PRODUCTS[job] * statistics.median(speeds["upslope"]) / limit
        print(f"  upslope's share of the limit of {limit / 1e9:.0f} GFLOP/s: {share:.0%}")
    best = max(rivals, key=lambda library: statistics.median(speeds[library]))
    ratios = [ours / theirs for ours, theirs in zip(speeds["upslope"], speeds[best], strict=True)]
    return judge(f"upslope / {best}", ratios, target)


def time_to_solve(job: str, goal: float, share: float, warm_share: float, rounds: int) -> bool:
    """Seconds from the start of the process to an evaluation that reaches `goal`."""
    ours = {"upslope, empty cache": share, "upslope, second run": warm_share}
    tuned = [f"{library}, our preset" for library in BASELINES]
    seconds: dict[str, list[float]] = {name: [] for name in (*ours, *BASELINES, *tuned)}
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, values in seconds.items():
                settings = {"BENCHMARK_SETTINGS": "preset" if name in tuned else "zoo"}
                library = name.partition(",")[0]
                result = peers.run(job, library, seed, UPSLOPE_CACHE_DIR=cache, **settings)
                values.append(result["value"] if result["return"] >= goal else math.inf)
    print(f"{job}. Seconds to a trained policy")
    for library, values in seconds.items():
        print(f"  {library}: {spread(values, 1)}")
    best = min(BASELINES, key=lambda library: statistics.median(seconds[library]))
    verdicts = [
        judge(
            f"{name} / {best}",
            [
                mine / theirs if math.isfinite(mine) else math.inf
                for mine, theirs in zip(seconds[name], seconds[best], strict=True)
            ],
            target,
            at_most=True,
        )
        for name, target in ours.items()
    ]
    return all(verdicts)


def capacity(rounds: int) -> bool:
    """The cost of workload D's step with a full replay of a million rows, over that with 10,000."""
    print("Cost of a step against the capacity of replay")
    verdicts = []
    for job in ("uniform", "prioritized"):
        ratios = [peers.run(job, "upslope", seed)["value"] for seed in range(rounds)]
        verdicts.append(judge(f"{job}, 1,000,000 rows / 10,000", ratios, 1.3, at_most=True))
    return all(verdicts)


def own_ratio(job: str, title: str, target: float, rounds: int, *, at_most: bool) -> bool:
    """A ratio between two ways of running upslope, both taken in one process."""
    print(f"{job}.")
    ratios = [peers.run(job, "upslope", seed)["value"] for seed in range(rounds)]
    return judge(title, ratios, target, at_most=at_most)


def flatness(rounds: int) -> bool:
    """Neither a step nor compiling takes longer in a longer run."""

    def compiling(job: str, seed: int) -> float:
        return peers.run(job, "upslope", seed, UPSLOPE_CACHE_DIR="off")["value"]

    steady = own_ratio("K", "time per step, last tenth / first", 1.1, rounds, at_most=True)
    ratios = [compiling("compile-long", x) / compiling("compile-short", x) for x in range(rounds)]
    return judge("compile time, long loops / short", ratios, 1.25, at_most=True) and steady


def memory() -> bool:
    """Peak memory of a run, and of one ten times longer."""
    print("Peak memory, MB")
    verdicts = []
    for job, steps in (("A", 1_000_000), ("B", 200_000)):
        short, long = (
            peers.run(job, "upslope", 0, BENCHMARK_STEPS=str(n), UPSLOPE_CACHE_DIR="off")[
                "megabytes"
            ]
            for n in (steps, 10 * steps)
        )
        title = f"{job}: {long:.0f} at {10 * steps:,} steps / {short:.0f} at {steps:,}"
        verdicts.append(judge(title, [long / short], 1.05, at_most=True))
    return all(verdicts)


def main() -> int:
    """Run the chosen workloads."""
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = {
        "A": partial(throughput, "A", ["rejax"], 1.2),
        "B": partial(throughput, "B", BASELINES, 2.5),
        "C": partial(throughput, "C", BASELINES, 1.5),
        "D": partial(throughput, "D", ["rejax", *BASELINES], 10),
        "bunched": partial(throughput, "bunched", BASELINES, 1),
        "E": partial(throughput, "E", ["rejax", *BASELINES], 1.25),
        "F": partial(time_to_solve, "F", on_policy.SOLVED, 1, 1 / 3),
        "G": partial(time_to_solve, "G", off_policy.SOLVED, 1 / 3, 1 / 6),
        "H": partial(own_ratio, "H", "ten seeds / ten solo runs", 0.65, at_most=True),
        "I": partial(own_ratio, "I", "speed on two cores / one", 1.6, at_most=False),
        "J": partial(throughput, "J", BASELINES[:2], 1),
        "K": flatness,
        "TRPO": partial(throughput, "TRPO", BASELINES[:2], 2.5),
        "capacity": capacity,
        "memory": lambda _: memory(),
    }
    names = ", ".join(workloads)
    parser.add_argument("workloads", nargs="*", default=list(workloads), help=f"some of {names}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in workloads]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {names}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    verdicts = [workloads[name](arguments.rounds) for name in arguments.workloads]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
