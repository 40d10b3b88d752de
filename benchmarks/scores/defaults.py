"""The defaults beside Stable-Baselines3's.

It records a row for each agent and task whose names hold every word. The exit code is 1 if PPO or
"auto" is behind on two tasks, or slower on any.
"""

import argparse
import sys
from collections import Counter

import numpy as np

from benchmarks.harness import peers
from benchmarks.results import record
from benchmarks.scores import unseen

LIBRARIES = "upslope", "sb3-1"
SEEDS = {"ppo": 10, "dqn": 3, "sac": 3}
"""The two PPOs are close on many tasks, where three seeds cannot rank them."""
TITLES = {"ppo": "PPO", "dqn": "auto, DQN", "sac": "auto, SAC"}
MARGIN = 0.05
"""Two scores are level within this share of the way from random play to the better one, and where
neither is better than random play."""


def trained(agent: str, task: str) -> np.ndarray:
    """Returns and seconds, by library and seed."""
    job = f"{agent} on {task}"
    runs = [(job, library, seed) for seed in range(SEEDS[agent]) for library in LIBRARIES]
    results = [(x["value"], x["seconds"]) for x in peers.on_a_core_each(runs)]
    return np.reshape(results, (-1, len(LIBRARIES), 2)).T


def compare(agent: str, task: str) -> tuple[bool, bool]:
    """Record a row, and say whether upslope is behind, and whether it is slower."""
    env = unseen.TASKS[task]()
    env.action_space.seed(0)
    floor = unseen.mean_return(env, lambda *_: env.action_space.sample())
    returns, seconds = trained(agent, task)
    (ours, theirs), times = returns.mean(axis=1), seconds.mean(axis=1)
    gain = max(ours, theirs) - floor
    is_level = gain <= 0 or abs(ours - theirs) <= MARGIN * gain
    verdict = "level" if is_level else "ahead" if ours > theirs else "behind"
    scores = (f"{figure(x.mean())} ({figure(x.min())} to {figure(x.max())})" for x in returns)
    cells = task, TITLES[agent], figure(floor), *scores, verdict
    record("defaults", *cells, cores=1)
    return verdict == "behind", times[0] >= times[1]


def figure(value: float) -> str:
    """A return, to about three digits."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 3}f}"


def main() -> int:
    """Run the chosen rows."""
    parser, names = argparse.ArgumentParser(description=__doc__), ", ".join([*SEEDS, *unseen.TASKS])
    parser.add_argument("words", nargs="*", help=f"from {names}")
    words = parser.parse_args().words
    pairs = [(agent, task) for task in unseen.TASKS for agent in unseen.agents_for(task)]
    if not (chosen := [pair for pair in pairs if all(word in " ".join(pair) for word in words)]):
        parser.error(f"no row holds {' and '.join(words)}; the words are from {names}")
    peers.python_for("sb3-1")
    faults = {pair: compare(*pair) for pair in chosen}
    behind = Counter(agent == "ppo" for (agent, _), (is_behind, _) in faults.items() if is_behind)
    return int(max(behind.values(), default=0) > 1 or any(x for _, x in faults.values()))


if __name__ == "__main__":
    sys.exit(main())
