"""The peers' virtual environments, and a way to run a contender in the right one."""

import functools
import json
import os
import queue
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions, version
from pathlib import Path

ROOT = Path(__file__).parents[2]
TITLES = {
    "upslope": "upslope",
    "sb3-1": "SB3",
    "sb3-2": "SB3",
    "sbx": "SBX",
    "rejax": "rejax",
    "rllib": "RLlib",
}

# Peers get upslope's environments, and its jax unless they cap that, as SBX does.
# rejax 0.1.3 works only with gymnax 0.0.9.
_JAX = [f"jax=={version('jax')}", f"jaxlib=={version('jaxlib')}"]
_ENVIRONMENTS = {"ale-py", "Box2D", "gymnasium", "minigrid", "mujoco", "popgym"}
_REQUIREMENTS = {
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", *_JAX],
    "d3rlpy": ["torch==2.13.0", "d3rlpy==2.8.1"],
    "rllib": [
        "torch==2.13.0",
        *(f"ray[rllib]=={x.version}" for x in distributions(name="ray")),
        *(f"{x.name}=={x.version}" for x in distributions() if x.name in ("mpe2", "pettingzoo")),
    ],
    "baselines": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.*",
        "sbx-rl==0.28.*",
        "opencv-python-headless",
        "imageio",
        *(f"{x.name}=={x.version}" for x in distributions() if x.name in _ENVIRONMENTS),
    ],
}


@functools.cache
def python_for(library: str) -> Path:
    """The interpreter that has a library, installing it under `.peers` on first use.

    With BENCHMARK_PEERS=installed it is this one, which suits a GPU's own build of jax. Peers
    with PyTorch run on BENCHMARK_TORCH_PYTHON, if another Python's pip has its CPU build.
    """
    if library.startswith("upslope") or os.environ.get("BENCHMARK_PEERS") == "installed":
        return Path(sys.executable)
    name = library if library in _REQUIREMENTS else "baselines"
    folder, wanted = ROOT / "benchmarks" / ".peers" / name, sorted(_REQUIREMENTS[name])
    python, receipt = folder / "bin" / "python", folder / "receipt.txt"
    if not receipt.exists() or receipt.read_text().split() != wanted:
        print(f"Installing {' '.join(wanted)}", flush=True)
        base = None if name == "rejax" else os.environ.get("BENCHMARK_TORCH_PYTHON")
        subprocess.run([base or sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        receipt.write_text("\n".join(wanted))
    return python


def run(job: str, library: str, seed: int, **variables: str) -> dict[str, float]:
    """One measurement. A time to solve counts from the start of the process."""
    command = [python_for(library), "-m", "benchmarks.harness.contenders", job, library, str(seed)]
    environment = {**os.environ, **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.time()
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{job} failed for {library}:\n{done.stderr}")
    result: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    if "solved_at" in result:
        result["value"] = result["solved_at"] - started
    return result


def on_a_core_each(runs: Iterable[tuple[str, str, int]]) -> Iterator[dict[str, float]]:
    """`run` for each job, library and seed, side by side, and with no compile cache."""
    cores: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def pinned(arguments: tuple[str, str, int]) -> dict[str, float]:
        os.sched_setaffinity(0, [core := cores.get()])  # This thread's, which its child inherits.
        try:
            return run(*arguments, UPSLOPE_CACHE_DIR="off")
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as threads:
        yield from threads.map(pinned, runs)
