"""What a run on a multi-agent game needs beyond one on a single agent's environment."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from upslope.addons.self_play import SelfPlay
from upslope.config.convert import Code
from upslope.core.errors import UpslopeError, brief
from upslope.core.game import STATE, Game
from upslope.envs.games.lineup import RANDOM, Fixed, Lineup, Player, names_in
from upslope.inference.game_players import player_of
from upslope.inference.policy_data import PolicyData
from upslope.io import serialization
from upslope.logging.metrics import Row
from upslope.runners.ray.config import Layout

Teams = Mapping[str, tuple[str, ...] | Fixed]

_COPY_STEPS_IN_TIME = 50_000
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
    if is_a_file(given.player):  # Environments may change the working directory.
        return dataclasses.replace(given, player=str(Path(given.player).expanduser().absolute()))
    return given


def is_a_file(player: Any) -> bool:
    is_text = isinstance(player, str) and player != RANDOM and ".py:" not in player
    return is_text or isinstance(player, os.PathLike)


def record_teams(teams: Teams) -> dict[str, Any]:
    """Plain data, in which a function, a `Policy` or "file.py:Name" is marked as code."""

    def recorded(team: Fixed) -> dict[str, Any]:
        player = team.player
        if not (player == RANDOM or is_a_file(player)):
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


def self_play_in(config: Any) -> SelfPlay | None:
    return next((x for x in config.addons if isinstance(x, SelfPlay)), None)


def copy_steps(config: Any) -> int:
    """The steps between the copies of a `RunConfig`'s pool."""
    self_play, steps = self_play_in(config), config.options.schedule_steps or config.options.steps
    if self_play and (self_play.period_steps or steps):
        return self_play.period_steps or math.ceil(steps / (2 * self_play.pool))
    return _COPY_STEPS_IN_TIME


def game_layout(config: Any) -> Layout:
    """Workers always keep in step, whatever the agent's usual mode."""
    ray, seeds = config.options.ray, config.options.seeds
    if ray.mode not in (None, "sync"):
        raise UpslopeError(
            "In a game, teams learn in turn from the play of their latest policies, so Ray runs "
            f"only in the mode sync, not {ray.mode}. Leave the mode out."
        )
    layout: Layout = ray.changed(mode="sync").layout(config.agent, seeds)
    return layout


def check_game(config: Any, game: Game | None) -> None:
    """Raise if a `RunConfig` asks for what a game, or the lack of one, rules out."""
    if game is None:
        if config.teams:
            raise UpslopeError("teams is for a multi-agent game, and this is none. Leave it out.")
        return
    if not game.teams:
        raise UpslopeError("Every agent is fixed, so none would learn. To play them, use evaluate.")
    if self_play_in(config) and len(game.learners) < 2:
        raise UpslopeError("SelfPlay needs at least two learning agents, to play each other.")
    options = config.options
    refused = {
        "data": config.data is not None and "a data set holds the experience of one agent",
        "Devices": options.devices > 1 and "its rollouts are put together outside the device",
        "TensorBoard's details": options.tensorboard_details
        and "they follow one agent's networks. tensorboard=True logs the scalars",
    }
    for name, reason in refused.items():
        if reason:
            raise UpslopeError(f"A multi-agent game cannot take {name}: {reason}.")


def check_game_init(config: Any, init: PolicyData) -> None:
    """A game starts only from a joint policy of its own teams and networks."""
    if not (config.game or init.game):
        return
    settings = config.agent.network_settings() | {"frame_stack": None}
    theirs = init.settings.network_settings() | {"frame_stack": None}
    if config.game != init.game or (config.agent.name, settings) != (init.settings.name, theirs):
        raise UpslopeError(
            "In a multi-agent game, init must be the joint policy of a run with the same agent, "
            "networks and teams, such as run.policy. A joint policy cannot start any other run."
        )


def returns_cancel(rows: Sequence[Row], game: Game) -> bool:
    """Whether the learning agents' returns have added up to zero all through training."""
    names = [f"episode/return/{agent}" for agent in game.learners]
    means = np.array([[row[name] for name in names] for row in rows if row["episode/count"]])
    return (
        bool(means.any()) and len(names) > 1 and abs(means.sum(1)).max() < 1e-5 * abs(means).max()
    )


def game_warnings(rows: Sequence[Row], game: Game) -> Iterator[str]:
    """What a seed's rows show to be amiss at the end of a run."""
    names = set[str]().union(*rows)
    if returns_cancel(rows, game) and "eval/return" not in names:
        yield (
            "the agents' returns add up to zero, so they say nothing of skill. Set eval_every, to "
            "play each side against random play."
        )
    for team, _ in game.teams if len(game.teams) > 1 else ():
        if not any(x.startswith("loss/") and x.endswith(f"/{team}") for x in names):
            yield (
                f"the team {team} has learned nothing: it made too few decisions for a rollout, or "
                "for its own warmup_steps. Train for longer, or lower those sizes."
            )
