"""The defaults on tasks in raw units, beside an expert's set-up."""

import statistics
import sys

from benchmarks.harness import peers
from benchmarks.results import median_and_range, record
from benchmarks.tasks import TASKS

SEEDS = range(5)
CONTENDERS = {
    "upslope": "upslope, defaults",
    "sb3-1": "Stable-Baselines3, rescaled by hand, with VecNormalize",
    "upslope-unscaled": "upslope, scaling off",
}


def main() -> int:
    """Print the returns, and fail if the defaults' median is over 2% below the expert's."""
    matched = True
    for library in CONTENDERS:
        peers.python_for(library)
    for task in TASKS:
        print(f"{task}: return after 200,000 steps, median and range of {len(SEEDS)} seeds")
        returns = {}
        for library, title in CONTENDERS.items():
            results = peers.on_a_core_each((task, library, seed) for seed in SEEDS)
            returns[library] = [result["value"] for result in results]
            print(f"  {title}: {median_and_range(returns[library], 0)}", flush=True)
        medians = [f"{statistics.median(x):,.0f}" for x in returns.values()]
        record("raw-units", task, *medians, f"{len(SEEDS)} each", cores=1)
        ours, expert = (statistics.median(returns[name]) for name in ("upslope", "sb3-1"))
        matched &= ours >= expert - 0.02 * abs(expert)
    return 0 if matched else 1


if __name__ == "__main__":
    sys.exit(main())
