"""The commands `check`, `collect`, `tune`, `report`, `record` and `export`."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from upslope.cli.arguments import (
    AGENT,
    DATA,
    ENV,
    QUIET,
    add_code_flags,
    add_environment_flags,
    add_evaluation_flags,
    add_player_flag,
    add_policy_flags,
    add_table_flags,
    columns_of,
    environment_of,
    new_folder,
    players_of,
    saved_policies,
    taken,
    with_objects,
)
from upslope.cli.parser import Parser
from upslope.core.errors import UpslopeError, unknown_name
from upslope.data import minari_format
from upslope.data.dataset import names_data
from upslope.envs.registry import load_object
from upslope.inference.collect import collect
from upslope.inference.evaluation import EvalOptions
from upslope.inference.policy import parts_of
from upslope.nets.encoder import EncoderConfig
from upslope.tools.check import CheckOptions, check
from upslope.tools.export.api import export
from upslope.tools.record import RecordOptions, record
from upslope.tools.report.api import write_report
from upslope.tools.report.page import ReportOptions
from upslope.tools.tune import TuneOptions, search
from upslope.training.data_source import described_data
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions


def run_check(arguments: Sequence[str]) -> None:
    """The exit code is 1 if an error is found."""
    parser = Parser("check", "ENV_OR_DATA [--steps N]")
    parser.add_argument("source", metavar="ENV_OR_DATA", help=f"{ENV} {DATA}")
    parser.flag("env", "For a table, an environment that has its spaces.", "ENV")
    add_environment_flags(parser)
    add_table_flags(parser)
    parser.fields(CheckOptions(), "options")
    parser.fields(EncoderConfig(), "as an agent would have them", only=["ignore", "sets"])
    given = with_objects(parser.read(arguments))
    source = given.pop("source")
    if is_data := names_data(source):
        env = {name: given.pop(name, None) for name in ("env", "env_kwargs")}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* are terminated at step")  # It is a finding.
            source = described_data(source, columns_of(given), **env)
    for name in given.keys() & {"env", "columns", "config"}:
        raise UpslopeError(f"--{name} describes a table, and {source} is none. Leave it out.")
    checkup = check(source, **given)
    print(checkup)
    if not checkup.ok:
        what = "data set" if is_data else "environment"
        raise UpslopeError(f"The {what} has an error, which is named above.")


def run_collect(arguments: Sequence[str]) -> None:
    """Of a run, the first seed's policy is played."""
    parser = Parser("collect", "DIR_OR_FILE --out DIR [--env ENV] [--episodes N]")
    add_policy_flags(parser, plays=True, what="A run folder, a policy file, or FILE.py:FUNCTION.")
    parser.flag("out", "A new folder, for the data in Minari's format.", "DIR", required=True)
    doc = "Keys of each step's info to keep."
    parser.flag("info", doc, "KEY", nargs="+", action="extend")
    parser.fields(
        EvalOptions(), "options", only=["episodes", "seed", "sample", "max_episode_steps"]
    )
    given = with_objects(parser.read(arguments))
    minari_format.require_free(out := Path(given["out"]).expanduser())
    if not given["path"].rpartition(":")[0].endswith(".py"):
        _, player = next(saved_policies(given))
        env, env_kwargs = environment_of(player, given)
    elif "env" in given:
        player, env, env_kwargs = load_object(given["path"]), given["env"], given.get("env_kwargs")
    else:
        raise UpslopeError("A function needs an environment to play. Name one with --env.")
    own = {"env_kwargs": env_kwargs, "reset_options": given.get("reset_options")}
    data = collect(player, env, info=given.get("info", ()), **own, **taken(given, EvalOptions))
    data.save(out)
    mean = np.mean(data.returns)  # type: ignore[arg-type]
    print(f"Wrote {out}: {len(data):,} transitions, mean return {mean:.6g}")


