"""The commands around training."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upslope.agents.ppo import PPO
from upslope.agents.registry import AGENTS
from upslope.cli.commands import (
    ENV,
    QUIET,
    add_environment_flags,
    environment_of,
    new_folder,
    with_objects,
)
from upslope.cli.flags import Parser
from upslope.core.errors import UpslopeError
from upslope.core.settings import Checked
from upslope.runs import config
from upslope.runs.folder import BEST, POLICY, policy_files
from upslope.runs.plan import Options, Plan
from upslope.runs.policy import load, parts_of
from upslope.tools.checking import CheckOptions, check
from upslope.tools.recording import RecordOptions, record
from upslope.tools.reporting import report
from upslope.tools.search_space import SearchSpace
from upslope.tools.tuning import TuneOptions, search


def run_check(arguments: Sequence[str]) -> None:
    """The exit code is 1 if an error is found."""
    parser = Parser("check", "ENV [--steps N]")
    parser.add_argument("env", metavar="ENV", help=ENV)
    add_environment_flags(parser)
    parser.fields(CheckOptions(), "options")
    checkup = check(**with_objects(parser.read(arguments)))
    print(checkup)
    if not checkup.ok:
        raise UpslopeError("The environment has an error, which is named above.")


def run_tune(arguments: Sequence[str]) -> None:
    """A setting that is given stays fixed."""
    parser = Parser("tune", "AGENT ENV [--steps N] [--trials N] [--out DIR] [--SETTING VALUE]")
    parser.add_argument("agent", metavar="AGENT", help=f"One of: {', '.join(AGENTS)}.")
    parser.add_argument("env", metavar="ENV", help=ENV)
    parser.flag("out", "The study's folder; name it again to resume. Default: under runs/.", "DIR")
    parser.flag("space", "Changes to the search space, as in '{gamma: [0.9, 0.99]}'.", "YAML")
    add_environment_flags(parser)
    parser.flag("quiet", QUIET, action="store_true")
    parser.flag("seeds", "Seeds that each trial is scored over. Default: 3.")
    parser.flag("eval_episodes", "Episodes in each evaluation. Default: 20.")
    parser.fields(TuneOptions(), "options")
    parser.fields(Options(), "run options", only=["steps", "seed", "compiled", "env_workers"])
    parser.settings(arguments)
    given = {"seeds": 3, "eval_episodes": 20, **with_objects(parser.read(arguments))}
    options, quiet = TuneOptions(**_taken(given, TuneOptions)), given.pop("quiet", False)
    out, ranges = given.pop("out", None), given.pop("space", "")
    try:
        ranges = config.parse(ranges)
    except UpslopeError as error:
        raise UpslopeError(f"--space: {error}") from None
    plan = Plan.from_values(given)
    space = SearchSpace.of(plan.agent, ranges, set(given))
    found = search(plan, space, options, out or new_folder(plan, "tune-"), not quiet)
    for name in space.ranges:
        print(f"{name}: {found.agent.values()[name]}")
    print(
        f"On {len(found.returns)} fresh seeds these score {found.returns.mean():.6g}, and the "
        f"starting settings {found.start_returns.mean():.6g}.\nThe config is {found.config}"
    )


def run_report(arguments: Sequence[str]) -> None:
    """The runs may still be going."""
    parser = Parser("report", "DIR... --out FILE")
    parser.add_argument("runs", nargs="+", metavar="DIR", type=Path, help="Run folders.")
    parser.flag("out", "A file that ends in .html, .png, .svg or .csv.", "FILE", required=True)
    parser.flag("metric", "What to compare. Default: eval/return, or else episode/return.", "NAME")
    given = parser.read(arguments)
    report(**given)
    print(f"Wrote {given['out']}")


def run_record(arguments: Sequence[str]) -> None:
    """Of a run, the first seed's policy is played."""
    parser = Parser("record", "DIR_OR_FILE --out FILE [--env ENV]")
    parser.add_argument("path", metavar="DIR_OR_FILE", help="A run folder or a policy file.")
    parser.flag("out", "A file that ends in .gif or .mp4.", "FILE", required=True)
    parser.flag("env", f"{ENV} Default: the one trained on.", "ENV")
    add_environment_flags(parser)
    parser.flag("encoder", "The encoder, if it was your own.", "FILE.py:NAME")
    parser.flag("best", "Take the best policy, not the last.", action="store_true")
    parser.fields(RecordOptions(), "options")
    given = with_objects(parser.read(arguments))
    file = policy_files(Path(given["path"]).expanduser(), BEST if "best" in given else POLICY)[0]
    policy = load(file, agent=PPO(encoder=given.get("encoder")))  # Only its code is read.
    env, env_kwargs = environment_of(parts_of(policy).origin._asdict(), given)
    result = record(
        policy, env, given["out"], env_kwargs=env_kwargs, **_taken(given, RecordOptions)
    )
    print(f"Wrote {given['out']}: {result.lengths.sum():,} steps, mean return {result.mean:.6g}")


def _taken(given: dict[str, Any], kind: type[Checked]) -> dict[str, Any]:
    return {x.name: given.pop(x.name) for x in dataclasses.fields(kind) if x.name in given}
