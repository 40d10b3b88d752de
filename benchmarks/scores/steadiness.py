"""The README's example over 100 seeds. The exit code is 1 if more than one ends under 475."""

import sys

import numpy as np

import upslope as up
from benchmarks.results import record

SEEDS, SOLVED = 100, 475


def main() -> int:
    """Print how many fall short, and the worst scores."""
    run = up.train("ppo", "CartPole-v1", steps=100_000, seeds=SEEDS, progress=False)
    scores = np.sort([up.evaluate(x, "CartPole-v1", episodes=100).mean for x in run.policies])
    short = int((scores < SOLVED).sum())
    record("steadiness", "PPO, CartPole-v1", SEEDS, short, f"{scores[0]:.0f}")
    return int(short > 1)


if __name__ == "__main__":
    sys.exit(main())