def run_tune(arguments: Sequence[str]) -> None:
    """A setting that is given stays fixed."""
    parser = Parser("tune", "AGENT ENV [--steps N] [--trials N] [--out DIR] [--SETTING VALUE]")
    parser.add_argument("agent", metavar="AGENT", help=AGENT)
    parser.add_argument("env", metavar="ENV", help=ENV)
    parser.flag("out", "The study's folder; name it again to resume. Default: under runs/.", "DIR")
    parser.flag("space", "Changes to the search space, as in '{gamma: [0.9, 0.99]}'.", "YAML")
    add_environment_flags(parser)
    add_evaluation_flags(parser)
    parser.flag("quiet", QUIET, action="store_true")
    parser.flag("seeds", "Seeds that each trial is scored over. Default: 3.")
    parser.flag("eval_episodes", "Episodes in each evaluation. Default: 20.")
    parser.fields(TuneOptions(), "options")
    parser.fields(
        RunOptions(),
        "run options",
        only=[
            "steps",
            "seed",
            "compiled",
            "env_workers",
            "env_restarts",
            "eval_sample",
            "max_episode_steps",
        ],
    )
    parser.settings(arguments)
    given = {"seeds": 3, "eval_episodes": 20, **with_objects(parser.read(arguments))}
    options, quiet = TuneOptions(**taken(given, TuneOptions)), given.pop("quiet", False)
    out, ranges = given.pop("out", None), given.pop("space", None)
    config = dataclasses.replace(RunConfig.from_values(given), is_command=True)
    out = out or new_folder(config, "tune-")
    found, space = search(config, ranges, set(given), options, out, not quiet)
    for name in space.ranges:
        print(f"{name}: {found.agent.values()[name]}")
    print(
        f"On {len(found.returns)} fresh seeds these score {found.returns.mean():.6g}, and the "
        f"starting settings {found.start_returns.mean():.6g}.\nThe config is {found.config}"
    )


def run_report(arguments: Sequence[str]) -> None:
    """The runs may still be going."""
    parser = Parser("report", "DIR... --out FILE [--baseline FILE.py:NAME]")
    parser.add_argument("runs", nargs="+", metavar="DIR", type=Path, help="Run folders.")
    parser.flag("out", "A file that ends in .html, .png, .svg or .csv.", "FILE", required=True)
    doc = "A function of the observation, to play each policy against. Give one or more."
    parser.flag("baseline", doc, "FILE.py:NAME", action="append")
    parser.flag("env", f"{ENV} Default: what the first run's evaluations play.", "ENV")
    add_environment_flags(parser)
    add_code_flags(parser)
    add_player_flag(parser)
    parser.flag("minimize", "Lower is better, as for a cost.", action="store_true")
    parser.flag("one_panel", "Compare all runs in one panel.", action="store_true")
    parser.fields(ReportOptions(), "options")
    given = with_objects(parser.read(arguments))
    references = given.get("baseline", [])
    names = [x.rpartition(":")[2] for x in references]
    baselines = {
        x if names.count(name) > 1 else name: load_object(x)
        for x, name in zip(references, names, strict=True)
    }
    write_report(
        given["runs"], given["out"], ReportOptions(**taken(given, ReportOptions)), baselines, given
    )
    print(f"Wrote {given['out']}")


def run_record(arguments: Sequence[str]) -> None:
    """Of a run, the first seed's policy is played."""
    parser = Parser("record", "DIR_OR_FILE --out FILE [--env ENV]")
    add_policy_flags(parser, plays=True)
    add_player_flag(parser)
    parser.flag("out", "A file that ends in .gif or .mp4.", "FILE", required=True)
    parser.fields(RecordOptions(), "options")
    given = with_objects(parser.read(arguments))
    file, policy = next(saved_policies(given))
    env, env_kwargs = environment_of(policy, given)
    players = players_of(policy, file, given)
    own = {"env_kwargs": env_kwargs, "reset_options": given.get("reset_options")}
    result = record(players, env, given["out"], **own, **taken(given, RecordOptions))
    print(f"Wrote {given['out']}: {result.lengths.sum():,} steps, mean return {result.mean:.6g}")


def run_export(arguments: Sequence[str]) -> None:
    """Of a run, the first seed's policy is written."""
    parser = Parser("export", "DIR_OR_FILE --out FILE.onnx")
    add_policy_flags(parser, plays=False)
    parser.flag("out", "A file that ends in .onnx.", "FILE", required=True)
    doc = "Give the model the input mask. Default: if training met one outside the observation."
    parser.flag("mask", doc, "BOOL", nargs="?", const="true")
    parser.flag("for", "Of a game's policy, the agent or the team to write.", "NAME")
    given = with_objects(parser.read(arguments))
    _, policy = next(saved_policies(given))
    if "for" in given or parts_of(policy).game:
        parts = policy.teams | policy.agents
        if "for" not in given:
            raise UpslopeError(f"A game's policy needs --for and one of: {', '.join(parts)}.")
        if given["for"] not in parts:
            raise unknown_name("agent or team", given["for"], parts)
        policy = parts[given["for"]]
    print(export(policy, given["out"], mask=given.get("mask")))
