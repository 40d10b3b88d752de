"""The teams of a game as one agent, on its joint spaces. Each team is an ordinary built agent."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.game import ACTS, Game, TeamView
from upslope.core.interfaces import Actor, BuiltAgent, Hyperparameters, Params
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.core.transitions import TimeStep, where_rows

_DRAW_STREAM, _TEAM_STREAM = 2**25, 2**26


class Pool(NamedTuple):
    """Frozen snapshots by team, stacked, and how many have ever been put in."""

    snapshots: dict[str, Any]
    added: Array


class JointState(NamedTuple):
    """Each team's state, or when used as a snapshot, each team's snapshot."""

    teams: dict[str, Any]
    saw_masks: dict[str, Any]
    pool: Pool | None = None


class JointCarry(NamedTuple):
    teams: dict[str, Any]
    """Each team's carries, [games, members, ...]."""
    opponent: Any
    """The index in the pool of the frozen opponent that plays this episode."""
    learns: Any
    """[games, agents]: whether the current policy plays the agent, and not that opponent."""


@dataclass(frozen=True)
class JointActor:
    """Acts for all teams. Every member acts at every step, but only its decisions count."""

    game: Game
    spaces: Spaces
    actors: tuple[Actor, ...]
    pool_share: float = 0

    @cached_property
    def views(self) -> list[TeamView]:
        return [TeamView(self.game, name, self.spaces) for name, _ in self.game.teams]

    def init_carry(self, num_envs: int) -> JointCarry:
        teams = {
            name: _by_game(actor.init_carry(num_envs * len(members)), num_envs)
            for (name, members), actor in zip(self.game.teams, self.actors, strict=True)
        }
        learns = np.ones((num_envs, len(self.game.agents)), bool)
        return JointCarry(teams, np.zeros(num_envs, np.int32), learns)

    def act(
        self, snapshot: Any, carry: JointCarry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, JointCarry, Any]:
        """The extras hold each team's own and its carries from before, and `JointCarry.learns`."""
        games, pool = len(timestep.first), snapshot.pool
        carry = self._with_opponents(pool, carry, timestep.first, key) if pool else carry
        joint = self.spaces.action.map(
            lambda x: jnp.zeros((games, *x.shape), jnp.float32 if x.kind == "box" else jnp.int32)
        )
        carries, recorded = {}, {}
        for index, (view, actor) in enumerate(zip(self.views, self.actors, strict=True)):
            name, act = view.name, partial(actor.act, explore=explore)
            own, before = view.timestep(timestep.obs, timestep.mask, jnp), carry.teams[name]
            streams = jax.tree.map(partial(view.streams, axes=1), before)
            result = act(snapshot.teams[name], streams, own, _team_key(key, index))
            action, after, extras = _by_game(result, games)
            if pool:
                copies = jax.tree.map(lambda x: x[carry.opponent], pool.snapshots[name])
                keys = jax.random.split(jax.random.fold_in(key, _DRAW_STREAM + 1 + index), games)
                frozen = jax.vmap(act)(copies, before, _by_game(own, games), keys)
                action, after = _where(carry.learns[:, view.places], (action, after), frozen[:2])
            acts = _by_game(view.flags(timestep.obs, ACTS), games)
            carries[name], recorded[name] = _where(acts, after, before), (extras, before)
            for place, agent in enumerate(view.members):
                joint[agent] = jax.tree.map(lambda x, i=place: x[:, i], action)
        return joint, carry._replace(teams=carries), (recorded, carry.learns)

    def _with_opponents(
        self, pool: Pool, carry: JointCarry, first: Array, key: Array
    ) -> JointCarry:
        """A new episode draws whether it meets the pool, which copy, and the side that learns."""
        keys = jax.random.split(jax.random.fold_in(key, _DRAW_STREAM), 3)
        sides = jnp.array([[x in side for x in self.game.agents] for side in self.game.sides])
        filled = jnp.minimum(pool.added, len(jax.tree.leaves(pool.snapshots)[0]))
        opponent = jax.random.randint(keys[0], first.shape, 0, filled, jnp.int32)
        learns = sides[jax.random.randint(keys[1], first.shape, 0, len(sides))]
        learns |= (jax.random.uniform(keys[2], first.shape) >= self.pool_share)[:, None]
        return JointCarry(carry.teams, *_where(first, (opponent, learns), carry[1:]))


@dataclass(frozen=True, eq=False)
class JointAgent:
    """A game's teams as one agent. An iteration is one team's rollout; all have the same size."""

    actor: JointActor
    teams: Mapping[str, BuiltAgent]
    num_envs: int
    pool_size: int = 0
    info_keys = ()

    @property
    def spaces(self) -> Spaces:
        return self.actor.spaces

    @property
    def game(self) -> Game:
        return self.actor.game

    @property
    def views(self) -> list[TeamView]:
        return self.actor.views

    @property
    def rollout_shape(self) -> tuple[int, int]:
        """The decisions in a rollout for each game, and the games."""
        steps, streams = next(iter(self.teams.values())).rollout_shape
        return steps * streams // self.num_envs, self.num_envs

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for team in self.teams.values() for note in team.notes))

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        return {}

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        teams = {
            name: team.init(_team_key(key, i), hyperparameters, snapshot and snapshot.teams[name])
            for i, (name, team) in enumerate(self.teams.items())
        }
        state = JointState(teams, dict.fromkeys(teams, jnp.bool(False)))
        if not self.pool_size:
            return state
        copies = jax.tree.map(
            lambda x: jnp.repeat(x[None], self.pool_size, 0), self.snapshot(state).teams
        )
        return state._replace(pool=Pool(copies, jnp.int32(1)))

    def init_replay(self) -> Any:
        replays = {name: team.init_replay() for name, team in self.teams.items()}
        return replays if jax.tree.leaves(replays) else None

    def snapshot(self, state: JointState) -> JointState:
        return state._replace(teams={x: y.snapshot(state.teams[x]) for x, y in self.teams.items()})

    def policies(self, state: JointState) -> list[JointState]:
        return [self.snapshot(state)._replace(pool=None)]

    def critics(self, state: JointState) -> list[Params]:
        return [{name: team.critics(state.teams[name])[0] for name, team in self.teams.items()}]

    def with_copy(self, state: JointState) -> JointState:
        """The state with the current policies in the pool, in place of the oldest."""
        assert state.pool
        (copies, count), now = state.pool, self.snapshot(state).teams
        copies = jax.tree.map(lambda x, y: x.at[count % self.pool_size].set(y), copies, now)
        return state._replace(pool=Pool(copies, count + 1))


def _team_key(key: Array, index: int) -> Array:
    """A team's own key. The first team has `key` itself, as a single agent would."""
    return jax.random.fold_in(key, _TEAM_STREAM + index) if index else key


def _by_game(tree: Any, games: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(games, len(x) // games, *x.shape[1:]), tree)


def _where(flags: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(partial(where_rows, flags, xp=jnp), new, old)
