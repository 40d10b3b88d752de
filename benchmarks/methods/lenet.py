"""LeNet-300-100 at 50 times compression: `python -m benchmarks.methods.lenet [FOLDER]`.

FOLDER holds the four IDX files of Fashion-MNIST (Xiao et al. 2017), gzipped or not. The default is
where Debian's dataset-fashion-mnist puts them. The exit code is 1 if a check fails.
"""

import argparse
import gzip
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.results import record
from upslope import rules

SIZES = 784, 300, 100, 10
DENSE_STEPS, PRUNING_STEPS, BATCH = 10_000, 20_000, 64
SPARSITY = 0.9816  # With the 410 biases, this leaves one parameter in 50.
TIMES = {"stop_updates": 14_000, "period_updates": 100}
PRUNERS: dict[str, dict[str, Any] | None] = {
    "dense": None,
    "surgery": {"sparsity": SPARSITY, "ramp_updates": 0},
    "surgery without splicing": {"sparsity": SPARSITY, "ramp_updates": 0, "splice": False},
    "gradual": {"sparsity": SPARSITY, "ramp_updates": 10_000, "splice": False},
    "surgery by threshold": {"deviations": 4.5},
}


def read_idx(folder: Path, name: str) -> np.ndarray:
    """One file of unsigned bytes."""
    found = [x for x in (folder / name, folder / f"{name}.gz") if x.is_file()]
    if not found:
        sys.exit(f"{folder} has no {name}. Install dataset-fashion-mnist, or name another folder.")
    data = found[0].read_bytes()
    data = gzip.decompress(data) if found[0].suffix == ".gz" else data
    shape = np.frombuffer(data, ">u4", data[3], 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def read_set(folder: Path, part: str) -> tuple[jax.Array, jax.Array]:
    """Flat images from 0 to 1, and their labels."""
    images = read_idx(folder, f"{part}-images-idx3-ubyte").reshape(-1, SIZES[0])
    return jnp.float32(images) / 255, jnp.int32(read_idx(folder, f"{part}-labels-idx1-ubyte"))


def logits(params: Any, x: jax.Array) -> jax.Array:
    """The network."""
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["weight"] + layer["bias"])
    return x @ params[-1]["weight"] + params[-1]["bias"]


def trainer(steps: int, rate: float, pruning: dict[str, Any] | None) -> Any:
    """A compiled function from weights, data and a key to new weights and the last metrics."""
    rule = rules.descend(
        optax.chain(
            optax.add_decayed_weights(1e-4),
            optax.sgd(optax.cosine_decay_schedule(rate, steps, 0.01), momentum=0.9),
        )
    )
    rule = rules.pruned(rule, **TIMES, **pruning) if pruning else rule

    def train(params: Any, data: Any, key: jax.Array) -> Any:
        def step(carry: Any, rows: jax.Array) -> Any:
            def losses(params: Any) -> dict[str, jax.Array]:
                scores = logits(params, data[0][rows])
                errors = optax.softmax_cross_entropy_with_integer_labels(scores, data[1][rows])
                return {"error": errors.mean()}

            *carry, report = rule.step(rules.Objective(losses), *carry)
            return carry, report.metrics.get("splices", 0.0)

        batches = jax.random.randint(key, (steps, BATCH), 0, len(data[1]))
        (params, _), splices = jax.lax.scan(step, [params, rule.init(params)], batches)
        return params, splices[-1]

    return jax.jit(train)


def main() -> int:
    """Train each pruner on from the same dense networks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    data, test = (read_set(arguments.folder, part) for part in ("train", "t10k"))
    start = trainer(DENSE_STEPS, 0.03, None)
    programs = {name: trainer(PRUNING_STEPS, 0.02, x) for name, x in PRUNERS.items()}
    programs["one-shot"] = trainer(1, 0.0, PRUNERS["surgery without splicing"])
    results: dict[str, list[Any]] = {name: [] for name in programs}
    for seed in range(arguments.seeds):
        first, second, *keys = jax.random.split(jax.random.key(seed), 5)
        draw = jax.nn.initializers.he_normal()
        params = [
            {"weight": draw(key, shape), "bias": jnp.zeros(shape[1])}
            for key, shape in zip(keys, pairwise(SIZES), strict=True)
        ]
        dense, _ = start(params, data, first)
        for name, program in programs.items():
            params, splices = program(dense, data, second)
            flat = np.concatenate([x.ravel() for x in jax.tree.leaves(params)])
            accuracy = 100 * float((logits(params, test[0]).argmax(1) == test[1]).mean())
            results[name].append((accuracy, flat.size / np.count_nonzero(flat), float(splices)))
            print(f"seed {seed}, {name}: {accuracy:.2f}%", flush=True)
    means = {name: np.mean(rows, axis=0) for name, rows in results.items()}
    for name, (accuracy, compression, splices) in means.items():
        print(f"{name:26}{accuracy:6.2f}% {compression:6.1f} times {splices:10,.0f} splices")
        if arguments.seeds == parser.get_default("seeds"):
            record("lenet", name, f"{accuracy:.1f}%", f"{compression:.1f}", f"{splices:,.0f}")
    accuracy, compression, splices = means["surgery"]
    is_close, is_ahead = accuracy >= means["dense"][0] - 3, accuracy > means["one-shot"][0] + 20
    return 0 if is_close and is_ahead and compression >= 50 and splices else 1


if __name__ == "__main__":
    sys.exit(main())
