"""upslope on Ray: `make bench-ray`, or `python -m benchmarks.speed.on_ray [PART ...]`.

Ray calls outside addresses as it starts, so this runs only under `tests/support/sealed`, once
`--install` has fetched RLlib. The exit code is 1 if a target is missed.
"""

import argparse
import os
import sys
from functools import partial
from statistics import median

from benchmarks.harness import peers
from benchmarks.harness.bounds import judge
from benchmarks.results import median_and_range, record
from benchmarks.speed.compare import race


def scaling(rounds: int) -> bool:
    """Eight actors beside one, on an environment that waits."""
    one, eight = zip(
        *(
            [peers.run("ray-waiting", f"upslope-{n}", seed)["value"] for n in (1, 8)]
            for seed in range(rounds)
        ),
        strict=True,
    )
    ratios = [x / y for x, y in zip(eight, one, strict=True)]
    speeds = f"{median(eight):,.0f}", f"1 actor, {median(one):,.0f}"
    record("ray", "IMPALA at 10 ms a step, 8 actors", *speeds, median_and_range(ratios, 1), rounds)
    return judge("8 actors / 1", ratios, 6)


def beside_rllib(job: str, title: str, target: float, rounds: int) -> bool:
    speed, rival, ratios = race(f"ray-{job}", ["rllib"], rounds)
    record("ray", f"{title}, 2 actors", f"{speed:,.0f}", rival, median_and_range(ratios, 1), rounds)
    return judge("upslope / RLlib", ratios, target)


def memory(_: int) -> bool:
    """Late in a run whose learner is the slower side, over early in it."""
    sizes = peers.run("ray-memory", "upslope", 0)
    record("ray-memory", "IMPALA, 2 actors", f"{sizes['early']:,.0f}", f"{sizes['late']:,.0f}")
    return judge("late / early", [sizes["late"] / sizes["early"]], 1.05, at_most=True)


def cost(_: int) -> bool:
    """What one rollout of 32 steps costs the learner and the network. It has no target."""
    for name in ("impala", "a3c", "ppo"):
        found = peers.run("ray-cost", f"upslope-{name}", 0)
        sizes = f"{found['sent'] / 1e3:.0f} and {found['received'] / 1e3:.0f} kB"
        record("ray-cost", name.upper(), f"{1e3 * found['value']:.1f} ms", sizes)
    return True


def main() -> int:
    """Run the chosen workloads."""
    workloads = {
        "scaling": scaling,
        "memory": memory,
        "cost": cost,
        "impala": partial(beside_rllib, "impala", "IMPALA, Python CartPole", 2),
        "ppo": partial(beside_rllib, "ppo", "PPO, Python CartPole", 2),
        "poles": partial(beside_rllib, "poles", "PPO, 3 agents with a CartPole each", 3),
        "spread": partial(beside_rllib, "spread", "PPO, 3 agents of `simple_spread`", 3),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--install", action="store_true", help="Only install RLlib.")
    arguments = parser.parse_args()
    if arguments.install:
        peers.python_for("rllib")
        return 0
    if not os.environ.get("SEALED_NETWORK"):
        parser.error(f"no network namespace: {os.environ.get('UNSEALED_BECAUSE', 'use make')}")
    verdicts = [workloads[name](arguments.rounds) for name in arguments.workloads]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
