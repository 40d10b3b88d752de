"""The defaults beside Stable-Baselines3's: `python benchmarks/defaults.py [WORD ...]`.

It prints a row for each agent and task whose names hold every word. The exit code is 1 if an agent
is behind on two tasks, or slower on any.
"""

import sys
from collections import Counter

import numpy as np
import peers
import unseen

SEEDS, LIBRARIES = range(3), ("upslope", "sb3-1")
MARGIN = 0.05
"""Two scores are level within this share of the way from random play to the better one, and where
neither is better than random play."""


def trained(job: str) -> np.ndarray:
    """Returns and seconds, by library and seed."""
    runs = [(job, library, seed) for seed in SEEDS for library in LIBRARIES]
    results = [(x["value"], x["seconds"]) for x in peers.on_a_core_each(runs)]
    return np.reshape(results, (len(SEEDS), len(LIBRARIES), 2)).T


def compare(agent: str, task: str) -> tuple[bool, bool]:
    """Print a row, and say whether upslope is behind, and whether it is slower."""
    env = unseen.TASKS[task]()
    env.action_space.seed(0)
    floor = unseen.mean_return(env, lambda *_: env.action_space.sample())
    returns, seconds = trained(f"{agent} on {task}")
    (ours, theirs), times = returns.mean(axis=1), seconds.mean(axis=1)
    gain = max(ours, theirs) - floor
    is_level = gain <= 0 or abs(ours - theirs) <= MARGIN * gain
    verdict = "level" if is_level else "ahead" if ours > theirs else "behind"
    scores = (f"{figure(x.mean())} ({figure(x.min())} to {figure(x.max())})" for x in returns)
    cells = task, agent, figure(floor), *scores, verdict, "{:.0f}, {:.0f}".format(*times)
    print(f"| {' | '.join(cells)} |", flush=True)
    return verdict == "behind", times[0] >= times[1]


def figure(value: float) -> str:
    """A return, to about three digits."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2}f}"


def main(words: list[str]) -> int:
    """Run the chosen rows."""
    pairs = [(agent, task) for task in unseen.TASKS for agent in unseen.agents_for(task)]
    if not (chosen := [pair for pair in pairs if all(word in " ".join(pair) for word in words)]):
        sys.exit(f"No row holds {' and '.join(words)}.")
    peers.python_for("sb3-1")
    faults = {pair: compare(*pair) for pair in chosen}
    behind = Counter(agent for (agent, _), (is_behind, _) in faults.items() if is_behind)
    return int(max(behind.values(), default=0) > 1 or any(x for _, x in faults.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
