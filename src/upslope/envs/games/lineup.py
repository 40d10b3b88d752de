"""Who learns in a game, and who is played by a script, a policy or at random."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upslope.core.errors import MisfitError, UpslopeError, brief, unknown_name, wrap_user_error
from upslope.core.game import OBSERVATION, STATE, Game
from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import ObservationKeys, key_of, nodes, unknown_key
from upslope.core.spaces import Space, Spaces

RANDOM = "random"
MOST_AGENTS = 1_000


@dataclass(frozen=True)
class Fixed:
    """Agents that do not learn, as an entry of `teams` or a player for `evaluate`.

    Args:
        agents: Their names.
        player: A `function(obs)` that returns an action, a `Policy` or its file, or "random".
        sample: Sample a policy's actions, instead of acting greedily.
    """

    agents: Sequence[str]
    player: Any
    _: KW_ONLY
    sample: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "agents", names_in(self.agents))


def names_in(agents: Any) -> tuple[str, ...]:
    """The members of a team, as text."""
    listed = [agents] if isinstance(agents, str | int) else agents
    if isinstance(listed, Mapping) or not (isinstance(listed, Iterable) and list(listed)):
        raise UpslopeError(f"A team must be a list of its agents' names, not {brief(agents)}.")
    return tuple(map(str, listed))


class Player(NamedTuple):
    """What plays a fixed agent: "random", a function, or a `Policy`."""

    source: Any
    sample: bool = False
    is_scored: bool = False
    """Whether it counts in the game's mean return, as a learning agent does."""

    @property
    def is_policy(self) -> bool:
        return hasattr(self.source, "init_carry")


@dataclass(frozen=True)
class Lineup:
    """What the user has said of a game's agents, before it is known who they are."""

    teams: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    players: Mapping[str, Player] = field(default_factory=dict)
    """By agent. One that is in a team too is stood in for, and still observed."""
    others: Player | None = None
    """Plays the agents that are not named. Without it they learn, unless `is_complete`."""
    is_complete: bool = False
    wants_state: bool = False
    opening_moves: int = 0
    """The moves at the start of each episode that fixed agents make at random."""


class Seating(NamedTuple):
    """A `Lineup` applied to a particular game: its teams, fixed players and joint spaces."""

    game: Game
    ids: tuple[Any, ...]
    """The game's own names for its agents, which need not be text."""
    spaces: Spaces
    """The joint spaces."""
    keys: ObservationKeys
    players: dict[str, Player]
    opening_moves: int

    @property
    def scored(self) -> list[int]:
        """The agents whose mean reward is the joint one: those that are not fixed, or all."""
        players = [self.players.get(agent) for agent in self.game.agents]
        return [i for i, x in enumerate(players) if not x or x.is_scored] or [*range(len(players))]

    def mask_layouts(self) -> dict[str, MaskLayout]:
        """A new layout for each agent's action mask."""
        joint: Any = self.spaces.action.gym
        return {x: MaskLayout(Space(joint[x], f"the action of {x}")) for x in self.game.agents}


def seated(lineup: Lineup, env: Any, ids: Sequence[Any], keys: ObservationKeys | None) -> Seating:
    """Apply a lineup to the game `env`, whose agents are `ids`. Raises if it does not fit."""
    by_name = {str(agent): agent for agent in ids}
    if not 0 < len(by_name) == len(ids) <= MOST_AGENTS:
        raise UpslopeError(
            f"A game needs from 1 to {MOST_AGENTS:,} agents with distinct names, not {brief(ids)}."
        )
    players = _players(lineup, list(by_name))
    in_teams = {agent for members in lineup.teams.values() for agent in members}
    learners = [x for x in by_name if x in in_teams or x not in players]
    actions = {name: _space_of(env, "action_space", agent) for name, agent in by_name.items()}
    for name, player in players.items():
        if player.is_policy and player.source.action_space != actions[name]:
            raise MisfitError(
                f"The policy for {name} acts in {player.source.action_space}, and that agent in "
                f"{actions[name]}."
            )
    raw = {name: _space_of(env, "observation_space", by_name[name]) for name in learners}
    own, joint_keys = _read(raw, keys or ObservationKeys())
    has_own_state = any(STATE in getattr(x, "spaces", ()) for x in own.values())
    teams = _teams(lineup, {name: (own[name], actions[name]) for name in learners})
    game = Game(tuple(by_name), teams, lineup.wants_state and not has_own_state)
    state = _state_space(env) if game.has_central_critic else None
    joint = game.observation_space(own, state), gym.spaces.Dict(list(actions.items()))
    spaces = game.settled(Spaces.of(*joint, joint_keys))
    return Seating(game, tuple(ids), spaces, joint_keys, players, lineup.opening_moves)


