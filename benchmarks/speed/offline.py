"""Offline updates beside d3rlpy's, and how reading a table grows with its rows."""

import importlib
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

ROUNDS, TARGET = 3, 3.0
OBSERVATION, ACTION, ROWS, HIDDEN, BATCH = 17, 6, 50_000, (256, 256), 256


def noise(rows: int) -> tuple[Any, ...]:
    """Observations, actions and rewards, and the ends of episodes of 1,000 steps."""
    draw = partial(np.random.default_rng(0).uniform, -1, 1)
    arrays = (draw((rows, *x)).astype(np.float32) for x in ([OBSERVATION], [ACTION], []))
    return *arrays, np.arange(rows) % 1_000 == 999


def spaces() -> dict[str, Any]:
    box = partial(gym.spaces.Box, -1, 1)
    return {"observation_space": box((OBSERVATION,)), "action_space": box((ACTION,))}


def updates(agent: str, library: str, seed: int) -> dict[str, float]:
    """Updates per second, once compiled or warmed up."""
    obs, action, reward, ends = noise(ROWS)
    if library == "upslope":
        import upslope as up
        from benchmarks.harness.timing import timed_run

        flags = {"terminated": 0 * ends, "truncated": ends, "next_obs": np.roll(obs, -1, 0)}
        data = up.Dataset.read(
            up.Trajectory(obs=obs, action=action, reward=reward, **flags), **spaces()
        )
        settings = getattr(up, agent)(hidden=HIDDEN, batch_size=BATCH, layer_norm=False)
        return timed_run(settings, data, {"BC": 3_000, "IQL": 1_000}[agent], seed, skip=100)
    d3rlpy = importlib.import_module("d3rlpy")
    importlib.import_module("torch").set_num_threads(1)
    data = d3rlpy.dataset.MDPDataset(obs, action, reward, 0 * reward, ends)
    model = getattr(d3rlpy.algos, f"{agent}Config")(batch_size=BATCH).create(device=False)
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    model.fit(data, 30, 30, **quiet)
    started = time.perf_counter()
    model.fit(data, steps := {"BC": 800, "IQL": 300}[agent], steps, **quiet)
    return {"value": steps / (time.perf_counter() - started)}


def reading(rows: int, _library: str, _seed: int) -> dict[str, float]:
    """The seconds and the added megabytes of reading a CSV file with 26 columns."""
    import pyarrow as pa
    from pyarrow import csv

    import upslope as up

    names = [[f"{x}{i}" for i in range(size)] for x, size in (("o", OBSERVATION), ("a", ACTION))]
    columns = {"obs": names[0], "action": names[1], "reward": "r", "episode": "e", "order": "t"}
    obs, action, reward, _ = noise(1_000)
    with tempfile.TemporaryDirectory() as folder:
        for path, count in (Path(folder, "few.csv"), 1_000), (Path(folder, "all.csv"), rows):
            with path.open("wb") as file:
                for episode in range(count // 1_000):
                    values = [*obs.T, *action.T, reward, np.full(1_000, episode), np.arange(1_000)]
                    table = pa.table(values, [*names[0], *names[1], "r", "e", "t"])
                    csv.write_csv(table, file, csv.WriteOptions(include_header=not episode))
            before, started = _megabytes(), time.perf_counter()
            up.Dataset.read(path, **spaces(), **columns, ends="truncated")
    return {"value": time.perf_counter() - started, "megabytes": _megabytes() - before}


def _megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


JOBS = {f"{agent} updates": partial(updates, agent) for agent in ("BC", "IQL")}
JOBS |= {f"read {rows}": partial(reading, rows) for rows in (100_000, 1_000_000)}


def speed() -> bool:
    from benchmarks.harness import peers
    from benchmarks.results import median_and_range, record

    peers.python_for("d3rlpy")
    ratios = []
    for agent in "BC", "IQL":
        runs = [
            (f"{agent} updates", x, seed) for seed in range(ROUNDS) for x in ("upslope", "d3rlpy")
        ]
        ours, theirs = np.reshape([x["value"] for x in peers.on_a_core_each(runs)], (-1, 2)).T
        medians = (f"{np.median(x):,.0f}" for x in (ours, theirs))
        record("offline-speed", agent, *medians, median_and_range(list(ours / theirs), 2), cores=1)
        ratios.append(np.median(ours / theirs))
    return bool(min(ratios) >= TARGET)


def loading() -> bool:
    from benchmarks.harness import peers
    from benchmarks.results import record

    found = [peers.run(f"read {rows}", "upslope", 0) for rows in (100_000, 1_000_000)]
    for rows, x in zip(("100,000", "1,000,000"), found, strict=True):
        record("offline-reading", rows, f"{x['value']:.1f}", f"{x['megabytes']:,.0f}")
    return all(found[1][name] < 15 * found[0][name] for name in found[0])


if __name__ == "__main__":
    from benchmarks.harness.parts import run_parts

    sys.exit(run_parts(__doc__, {"speed": speed, "loading": loading}))
