"""PPO, SAC and pixels on an accelerator, over one seed and many, beside rejax.

Both libraries come from the running environment. On a CPU the sizes are small, to try the script,
and nothing is recorded.
"""

import argparse
import os
import subprocess
import sys
from statistics import median

from benchmarks.harness import peers
from benchmarks.results import median_and_range, record

ROWS = {
    "ppo": ("PPO, CartPole, 16 environments", (1, 64)),
    "wide-ppo": ("PPO, CartPole, 2,048 environments", (1,)),
    "sac": ("SAC, Pendulum", (1, 64)),
    "pixels": ("PPO, Catch from pixels", (1, 64)),
}
LIBRARIES = "upslope", "rejax"


def device() -> str:
    """Asked in another process, so that this one holds none of the device's memory."""
    code = "import jax; print(f'{jax.devices()[0].device_kind}, with jax {jax.__version__}')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=1)
    arguments, on = parser.parse_args(), device()
    is_trial = on.startswith("cpu")
    os.environ |= {"BENCHMARK_PEERS": "installed", "BENCHMARK_SCALE": "0" if is_trial else "1"}
    for job in arguments.workloads:
        title, counts = ROWS[job]
        for seeds in (min(x, 2) if is_trial else x for x in counts):
            rounds = [
                [
                    peers.run(f"gpu-{job}", library, seed, BENCHMARK_SEEDS=str(seeds))["value"]
                    for library in LIBRARIES
                ]
                for seed in range(arguments.rounds)
            ]
            speeds = (f"{median(x):,.0f}" for x in zip(*rounds, strict=True))
            ratio = median_and_range([ours / theirs for ours, theirs in rounds], 2)
            cells = title, seeds, *speeds, ratio, arguments.rounds
            if is_trial:
                print(*cells, sep=" | ", flush=True)
            else:
                record("gpu", *cells, on=f"one {on}")


if __name__ == "__main__":
    main()
