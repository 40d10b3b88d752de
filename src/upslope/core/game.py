"""A multi-agent game as one joint environment, and each team's view of that.

The joint action is a Dict by agent. The joint observation is a Dict of:

- "observation" and "reward", by learning agent. The reward is all since its last decision.
- "flags" [4, agents], whose rows are named below.
- "total" [agents], the returns so far.
- "state", the global state, if a central critic reads it and the game has one.
- "fault", by fixed agent, where compiled code reports an illegal action.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import Path, Set, key_of, nodes
from upslope.core.spaces import Space, Spaces
from upslope.core.transitions import TimeStep

ACTS, HAS_ACTED, TERMINATED, TRUNCATED = range(4)
"""Whether an agent decides now, has decided before in this episode, and has just ended."""
AGENT_ID, OBSERVATION, STATE = "agent_id", "observation", "state"
"""The keys that a team's observation may gain."""
RETURN, DECISIONS, INFO = "return", "decisions", "info"
"""The keys of the joint info. Each holds a dict by agent."""
OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}
"""The value that `outcomes` gives for each result."""


@dataclass(frozen=True)
class Game:
    """Who is in a game, and who learns together."""

    agents: tuple[str, ...]
    teams: tuple[tuple[str, tuple[str, ...]], ...]
    """The name and the members of each team that learns. A team shares one policy."""
    has_central_critic: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Game":
        """The inverse of `dataclasses.asdict`, also after JSON."""
        teams = tuple((str(name), tuple(map(str, members))) for name, members in values["teams"])
        return cls(tuple(map(str, values["agents"])), teams, bool(values["has_central_critic"]))

    @property
    def learners(self) -> tuple[str, ...]:
        members = {agent for _, team in self.teams for agent in team}
        return tuple(agent for agent in self.agents if agent in members)

    @property
    def sides(self) -> tuple[tuple[str, ...], ...]:
        """Who plays against whom: the teams, or if there is only one, its members."""
        teams = tuple(members for _, members in self.teams)
        return teams if len(teams) > 1 else tuple((agent,) for agent in self.learners)

    @property
    def description(self) -> str:
        teams = "; ".join(f"{name} ({', '.join(members)})" for name, members in self.teams)
        fixed = ", ".join(agent for agent in self.agents if agent not in self.learners)
        return f"Each of these teams learns one policy: {teams}." + (fixed and f" Fixed: {fixed}.")

    def observation_space(self, own: Mapping[str, Any], state: Any = None) -> gym.spaces.Dict:
        """The joint space, from each learning agent's own and any global state's."""
        count, number = len(self.agents), gym.spaces.Box(-np.inf, np.inf, (1,))
        fixed = [agent for agent in self.agents if agent not in self.learners]
        parts = {
            OBSERVATION: gym.spaces.Dict([(agent, own[agent]) for agent in self.learners]),
            "reward": gym.spaces.Dict([(agent, number) for agent in self.learners]),
            "flags": gym.spaces.MultiBinary((4, count)),
            "total": gym.spaces.Box(-np.inf, np.inf, (count,)),
            "fault": gym.spaces.Dict([(agent, gym.spaces.MultiDiscrete([1])) for agent in fixed]),
        }
        return gym.spaces.Dict([*parts.items(), *([] if state is None else [(STATE, state)])])

    def observation(
        self, own: Tree, rewards: Any, flags: Any, totals: Any, faults: Tree, state: Tree
    ) -> dict[str, Any]:
        """A joint observation, in NumPy or JAX. `rewards` and `totals` are [agents]."""
        return {
            OBSERVATION: own,
            "reward": dict(zip(self.agents, rewards[:, None], strict=True)),
            "flags": flags,
            "total": totals,
            "fault": faults,
            STATE: state,
        }

    def settled(self, joint: Spaces) -> Spaces:
        """Joint spaces whose messages name the agent, and in which a team shares its offsets."""
        leaves = {leaf.path: leaf for leaf in joint.observation.leaves}
        first = {agent: members[0] for _, members in self.teams for agent in members}

        def observed(leaf: Leaf) -> dict[str, Any]:
            kind, *rest = leaf.path
            if kind == OBSERVATION:
                offset = leaves[(kind, first[str(rest[0])], *rest[1:])].offset
                return {"name": _named(OBSERVATION, leaf.path[1:]), "offset": offset}
            names = {
                "reward": "reward of {}",
                "fault": "action by the player of {} that is masked, or",
            }
            return {"name": names[kind].format(*rest)} if kind in names else {}

        action = joint.action.changed(lambda leaf: {"name": _named("action", leaf.path)})
        return Spaces(joint.observation.changed(observed), action)


def _named(root: str, path: Path) -> str:
    keys = "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path[1:])
    return f"{root}{keys} of {path[0]}"


def outcomes(returns: Any) -> Any:
    """From returns [..., agents]: 1 above their mean, which is a win, 0 at it, and -1 below."""
    gaps = returns - returns.mean(axis=-1, keepdims=True)
    return np.sign(gaps) * (abs(gaps) > 1e-6 * abs(returns).max(axis=-1, keepdims=True))


