"""The commands `train`, `resume`, `eval` and `list`."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from upslope.cli import addon_flags
from upslope.cli.arguments import (
    AGENT,
    DATA,
    ENV,
    QUIET,
    add_addons_flag,
    add_code_flags,
    add_columns_flag,
    add_environment_flags,
    add_evaluation_flags,
    add_player_flag,
    add_policy_flags,
    add_table_flags,
    add_teams_flag,
    columns_of,
    create_devices,
    environment_of,
    new_folder,
    players_of,
    saved_policies,
    taken,
    with_objects,
)
from upslope.cli.parser import Parser, flag_for
from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.data.dataset import names_data
from upslope.envs import bsuite, grid_task
from upslope.envs.classic_control import JAX_PORTS
from upslope.inference.evaluate import evaluate
from upslope.inference.evaluation import EvalOptions, by_metric
from upslope.inference.policy import parts_of
from upslope.io import config_file, serialization
from upslope.io.run_folder import RunFolder
from upslope.registry import AGENTS, names_agent
from upslope.training.auto import Auto
from upslope.training.data_source import described_data
from upslope.training.launch import launch
from upslope.training.presets import PRESETS
from upslope.training.resuming import recorded_config
from upslope.training.run import Run
from upslope.training.run_config import RunConfig, check_no_recorded_code
from upslope.training.run_options import RAY_OPTIONS, RunOptions

_DERIVED = (
    ("steps", "schedule_steps"),
    ("minutes", "schedule_steps"),
    ("env", "compiled"),
    ("eval_every", "eval_share"),
)
"""Pairs of a setting and another whose recorded value was worked out from it."""
_SCORES = {
    "training": "episode/return",
    "evaluation": "eval/return",
    "team's mean": "eval/team_return",
}


def run_train(arguments: Sequence[str]) -> None:
    """Flags override the config file, which overrides the preset."""
    create_devices(arguments)
    parser = Parser(
        "train", "[AGENT] ENV [--steps N] [--out DIR] [--config FILE] [--SETTING VALUE]"
    )
    parser.add_argument("agent", nargs="?", metavar="AGENT", help=f"{AGENT} Default: auto.")
    parser.add_argument("env", nargs="?", metavar="ENV", help=f"{ENV} Or data, as for --data.")
    parser.flag("env", "The same as ENV.", "ENV", dest="env_flag")
    parser.flag("out", "The run folder. Default: a new one under runs/.", "DIR")
    parser.flag("config", "A YAML file of the values below, such as a run's config.yaml.", "FILE")
    parser.flag("data", f"Logs to use beside ENV. {DATA}", "DATA")
    add_columns_flag(parser)
    parser.flag("init", "A policy to start from.", "FILE")
    add_environment_flags(parser)
    add_evaluation_flags(parser)
    add_teams_flag(parser)
    add_addons_flag(parser)
    addon_flags.add(parser)
    parser.flag("quiet", QUIET, action="store_true")
    parser.fields(RunOptions(), "run options")
    parser.settings(arguments)
    given = parser.read(arguments)
    if "env_flag" in given:
        given["env"] = given.pop("env_flag")
    if "env" not in given and not names_agent(given.get("agent", "auto")):
        given["env"] = given.pop("agent")
    given = with_objects(given)
    out, quiet = given.pop("out", None), given.pop("quiet", False)
    values = (
        config_file.read_config(Path(given.pop("config")).expanduser()) if "config" in given else {}
    )
    given |= addon_flags.read(given, values)
    for name, value in values.items():
        if name not in given:
            check_no_recorded_code(value, name, f"{flag_for(name)} on the command line.")
    for name, derived in _DERIVED:
        if given.get(name, values.get(name)) != values.get(name) and name in values:
            values.pop(derived, None)  # It was worked out for the value that is being replaced.
    if given.get("ray_workers") == "0":
        values = {name: x for name, x in values.items() if name not in RAY_OPTIONS}
    if names_data(given.get("env")) and "data" not in given:
        values.pop("data", None)
    values |= given
    config = dataclasses.replace(
        RunConfig.from_values(values),
        evaluates=not values.keys() & {"eval_every", "eval_minutes"},
        is_command=True,
    )
    folder = RunFolder.at(out or new_folder(config))
    folder.require_free()
    _summarize(launch(config, folder, progress=not quiet))


def run_resume(arguments: Sequence[str]) -> None:
    """The user's own code is named again on the command line."""
    create_devices(arguments)
    parser = Parser("resume", "DIR [--steps N] [--env ENV] [--SETTING VALUE]")
    parser.add_argument("path", metavar="DIR", help="The run folder.")
    parser.flag("steps", "A new total of transitions per seed.", "N")
    parser.flag("minutes", "A new total of wall time.", "N")
    parser.flag("env", "The environment, if it was your own code.", "ENV")
    add_environment_flags(parser)
    add_evaluation_flags(parser)
    add_teams_flag(parser)
    add_code_flags(parser)
    add_addons_flag(parser)
    parser.flag("quiet", QUIET, action="store_true")
    parser.fields(
        RunOptions(),
        "run options",
        only=[
            "env_workers",
            "env_restarts",
            "devices",
            "checkpoint_every",
            "tensorboard",
            *RAY_OPTIONS,
        ],
    )
    parser.real_valued_settings()
    given = with_objects(parser.read(arguments))
    folder, quiet = RunFolder.at(given.pop("path")), given.pop("quiet", False)
    code = {name: given.pop(name) for name in serialization.CODE_SETTINGS if name in given}
    agent = given.pop("agent", None)
    config = dataclasses.replace(recorded_config(folder, given, agent, code), is_command=True)
    _summarize(launch(config, folder, resuming=True, progress=not quiet))


