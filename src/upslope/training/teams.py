"""The `teams` argument of a multi-agent game: reading it, and recording it in a config."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upslope.config.convert import Code
from upslope.core.errors import UpslopeError, brief
from upslope.core.game import STATE
from upslope.envs.games.lineup import RANDOM, Fixed, Lineup, Player, names_in
from upslope.inference.game_players import player_of
from upslope.io import serialization

Teams = Mapping[str, tuple[str, ...] | Fixed]

_FIXED_FIELDS = {field.name for field in dataclasses.fields(Fixed)}


def checked_teams(given: Any) -> Teams | None:
    """Read the `teams` argument. A config gives a `Fixed` as a mapping of its arguments."""
    if given is None:
        return None
    if not (isinstance(given, Mapping) and given and all(isinstance(x, str) for x in given)):
        raise UpslopeError(
            'teams must map names to agents, as in {"red": ["red_0", "red_1"], "blue": '
            f'up.Fixed(["blue_0"], script)}}, not be {brief(given)}.'
        )
    teams = {name: _team(name, team) for name, team in given.items()}
    members = [x for team in teams.values() for x in _members(team)]
    for agent in (x for x in members if members.count(x) > 1):
        raise UpslopeError(f"{agent} is in teams twice. Give each agent one team.")
    return teams


def _members(team: tuple[str, ...] | Fixed) -> Sequence[str]:
    return team.agents if isinstance(team, Fixed) else team


def _team(name: str, given: Any) -> tuple[str, ...] | Fixed:
    if isinstance(given, Mapping):
        if not {"agents", "player"} <= given.keys() <= _FIXED_FIELDS:
            raise UpslopeError(
                f"The team {name} must be a list of agents, or be like {{agents: [blue_0], "
                f"player: random}}, not {brief(given)}."
            )
        given = Fixed(**given)
    if isinstance(given, str):
        raise UpslopeError(
            f'The team {name} must be a list of agents, as in {{"red": ["red_0", "red_1"]}}, or be '
            f'like up.Fixed(["blue_0"], "random"), not {brief(given)}.'
        )
    if not isinstance(given, Fixed):
        return names_in(given)
    if _is_a_file(given.player):  # Environments may change the working directory.
        return dataclasses.replace(given, player=str(Path(given.player).expanduser().absolute()))
    return given


def _is_a_file(player: Any) -> bool:
    is_text = isinstance(player, str) and player != RANDOM and ".py:" not in player
    return is_text or isinstance(player, os.PathLike)


def record_teams(teams: Teams) -> dict[str, Any]:
    """Plain data, in which a function, a `Policy` or "file.py:Name" is marked as code."""

    def recorded(team: Fixed) -> dict[str, Any]:
        player = team.player
        if not (player == RANDOM or _is_a_file(player)):
            name = player if isinstance(player, str) else Code.of(player).name
            player = serialization.record(Code(name))
        return {"agents": list(team.agents), "player": player, "sample": bool(team.sample)}

    return {name: recorded(x) if isinstance(x, Fixed) else list(x) for name, x in teams.items()}


def code_in_teams(value: Any) -> str | None:
    """The first "file.py:Name" among a config's teams."""
    teams = value.values() if isinstance(value, dict) else ()
    players = (x.get("player") for x in teams if isinstance(x, dict))
    return next((x for x in players if isinstance(x, str) and ".py:" in x), None)


def roles(teams: Teams | None) -> dict[str, Any]:
    """By agent, its team and its place there, or `None` if it is fixed."""
    return {
        agent: None if isinstance(team, Fixed) else (name, place)
        for name, team in (teams or {}).items()
        for place, agent in enumerate(_members(team))
    }


def fixed_players(teams: Any) -> dict[str, Any]:
    """By agent, each `Fixed` among `Teams`, or among a config's those that are not code."""
    players: dict[str, Any] = {}
    for name, team in (teams or {}).items():
        is_code = any(serialization.code_in(team)) or code_in_teams({name: team})
        if not is_code and isinstance(team := _team(name, team), Fixed):
            players |= dict.fromkeys(team.agents, team)
    return players


def lineup_of(teams: Teams | None, critic_only: Any) -> Lineup:
    named, players = {}, dict[str, Player]()
    for name, team in (teams or {}).items():
        if isinstance(team, Fixed):
            players |= {agent: player_of(team, agent, sample=False) for agent in team.agents}
        else:
            named[name] = team
    keys = [critic_only] if isinstance(critic_only, str) else critic_only
    return Lineup(named, players, wants_state=STATE in keys)