def is_zero_sum(returns: Any) -> bool:
    """Whether the returns [episodes, agents] of several agents cancel in every episode."""
    cancel = abs(returns.sum(axis=-1)) <= 1e-6 * abs(returns).sum(axis=-1)
    return bool(returns.shape[-1] > 1 and len(returns) and cancel.all())


class TeamView:
    """Joint values [..., games] as ordinary ones [..., games * members], one stream per member."""

    def __init__(self, game: Game, name: str, joint: Spaces) -> None:
        self.name, self.members = name, dict(game.teams)[name]
        self.places = np.array([game.agents.index(agent) for agent in self.members])
        self._joint, whole = joint, joint.observation.gym
        assert isinstance(whole, gym.spaces.Dict)
        own = whole[OBSERVATION][self.members[0]]  # type: ignore[index]
        is_dict, added = isinstance(own, gym.spaces.Dict), dict[str, Any]()
        if len(self.members) > 1 and not (is_dict and AGENT_ID in own.spaces):
            added[AGENT_ID] = gym.spaces.Discrete(len(self.members))
        if game.has_central_critic:
            added[STATE] = whole.spaces.get(STATE, whole[OBSERVATION])
        self.added = tuple(added)
        self.keys = {*added, *(key_of(path) for path, _ in nodes(own))}
        """All that an agent's settings may name."""
        self.is_wrapped = bool(added) and not is_dict
        """Whether the agent's own observation has moved under the key "observation"."""
        parts = {OBSERVATION: own} if self.is_wrapped else own.spaces if added else {}
        self._space = gym.spaces.Dict([*parts.items(), *added.items()]) if added else own
        self._leaves = {leaf.path: leaf for leaf in joint.observation.leaves}
        layout = MaskLayout(joint.action).slices
        self._mask_columns = np.array(
            [
                [i for x, span in layout.items() if x.path[0] == agent for i in _range(span)]
                for agent in self.members
            ],
            np.int32,
        )

    @cached_property
    def spaces(self) -> Spaces:
        """The spaces of the team's policy."""

        def stored(leaf: Leaf) -> dict[str, Any]:
            source = self._source(leaf, self.members[0])
            return {"offset": source.offset if source else None}

        action = self._joint.action.gym[self.members[0]]  # type: ignore[index]
        return Spaces(Space(self._space, "observation").changed(stored), Space(action, "action"))

    def own_key(self, key: str) -> str:
        """A key of an agent's observation, as it is in the team's."""
        return key_of((OBSERVATION, *filter(None, [key]))) if self.is_wrapped else key

    def own_set(self, rows: Set) -> Set:
        valid = rows.valid and self.own_key(rows.valid)
        return dataclasses.replace(rows, key=self.own_key(rows.key), valid=valid)

    def flags(self, obs: Tree, row: int) -> Any:
        """A row of the joint "flags", such as `ACTS`, with one stream per member."""
        return self.streams(obs["flags"][..., row, self.places] != 0, obs["flags"].ndim - 2)

    def timestep(self, obs: Tree, mask: Any, xp: ModuleType) -> TimeStep:
        """What each member would see, if it were to decide."""
        axes = mask.ndim - 1

        def stacked(leaf: Leaf) -> Any:
            parts = [
                source.pick(obs)
                if (source := self._source(leaf, agent))
                else xp.full(mask.shape[:axes], index, np.int32)
                for index, agent in enumerate(self.members)
            ]
            return self.streams(xp.stack(parts, axes), axes)

        first = ~self.flags(obs, HAS_ACTED)
        rewards = xp.concatenate([obs["reward"][agent] for agent in self.members], axes)
        return TimeStep(
            self.spaces.observation.map(stacked),
            self.streams(mask[..., self._mask_columns], axes),
            first,
            xp.where(first, np.float32(0), self.streams(rewards, axes)),
        )

    def actions(self, joint: Tree, axes: int) -> Tree:
        """The members' parts of NumPy joint actions, which have `axes` batch axes."""
        parts = (joint[agent] for agent in self.members)
        return self.spaces.action.map(lambda _, *x: self.streams(np.stack(x, axes), axes), *parts)

    @staticmethod
    def streams(x: Any, axes: int) -> Any:
        """Merges the last of `axes` batch axes, the games, with the members after it."""
        games, members, *rest = x.shape[axes - 1 :]
        return x.reshape(*x.shape[: axes - 1], games * members, *rest)

    def _source(self, leaf: Leaf, agent: str) -> Leaf | None:
        """The joint leaf that a member's comes from. Its index comes from none."""
        if not (leaf.path and leaf.path[0] in self.added):
            return self._leaves[(OBSERVATION, agent, *leaf.path[self.is_wrapped :])]
        if leaf.path[0] == AGENT_ID:
            return None
        return self._leaves.get(leaf.path) or self._leaves[(OBSERVATION, *leaf.path[1:])]


def _range(span: slice) -> range:
    return range(span.start, span.stop)
