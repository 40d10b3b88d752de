"""Run folders, read for comparison. They may still be being written."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.config.convert import Code
from upslope.core.errors import UpslopeError
from upslope.io import serialization
from upslope.io.config_file import read_config
from upslope.io.run_folder import CONFIG, RunFolder
from upslope.logging.metrics import Row
from upslope.tools.tune import JOURNAL

_MOST_POINTS = 300


@dataclass(frozen=True)
class Result:
    """One run."""

    name: str
    """Its folder, with as much of the path as tells it from the others."""
    label: str
    """What is compared across environments: the agent, or the name where that is not enough."""
    env: str
    config: dict[str, Any]
    rows: dict[int, list[Row]]
    """By seed, up to the step that all have reached."""

    @property
    def steps(self) -> int:
        """The steps that every seed has reported."""
        return min(int(rows[-1]["steps"]) for rows in self.rows.values())

    @property
    def is_finished(self) -> bool:
        """Whether it has reached its total."""
        return bool(self.steps >= float(self.config.get("steps") or 0))

    @functools.cached_property
    def metrics(self) -> set[str]:
        """The names that every seed has reported."""
        named = [{name for row in rows for name in row} for rows in self.rows.values()]
        return set.intersection(*named)

    def curves(self, metric: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Steps [points] and values [seeds, points], filled in where a seed ended no episode."""
        lines = [
            np.array([(row["steps"], row[metric]) for row in rows if metric in row], float).T
            for rows in self.rows.values()
        ]
        steps = np.unique(np.concatenate([line[0] for line in lines]))
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))]
        return steps, np.array([np.interp(steps, *line) for line in lines])

    def scores(self, metric: str) -> NDArray[np.float64]:
        """Each seed's last evaluation, or another metric's mean over its last tenth of rows."""
        scores = []
        for rows in self.rows.values():
            having = [row for row in rows if metric in row]
            last = having[-1 if metric.startswith("eval/") else -max(1, len(having) // 10) :]
            by_episode = metric.startswith(("episode/", "info/"))
            weights = [max(1, row.get("episode/count", 1) * by_episode) for row in last]
            scores.append(np.average([row[metric] for row in last], weights=weights))
        return np.array(scores)


def read_results(paths: Sequence[Any]) -> list[Result]:
    """Read run folders. Raises for one with no run, or with no metrics yet."""
    given = [RunFolder.at(x).path.resolve() for x in paths]
    found = [
        x
        for path in given
        for x in _runs_in(path)
        if not (x / JOURNAL).exists() or (x / CONFIG).exists()
    ]
    folders = list(map(RunFolder.at, dict.fromkeys(found or given)))
    if not folders:
        raise UpslopeError("Name at least one run folder.")
    for folder in folders:
        folder.require_run()
    configs = [read_config(folder.path / CONFIG) for folder in folders]
    _hide_private_arguments(configs)
    pairs = [*zip((str(x.get("agent")) for x in configs), _envs_of(configs), strict=True)]
    repeated = {agent for (agent, _), count in Counter(pairs).items() if count > 1}
    common = os.path.commonpath([folder.path.parent for folder in folders])
    results = []
    for folder, config, (agent, env) in zip(folders, configs, pairs, strict=True):
        name = folder.path.relative_to(common).as_posix()
        results.append(
            Result(name, name if agent in repeated else agent, env, config, _rows(folder))
        )
    return results


def _hide_private_arguments(configs: Sequence[dict[str, Any]]) -> None:
    """A report is shared, so it only numbers the different values that such an argument takes."""
    values: dict[str, list[Any]] = defaultdict(list)
    for arguments in (x["env_kwargs"] for x in configs if isinstance(x.get("env_kwargs"), dict)):
        for name, value in serialization.public(arguments).items():
            if value == serialization.WITHHELD:
                values[name] += [arguments[name]] * (arguments[name] not in values[name])
                arguments[name] = f"#{values[name].index(arguments[name]) + 1}"


def _runs_in(path: Path) -> list[Path]:
    """A folder of runs stands for them."""
    inside = sorted(x.parent for x in path.glob(f"*/{CONFIG}"))
    return [path] if (path / CONFIG).exists() or not inside else inside


def _envs_of(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Each run's environment. Its module is named only if another has one of the same name."""
    modules = defaultdict(set)
    for config in configs:
        modules[serialization.short_name(config.get("env"))].add(_module_of(config.get("env")))
    names = []
    for config in configs:
        name, module = serialization.short_name(config.get("env")), _module_of(config.get("env"))
        name = f"{module}:{name}" if module and len(modules[name] - {""}) > 1 else name
        notes = [f"{x}={y}" for x, y in sorted((config.get("env_kwargs") or {}).items())]
        if config.get("eval_env") not in (None, config.get("env")):
            notes.append(f"evaluated on {serialization.short_name(config['eval_env'])}")
        names.append(f"{name} ({', '.join(notes)})" if notes else name)
    return names


def _module_of(env: Any) -> str:
    """The last part of its module's name, if that is known: a script's own is not."""
    home = env.name.rpartition(".")[0] if isinstance(env, Code) else str(env).rpartition(":")[0]
    return re.split(r"[./\\]", home.removesuffix(".py"))[-1].replace("__main__", "")


def _rows(folder: RunFolder) -> dict[int, list[Row]]:
    rows = {seed: found for seed in folder.seeds() if (found := folder.read_rows(seed))}
    if not rows:
        raise UpslopeError(f"{folder.path} has no metrics yet. Try again once it has reported.")
    reached = min(found[-1]["steps"] for found in rows.values())
    return {
        seed: [row for row in found if row["steps"] <= reached] or found[:1]
        for seed, found in rows.items()
    }