def _players(lineup: Lineup, agents: list[str]) -> dict[str, Player]:
    in_teams = [agent for members in lineup.teams.values() for agent in members]
    for name in (x for x in (*in_teams, *lineup.players) if x not in agents):
        raise unknown_name("agent", name, agents)
    unnamed = [x for x in agents if x not in in_teams and x not in lineup.players]
    if unnamed and lineup.is_complete and not lineup.others:
        raise UpslopeError(
            f"Nothing plays {', '.join(unnamed)}. Give each agent a policy, a function or "
            f'"random", as in {{**policy.agents, "{unnamed[0]}": "random"}}, or with --player '
            f"{unnamed[0]}=random."
        )
    return {**lineup.players, **(dict.fromkeys(unnamed, lineup.others) if lineup.others else {})}


def _state_space(env: Any) -> Any:
    """`state_space`; or where a game has `state()` and leaves that out, a Box of its shape."""
    if hasattr(env, "state_space") or not callable(getattr(env, "state", None)):
        return getattr(env, "state_space", None)
    with contextlib.suppress(NotImplementedError):
        env.reset(seed=0)
        return gym.spaces.Box(-np.inf, np.inf, np.shape(env.state()))
    return None


def _space_of(env: Any, kind: str, agent: Any) -> Any:
    try:
        space = getattr(env, kind)(agent)
    except Exception as error:
        raise wrap_user_error(f"{kind}({agent!r})", error) from error
    if not isinstance(space, gym.Space):
        raise UpslopeError(f"{kind}({agent!r}) must be a Gymnasium space, not {brief(space)}.")
    return space


def _read(raw: Mapping[str, Any], keys: ObservationKeys) -> tuple[dict[str, Any], ObservationKeys]:
    """Each agent's space as it is stored, and the joint space's sets. A key need not be in all."""
    if not raw:
        return {}, ObservationKeys()
    present = {agent: {key_of(path) for path, _ in nodes(space)} for agent, space in raw.items()}
    known = set().union(*present.values())
    for key in (x for x in (*keys.ignore, *(x.key for x in keys.sets)) if x not in known):
        raise unknown_key(key, known)
    own, joint_sets = {}, []
    for agent, space in raw.items():
        sets = tuple(x for x in keys.sets if x.key in present[agent])
        try:
            own[agent] = ObservationKeys((), sets, keys.ignore).applied(space)
            Space(own[agent], "observation")
        except UpslopeError as error:
            raise UpslopeError(f"{agent}: {error}") from None
        for rows in sets:
            key, valid = _joint_key(agent, rows.key), rows.valid and _joint_key(agent, rows.valid)
            joint_sets.append(dataclasses.replace(rows, key=key, valid=valid, action=None))
    return own, ObservationKeys((), tuple(joint_sets))


def _joint_key(agent: str, key: str) -> str:
    return key_of((OBSERVATION, agent, *filter(None, [key])))


def _teams(lineup: Lineup, spaces: Mapping[str, Any]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The teams that the user named, and then the other learners, grouped by equal spaces."""
    for name, members in lineup.teams.items():
        for agent in (x for x in members if spaces[x] != spaces[members[0]]):
            raise UpslopeError(
                f"The team {name} shares one policy, but {members[0]} has the spaces "
                f"{spaces[members[0]]} and {agent} has {spaces[agent]}. Split the team."
            )
    named = {agent for members in lineup.teams.values() for agent in members}
    groups: list[list[str]] = []
    for agent in (x for x in spaces if x not in named):
        if group := next((x for x in groups if spaces[x[0]] == spaces[agent]), None):
            group.append(agent)
        else:
            groups.append([agent])
    stems = [re.sub(r"[\W_]*\d+$", "", group[0]) for group in groups]
    uses, teams = Counter([*stems, *lineup.teams]), dict(lineup.teams)
    for stem, group in zip(stems, groups, strict=True):
        name = stem if stem and uses[stem] == 1 else group[0]
        if name in teams:
            raise UpslopeError(f"The team {name} has the name of an agent outside it. Rename it.")
        teams[name] = tuple(group)
    return tuple(teams.items())
