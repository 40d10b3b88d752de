"""From what the user gives for a game's agents to the players of a `Lineup`."""

import os
from collections.abc import Mapping
from typing import Any

from upslope.core.errors import UpslopeError, brief, unknown_name
from upslope.envs.games.lineup import RANDOM, Fixed, Lineup, Player
from upslope.envs.registry import load_object
from upslope.inference.policy import Policy, load, parts_of


def player_of(given: Any, agent: str | None, *, sample: bool) -> Player:
    """Read what the user gave to play `agent`. Of a joint policy, the agent's own is taken."""
    if isinstance(given, Fixed):
        return player_of(given.player, agent, sample=bool(given.sample))._replace(is_scored=False)
    if isinstance(given, str) and ".py:" in given:
        given = load_object(given)
    elif isinstance(given, str | os.PathLike) and given != RANDOM:
        given = load(given)
    if isinstance(given, Policy):
        if parts_of(given).game:
            if agent is None:
                raise UpslopeError("Give a game's joint policy as up.load(path), not as a path.")
            if agent not in (agents := given.agents):
                raise unknown_name("agent of that policy:", agent, agents)
            given = agents[agent]
    elif not (callable(given) or (isinstance(given, str) and given == RANDOM)):
        raise UpslopeError(
            f"{agent or 'An agent'} must be played by a Policy or its file, a function or "
            f'"random", not by {brief(given)}.'
        )
    return Player(given, sample, is_scored=True)


def with_players(policy: Policy, players: Mapping[str, Any]) -> Policy | dict[str, Any]:
    """What `evaluate` takes, for a policy and any players that join or replace its agents."""
    if not players:
        return policy
    if not parts_of(policy).game:
        raise UpslopeError(
            "Players join a game's joint policy, and this is a single agent's. Name a game's run, "
            "and give this file as one of its players."
        )
    return policy.agents | {
        agent: x if agent in policy.agents or isinstance(x, Fixed) else Fixed([agent], x)
        for agent, x in players.items()
    }


def complete_lineup(given: Any, *, sample: bool, opening_moves: int = 0) -> Lineup:
    """For playing: `given` maps agents to their players, is a joint policy, or plays them all."""
    if isinstance(given, Policy) and parts_of(given).game:
        given = given.agents
    if not isinstance(given, Mapping):
        return Lineup(others=player_of(given, None, sample=sample), opening_moves=opening_moves)
    players = {str(x): player_of(y, str(x), sample=sample) for x, y in given.items()}
    return Lineup(players=players, is_complete=True, opening_moves=opening_moves)
