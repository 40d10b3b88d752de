"""SAC with 256-wide layers on Pendulum: dense, and 90% sparse by surgery and by gradual pruning.

The exit code is 1 unless every seed under surgery reaches -200, in a file of a third the size.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import upslope as up
from benchmarks.results import listed, record

ENV, STEPS, SEEDS = "Pendulum-v1", 10_000, 3
PRUNERS = {
    "surgery": [up.Prune(sparsity=0.9)],
    "gradual": [up.Prune(sparsity=0.9, splice=False)],
    "dense": [],
}


def bytes_without_critics(file: Path) -> int:
    """A pruned policy's file holds no critics, so a dense one's must not count."""
    critics = (x for name, x in load_file(file).items() if name.startswith("params/critic"))
    return file.stat().st_size - sum(x.nbytes for x in critics)


def measure(addons: list[up.Prune]) -> tuple[np.ndarray, float, int]:
    """Each seed's return over 200 episodes; the least sparsity; and the largest file's bytes."""
    agent = up.preset("sac", ENV, hidden=(256, 256), learning_rate=1e-3)
    with tempfile.TemporaryDirectory() as out:
        up.train(agent, ENV, steps=STEPS, seeds=SEEDS, addons=addons, out=out, progress=False)
        files = sorted(Path(out).glob("seed-*/policy.safetensors"))
        policies, size = [up.load(x) for x in files], max(map(bytes_without_critics, files))
    returns = np.array([up.evaluate(x, ENV, episodes=200).mean for x in policies])
    return returns, min(x.sparsity for x in policies), size


def main() -> int:
    """Print each pruner's figures."""
    results = {}
    for name, addons in PRUNERS.items():
        returns, sparsity, size = results[name] = measure(addons)
        record("sparse-sac", name, listed(returns), f"{sparsity:.2g}", f"{size / 1e3:.0f} kB")
    returns, sparsity, size = results["surgery"]
    return (
        0 if returns.min() >= -200 and sparsity > 0.899 and 3 * size <= results["dense"][2] else 1
    )


if __name__ == "__main__":
    sys.exit(main())
