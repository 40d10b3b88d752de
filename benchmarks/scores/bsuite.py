"""A2C under bsuite's protocol, with and without an RNN: 10,000 episodes, one environment a run."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import upslope as up
from benchmarks.results import record
from upslope.envs.bsuite import MEMORY_LENGTHS, catch_score, memory_score

EPISODES = 10_000
CATCH_RUNS = 20


def history(env: str, memory: str | None, seed: int, length: int | None = None) -> list[Any]:
    """One run. Whole windows of 32 steps may add a few episodes to the 10,000."""
    warnings.simplefilter("ignore", up.UpslopeWarning)  # Many runs are expected to learn nothing.
    steps = EPISODES * (length + 1 if length else 9)
    agent, kwargs = up.preset("a2c", env, memory=memory), {"length": length} if length else None
    return up.train(agent, env, steps=steps, seed=seed, env_kwargs=kwargs, progress=False).history


def main() -> int:
    """Print the scores, and fail if the recurrent agent's miss their targets."""
    scores = {}
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for memory in ("lstm", None):
            catches = [pool.submit(history, "Catch-v0", memory, n) for n in range(CATCH_RUNS)]
            chains = {
                n: pool.submit(history, "MemoryChain-v0", memory, 0, n) for n in MEMORY_LENGTHS
            }
            catch = catch_score(row for run in catches for row in run.result())
            recall = memory_score(run.result() for run in chains.values())
            passed = [n for n, run in chains.items() if memory_score([run.result()])]
            print(f"Lengths recalled: {passed}")
            title = "A2C with an LSTM" if memory else "A2C without an RNN"
            record("bsuite", title, f"{catch:.3f}", f"{recall:.3f}")
            scores[memory] = catch, recall
    return 0 if scores["lstm"][0] >= 0.8 and scores["lstm"][1] >= 0.6 else 1


if __name__ == "__main__":
    sys.exit(main())
