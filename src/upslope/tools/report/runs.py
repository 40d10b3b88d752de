"""Run folders, read for comparison. They may still be being written."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from upslope.config.convert import Code
from upslope.core.errors import UpslopeError
from upslope.inference.policy import Policy, load_with_code
from upslope.io import serialization
from upslope.io.config_file import ARGUMENTS, read_config
from upslope.io.run_folder import CONFIG, INIT, RunFolder, policy_files
from upslope.logging.metrics import Row
from upslope.tools.tune import JOURNAL
from upslope.training.run import Run, kept_by
from upslope.training.run_config import check_no_recorded_code, eval_setting_of
from upslope.training.teams import fixed_players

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
    policies: Callable[[], Sequence[Policy]]
    """Gives each seed's final policy."""
    eval_setting: Callable[[Any], tuple[Any, Any, Any]]
    """From any environment that is named again, to what the run's evaluations play."""
    fixed: Mapping[str, Any]
    """In a game, the players of the agents that did not learn."""

    @property
    def steps(self) -> int:
        """The steps that every seed has reported."""
        return min(int(rows[-1]["steps"]) for rows in self.rows.values())

    @property
    def is_finished(self) -> bool:
        """Whether it has reached its total."""
        if self.config.get("minutes"):  # The span of its schedules is recorded at the end.
            return bool(self.config.get("schedule_steps"))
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


class _Source(NamedTuple):
    path: Path | None
    config: dict[str, Any]
    rows: dict[int, list[Row]]
    policies: Callable[[], Sequence[Policy]]
    eval_setting: Callable[[Any], tuple[Any, Any, Any]]
    fixed: Mapping[str, Any]


def read_results(runs: Sequence[Any], code: Mapping[str, Any], *, one_panel: bool) -> list[Result]:
    """Read run folders and `Run`s. Raises for a folder with no run, or with no metrics yet.

    `code` holds the settings that saved policies need again.
    """
    paths = [RunFolder.at(x).path.resolve() for x in runs if not isinstance(x, Run)]
    found = [
        x
        for path in paths
        for x in _runs_in(path)
        if not (x / JOURNAL).exists() or (x / CONFIG).exists()
    ]
    sources = [_of_folder(RunFolder.at(x), code) for x in dict.fromkeys(found or paths)]
    sources += [_of_run(run) for run in runs if isinstance(run, Run)]
    if not sources:
        raise UpslopeError("Name at least one run folder.")
    configs = [source.config for source in sources]
    _hide_private_arguments(configs)
    agents, envs = [str(config.get("agent")) for config in configs], _envs_of(configs)
    if one_panel:
        simulators = dict.fromkeys(serialization.short_name(x.get("env")) for x in configs)
        envs = [", ".join(simulators)] * len(envs)
    repeated = {agent for (agent, _), n in Counter(zip(agents, envs, strict=True)).items() if n > 1}
    parents = [source.path.parent for source in sources if source.path]
    results = []
    for number, (source, agent, env) in enumerate(zip(sources, agents, envs, strict=True), 1):
        name = f"{agent} (run {number})" if agents.count(agent) > 1 else agent
        if source.path:
            name = source.path.relative_to(os.path.commonpath(parents)).as_posix()
        results.append(Result(name, name if agent in repeated else agent, env, *source[1:]))
    return results


def _of_folder(folder: RunFolder, code: Mapping[str, Any]) -> _Source:
    folder.require_run()

    def policies() -> list[Policy]:
        return [load_with_code(x, code.get("agent"), code) for x in policy_files(folder.path)]

    def eval_setting(env: Any) -> tuple[Any, Any, Any]:
        recorded, kwargs, options = eval_setting_of(read_config(folder.path / CONFIG))
        how = "up.report(..., env=...), or --env FILE.py:NAME"
        check_no_recorded_code(recorded if env is None else None, "env", how)
        return recorded if env is None else env, kwargs, options

    rows = {seed: found for seed in folder.seeds() if (found := folder.read_rows(seed))}
    config = read_config(folder.path / CONFIG)
    fixed = fixed_players(config.get("teams")) | code.get("player", {})
    return _Source(
        folder.path, config, _up_to_common_step(rows, folder.path), policies, eval_setting, fixed
    )


def _of_run(run: Run) -> _Source:
    config, rows = kept_by(run).config, defaultdict(list)
    for row in run.history:
        rows[row["seed"]].append(row)

    def eval_setting(env: Any) -> tuple[Any, Any, Any]:
        own, kwargs, options = config.eval_setting
        return own if env is None else env, kwargs, options

    values = {name: serialization.recall(x) for name, x in config.to_values(INIT).items()}
    path = run.path.resolve() if run.path else None
    fixed = fixed_players(config.teams)
    return _Source(
        path, values, _up_to_common_step(rows, "A run"), lambda: run.policies, eval_setting, fixed
    )


def _hide_private_arguments(configs: Sequence[dict[str, Any]]) -> None:
    """A report is shared, so it only numbers the different values that such an argument takes."""
    values: dict[str, list[Any]] = defaultdict(list)
    for arguments in (x[y] for x in configs for y in ARGUMENTS if isinstance(x.get(y), dict)):
        for name, value in serialization.public(arguments).items():
            if value == serialization.WITHHELD:
                values[name] += [arguments[name]] * (arguments[name] not in values[name])
                arguments[name] = f"#{values[name].index(arguments[name]) + 1}"


def _runs_in(path: Path) -> list[Path]:
    """The runs inside a folder of runs, or else the path itself."""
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
        name = "Logged data" if config.get("env") is None else name
        arguments = {**(config.get("env_kwargs") or {}), **(config.get("reset_options") or {})}
        notes = [f"{x}={y}" for x, y in sorted(arguments.items())]
        if config.get("eval_env") not in (None, config.get("env")):
            notes.append(f"evaluated on {serialization.short_name(config['eval_env'])}")
        tested = {
            **(config.get("eval_env_kwargs") or {}),
            **(config.get("eval_reset_options") or {}),
        }
        notes += [f"evaluated with {x}={y}" for x, y in sorted(tested.items())]
        names.append(f"{name} ({', '.join(notes)})" if notes else name)
    return names


def _module_of(env: Any) -> str:
    """The last part of its module's name, if that is known: a script's own is not."""
    home = env.name.rpartition(".")[0] if isinstance(env, Code) else str(env).rpartition(":")[0]
    return re.split(r"[./\\]", home.removesuffix(".py"))[-1].replace("__main__", "")


def _up_to_common_step(rows: Mapping[int, list[Row]], owner: object) -> dict[int, list[Row]]:
    """Each seed's rows, up to the step that all have reached."""
    if not rows:
        raise UpslopeError(f"{owner} has no metrics yet. Try again once it has reported.")
    reached = min(found[-1]["steps"] for found in rows.values())
    return {
        seed: [row for row in found if row["steps"] <= reached] or found[:1]
        for seed, found in rows.items()
    }
