"""The arguments that several commands share."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from upslope.cli.parser import Parser, parse_yaml
from upslope.config.fields import Config
from upslope.core.errors import UpslopeError
from upslope.envs import grid_task
from upslope.envs.registry import load_object
from upslope.inference.evaluate import arguments_for
from upslope.inference.game_players import with_players
from upslope.inference.policy import Policy, load_with_code, parts_of
from upslope.io import serialization
from upslope.io.config_file import ARGUMENTS, read_config
from upslope.io.run_folder import BEST, POLICY, config_beside, policy_files
from upslope.registry import AGENTS, given_agent
from upslope.runners.devices import Devices
from upslope.training.run_config import RunConfig, check_no_recorded_code
from upslope.training.teams import fixed_players

AGENT = f"auto, which chooses one; one of {', '.join(AGENTS)}; or your own, as file.py:Name."
ENV = (
    "A Gymnasium or PettingZoo id, module:Id-v0, file.py:Name, a map in a .txt file, or SUITE/Name "
    "for gymnax, pgx, jumanji, playground or envpool."
)
_ENV_KWARGS = "Arguments for the environment, as in '{size: 5}'."
DATA = "A .csv or .parquet table, a folder in Minari's format, or minari:ID."
QUIET = "Show no progress."


def add_environment_flags(parser: Parser) -> None:
    parser.flag("env_kwargs", _ENV_KWARGS, "YAML")
    parser.flag("reset_options", "The options of every reset, as in '{period: test}'.", "YAML")


def add_evaluation_flags(parser: Parser) -> None:
    """Add the flags that say what a run's evaluations play."""
    parser.flag("eval_env", "Another environment to evaluate on.", "ENV")
    parser.flag("eval_env_kwargs", "Its arguments; or without one, changes to env_kwargs.", "YAML")
    parser.flag("eval_reset_options", "The options of every reset in evaluations.", "YAML")


def add_addons_flag(parser: Parser) -> None:
    parser.flag("addons", "An add-on, or a list of them, from your own file.", "FILE.py:NAME")


def add_teams_flag(parser: Parser) -> None:
    example = "'{red: [red_0, red_1], blue: {agents: [blue_0], player: random}}'"
    parser.flag("teams", f"In a game, who shares a policy or is fixed, as in {example}.", "YAML")


def add_player_flag(parser: Parser) -> None:
    doc = "In a game, who plays an agent: random, a policy's file or FILE.py:NAME. Give any number."
    parser.flag("player", doc, "AGENT=PLAYER", action="append")


def add_columns_flag(parser: Parser) -> None:
    parser.flag("columns", "What a table holds, as in '{obs: [x, y], action: push}'.", "YAML")


def add_table_flags(parser: Parser) -> None:
    """Add the flags that describe a table, for a command that takes no other config."""
    add_columns_flag(parser)
    parser.flag("config", "A YAML file that has the columns.", "FILE")


def columns_of(given: dict[str, Any]) -> Any:
    """Remove the flags of `add_table_flags`, and return the columns."""
    path = given.pop("config", None)
    configured = read_config(Path(path).expanduser()).get("columns") if path else None
    return given.pop("columns", configured)


def create_devices(arguments: Sequence[str]) -> None:
    """Create the CPU devices of `--devices`, before importing a user's file can start JAX."""
    words = [part for word in arguments for part in word.split("=", 1)]
    for flag, count in itertools.pairwise(words):
        if flag.lower() == "--devices":
            Devices(count)  # type: ignore[arg-type]


def with_objects(given: dict[str, Any]) -> dict[str, Any]:
    """Parse the flags that hold YAML, and import the code that flags name. Files never may."""
    for name in given.keys() & {*ARGUMENTS, "space", "columns", "teams"}:
        given[name] = parse_yaml(name, given[name])
    if given.get("sets", "").lstrip().startswith(("{", "[")):
        given["sets"] = parse_yaml("sets", given["sets"])
    elif "=" in given.get("sets", ""):
        raise UpslopeError("--sets takes keys, or YAML such as '{key: jobs, action: true}'.")
    for name in given.keys() & set(serialization.CODE_SETTINGS):
        given[name] = None if given[name].lower() == "none" else load_object(given[name])
    if "player" in given:
        given["player"] = dict(map(_player, given["player"]))
    if "agent" in given:
        given["agent"] = given_agent(given["agent"])
    if "addons" in given:
        given["addons"] = load_object(given["addons"])
    return given


def _player(text: str) -> tuple[str, str]:
    agent, _, player = text.partition("=")
    if not player:
        raise UpslopeError(f"--player takes AGENT=PLAYER, as in player_1=random, not {text!r}.")
    return agent, player


def players_of(policy: Policy, file: Path, given: Mapping[str, Any]) -> Any:
    """A saved policy with the fixed players of its run, and those that the flags name."""
    trained = parts_of(policy)
    config = trained.game and config_beside(file, trained.metadata.seed)
    fixed = fixed_players(read_config(config).get("teams")) if config else {}
    return with_players(policy, fixed | given.get("player", {}))


def environment_of(policy: Policy, given: Mapping[str, Any]) -> tuple[Any, Any]:
    """The environment to evaluate on. The recorded arguments belong to the recorded one."""
    metadata = parts_of(policy).metadata
    recorded = serialization.recall(metadata.env)
    if "env" not in given and recorded is None:
        raise UpslopeError("This policy has no environment on record. Name one with --env.")
    if "env" not in given:
        check_no_recorded_code(recorded, "env", "--env FILE.py:NAME")
    env = grid_task.pinned(given.get("env", recorded))[0]
    return env, arguments_for(metadata, env, given.get("env_kwargs"))


def new_folder(config: RunConfig, prefix: str = "") -> Path:
    """An unused folder under runs/, with a short name that is legal on every system."""
    name = "map" if grid_task.is_map(config.env) else serialization.short_name(config.env)
    name = "data" if config.is_offline else name
    env = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40]
    stem = f"{prefix}{config.agent.name}-{env}".rstrip("-")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def add_code_flags(parser: Parser) -> None:
    """Add the flags that name a user's code again, since saved files hold none."""
    for name in ("agent", *serialization.CODE_SETTINGS):
        parser.flag(name, f"The {name.replace('_', ' ')}, if it was your own.", "FILE.py:NAME")


def load_policy(path: Path, given: Mapping[str, Any]) -> Policy:
    """A saved policy, with the code that the flags name."""
    return load_with_code(path, given.get("agent"), given)


def add_policy_flags(
    parser: Parser, *, plays: bool, what: str = "A run folder or a policy file."
) -> None:
    """Add the saved policy, and if it is to be played, the environment."""
    parser.add_argument("path", metavar="DIR_OR_FILE", help=what)
    if plays:
        parser.flag("env", f"{ENV} Default: the one trained on.", "ENV")
        add_environment_flags(parser)
    add_code_flags(parser)
    parser.flag("best", "Take a seed's best policy, not its last.", action="store_true")


def saved_policies(given: Mapping[str, Any]) -> Iterator[tuple[Path, Policy]]:
    """The policies that the flags name, each read when it is asked for."""
    for file in policy_files(Path(given["path"]).expanduser(), BEST if "best" in given else POLICY):
        yield file, load_policy(file, given)


def taken(given: dict[str, Any], kind: type[Config]) -> dict[str, Any]:
    """Remove and return the values of a class's fields."""
    return {x.name: given.pop(x.name) for x in dataclasses.fields(kind) if x.name in given}
