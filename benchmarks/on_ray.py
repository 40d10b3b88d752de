"""upslope on Ray: `make bench-ray`, or sealed, `python benchmarks/on_ray.py [scaling memory ...]`.

Ray calls outside addresses as it starts, so this runs only under `tests/support/sealed`, once
`--install` has fetched RLlib. The exit code is 1 if a target is missed.
"""

import argparse
import os
import sys

import peers
from speed import judge, spread, throughput


def scaling(rounds: int) -> bool:
    """Eight actors beside one, on an environment that waits."""
    one, eight = zip(
        *(
            [peers.run("ray-waiting", f"upslope-{n}", seed)["value"] for n in (1, 8)]
            for seed in range(rounds)
        ),
        strict=True,
    )
    print(f"Transitions per second at 10 ms a step\n  1 actor: {spread(one, 0)}")
    print(f"  8 actors: {spread(eight, 0)}")
    return judge("8 actors / 1", [x / y for x, y in zip(eight, one, strict=True)], 6)


def memory(_: int) -> bool:
    """Late in a run whose learner is the slower side, over early in it."""
    sizes = peers.run("ray-memory", "upslope", 0)
    print("Memory of the driver, Ray and the actors, MB")
    title = f"{sizes['late']:.0f} in the last tenth / {sizes['early']:.0f} in the second"
    return judge(title, [sizes["late"] / sizes["early"]], 1.05, at_most=True)


def cost(_: int) -> bool:
    """What one rollout of 32 steps costs the learner and the network. It has no target."""
    print("Cost of one actor's rollout")
    for name in ("impala", "a3c", "ppo"):
        found = peers.run("ray-cost", f"upslope-{name}", 0)
        sizes = f"{found['sent'] / 1e3:.0f} kB out, {found['received'] / 1e3:.0f} kB back"
        print(f"  {name}: {1e3 * found['value']:.2f} ms of the learner, {sizes}")
    return True


def main() -> int:
    """Run the chosen workloads."""
    workloads = {
        "scaling": scaling,
        "memory": memory,
        "cost": cost,
        "impala": lambda rounds: throughput("ray-impala", ["rllib"], 2, rounds),
        "ppo": lambda rounds: throughput("ray-ppo", ["rllib"], 2, rounds),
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
