"""Peak memory of DQN with a full replay of stacked frames of Atari's size, saving and resuming.

`python -m benchmarks.memory.replay_memory [ROWS]` needs disk for two checkpoints.
"""

import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import upslope as up
from benchmarks.harness.bounds import judge
from benchmarks.results import record


class Screen(up.JaxEnv):
    """Frames of 84 by 84 with no pixel at 0, in episodes of 1,000 steps."""

    observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(6)

    def reset(self, key: Any) -> tuple[Any, ...]:
        """Start at time 0."""
        del key
        return 0, jnp.ones((84, 84), jnp.uint8), {}

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        """Show the time."""
        del key, action
        return state + 1, jnp.full((84, 84), 1 + state % 255, jnp.uint8), 0, state == 999, False, {}


def corner(observation_space: Any, key: Any) -> Any:
    """An encoder that costs nothing, so that a million rows are soon filled."""
    del observation_space, key
    return lambda frames: frames[0, 0]


def peak_gigabytes(rows: int, folder: str | None, *, resuming: bool = False) -> float:
    """Of a run that fills its replay and then makes a few updates."""
    warnings.simplefilter("ignore", up.UpslopeWarning)
    agent = up.DQN(
        replay_capacity=rows,
        warmup_steps=rows,
        frame_stack=4,
        encoder=corner,
        normalize_observations=False,
    )
    if resuming:
        up.resume(folder, agent=agent, env=Screen, steps=rows + 2_000, progress=False)
    else:
        saving = {"out": folder, "checkpoint_every": 10 * rows} if folder else {}
        up.train(agent, Screen, steps=rows + 1_000, progress=False, **saving)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(rows: int = 1_000_000) -> int:
    """Fail if a million rows pass 8 GB, or if a checkpoint adds a tenth to the memory in use."""
    processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with processes, tempfile.TemporaryDirectory() as folder:
        bare = processes.submit(peak_gigabytes, 1_000, None).result()
        held = processes.submit(peak_gigabytes, rows, None).result()
        saving = processes.submit(peak_gigabytes, rows, folder).result()
        resuming = processes.submit(peak_gigabytes, rows, folder, resuming=True).result()
    record("replay-memory", f"{rows:,}", *(f"{x:.2f}" for x in (bare, held, saving, resuming)))
    verdicts = [
        judge("GB per million rows", [(held - bare) * 1e6 / rows], 8, at_most=True),
        judge(f"saving ({saving:.2f} GB) / not saving", [saving / held], 1.1, at_most=True),
        judge(f"resuming ({resuming:.2f} GB) / not saving", [resuming / held], 1.1, at_most=True),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
