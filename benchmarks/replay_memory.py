"""Peak memory of DQN with a replay of Atari frames, while it saves and while it resumes.

`python benchmarks/replay_memory.py [ROWS]` needs ale-py, and disk for two checkpoints.
"""

import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from speed import judge

GAME, STEPS = "ALE/Pong-v5", 512


def peak_gigabytes(rows: int, folder: str | None, *, resuming: bool = False) -> float:
    """Of a short run. Replay takes its whole size at the start, however little it holds."""
    import upslope as up

    warnings.simplefilter("ignore", up.UpslopeWarning)
    if resuming:
        up.resume(folder, steps=2 * STEPS, progress=False)
    else:
        agent = up.preset("dqn", GAME, replay_capacity=rows, warmup_steps=STEPS // 2)
        up.train(agent, GAME, steps=STEPS, out=folder, env_workers=0, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(rows: int = 1_000_000) -> int:
    """Fail if a million rows pass 8 GB, or if a checkpoint adds a tenth to the memory in use."""
    processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with processes, tempfile.TemporaryDirectory() as folder:
        bare = processes.submit(peak_gigabytes, 1_000, None).result()
        held = processes.submit(peak_gigabytes, rows, None).result()
        saving = processes.submit(peak_gigabytes, rows, folder).result()
        resuming = processes.submit(peak_gigabytes, rows, folder, resuming=True).result()
    print(f"Peak GB: {bare:.2f} with 1,000 rows, {held:.2f} with {rows:,}")
    verdicts = [
        judge("GB per million rows", [(held - bare) * 1e6 / rows], 8, at_most=True),
        judge(f"saving ({saving:.2f} GB) / not saving", [saving / held], 1.1, at_most=True),
        judge(f"resuming ({resuming:.2f} GB) / not saving", [resuming / held], 1.1, at_most=True),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