def run_eval(arguments: Sequence[str]) -> None:
    """A run folder is evaluated seed by seed, on the same episodes."""
    parser = Parser("eval", "DIR_OR_FILE [--env ENV] [--episodes N] [--json]")
    add_policy_flags(parser, plays=True)
    add_player_flag(parser)
    parser.flag("json", "Print one JSON object.", action="store_true")
    parser.flag("data", f"Estimate the value from logs, and play nothing. {DATA}", "DATA")
    add_table_flags(parser)
    parser.flag("gamma", "With --data, the discount factor. Default: the policy's.")
    parser.fields(EvalOptions(), "evaluation options")
    given = with_objects(parser.read(arguments))
    options = EvalOptions(**taken(given, EvalOptions)).values()
    if "data" in given:
        _print_estimates(given, options)
        return
    for name in given.keys() & {"columns", "config", "gamma"}:
        raise UpslopeError(f"--{name} goes with --data. Add that, or leave it out.")
    if names_data(given.get("env")):
        raise UpslopeError(f"{given['env']} is no environment. Give it as --data.")
    results = {}
    for file, policy in saved_policies(given):
        env, _ = environment_of(policy, given)
        own: dict[str, Any] = {name: given.get(name) for name in ("env_kwargs", "reset_options")}
        results[file] = evaluate(players_of(policy, file, given), env, **own, **options)
    returns = np.concatenate([result.returns for result in results.values()])
    tables = list(map(by_metric, results.values()))
    names = [name for name in tables[0] if "/" in name and all(name in x for x in tables)]
    means = {name: float(np.nanmean([x[name] for x in tables])) for name in names}
    if "json" in given:
        summary = {
            "mean": returns.mean(),
            "std": returns.std(),
            "episodes": len(returns),
            "policies": [{"path": str(file), "mean": x.mean} for file, x in results.items()],
            "returns": returns.tolist(),
            "lengths": np.concatenate([x.lengths for x in results.values()]).tolist(),
            "means": means,
        }
        print(json.dumps(summary))
        return
    for file, result in results.items():
        details = f"sd {result.returns.std():.4g}, {len(result.returns)} episodes"
        print(f"{file}: mean return {result.mean:.6g} ({details})")
    if len(results) > 1:
        print(f"All {len(results)} seeds: mean return {returns.mean():.6g}")
    for name, mean in means.items():
        print(f"  {name}: {mean:.6g}")


def _print_estimates(given: dict[str, Any], options: dict[str, Any]) -> None:
    for name in given.keys() & {"env", "env_kwargs", "reset_options", "player"}:
        raise UpslopeError(f"{flag_for(name)} has no effect with --data. Leave it out.")
    policies = dict(saved_policies(given))
    first = next(iter(policies.values()))
    spaces = {"observation_space": first.observation_space, "action_space": first.action_space}
    data = described_data(given["data"], columns_of(given), **spaces)
    with warnings.catch_warnings(action="ignore", category=UpslopeWarning):  # They are printed.
        found = {
            x: evaluate(y, data, gamma=given.get("gamma"), **options) for x, y in policies.items()
        }
    if "json" in given:
        rows = [{"path": str(x), **vars(y), "caveats": y.caveats} for x, y in found.items()]
        print(json.dumps({"policies": rows}))
    else:
        print(*(f"{file}: {result}" for file, result in found.items()), sep="\n")


def run_list(arguments: Sequence[str]) -> None:
    """What can be named on the command line."""
    Parser("list", "").read(arguments)
    print("Agents:")
    for name, agent in {Auto.name: Auto(), **AGENTS}.items():
        print(f"  {name:20}{(agent.__doc__ or '').splitlines()[0]}")
    print("\nCompiled environments (any other Gymnasium id is stepped in Python):")
    for env_id in sorted([*JAX_PORTS, *bsuite.TASKS, grid_task.ID]):
        print(f"  {env_id}")
    print("\nPresets:")
    for (name, env_id), tuned in PRESETS.items():
        print(f"  {name:20}{env_id:28}{tuned.steps:>10,} steps")


def _summarize(run: Run) -> None:
    for policy in run.policies:
        seed = parts_of(policy).metadata.seed
        rows = [row for row in run.history if row["seed"] == seed]
        scores = [
            f"{label} return {values[-1]:.6g}"
            for label, name in _SCORES.items()
            if (values := [row[name] for row in rows if name in row])
        ]
        counts = [row.get("eval/episodes") for row in rows if "eval/return" in row]
        scores += [f"evaluated on only {x} episodes" for x in counts[-1:] if x]
        scores += [f"sparsity {policy.sparsity:.3g}"] * bool(policy.sparsity)
        losses = [row["validation/loss"] for row in rows if "validation/loss" in row]
        scores += [f"least validation loss {min(losses):.4g}"] if losses else []
        steps = f"{run.steps:,} steps"
        if evaluated := sum(row.get("eval/steps", 0) for row in rows):
            steps += f" and {evaluated:,} in evaluations"
            steps += "" if policy.agent.is_offline else f" ({run.steps + evaluated:,} in all)"
        if not any("eval/return" in row for row in rows):
            scores.append("not evaluated (use upslope eval)")
        print(f"Seed {seed}: {', '.join([steps, *scores])}")
        last = {name: x for row in rows for name, x in row.items()}
        for name in (x for x in last if x.startswith(("eval/return/", "eval/vs_random/"))):
            print(f"  {name}: {last[name]:.6g}")
    print(f"The run is in {run.path}")
