"""Final policies on CartPole over many seeds. The exit code is 1 if a row has two failures."""

import sys
from functools import partial

import numpy as np

import upslope as up
from benchmarks.harness.parts import run_parts
from benchmarks.results import record

SOLVED = 475
AGENTS = {
    "ppo": ("PPO's preset", "ppo", 100_000, 100),
    "dqn": ("DQN's defaults", up.DQN(), 50_000, 20),
    "a2c-lstm": ("A2C's defaults with an LSTM", up.A2C(memory="lstm"), 500_000, 20),
    "ppo-lstm": ("PPO's defaults with an LSTM", up.PPO(memory="lstm"), 100_000, 20),
}


def is_steady(name: str) -> bool:
    title, agent, steps, seeds = AGENTS[name]
    run = up.train(agent, "CartPole-v1", steps=steps, seeds=seeds, progress=False)
    scores = np.sort([up.evaluate(x, "CartPole-v1", episodes=100).mean for x in run.policies])
    short = int((scores < SOLVED).sum())
    record("steadiness", title, f"{steps:,}", seeds, short, f"{scores[0]:.0f}")
    return short <= 1


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, {name: partial(is_steady, name) for name in AGENTS}))
