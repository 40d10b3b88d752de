"""The contents of a policy, and acting with them in a batch of environments."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from upslope.backend.jit import jit
from upslope.backend.programs import Executable, Program
from upslope.config.agent_config import AgentConfig
from upslope.core.bundling import Bundling
from upslope.core.errors import UpslopeError
from upslope.core.game import AGENT_ID, OBSERVATION, Game
from upslope.core.interfaces import Actor, BuiltAgent, Params
from upslope.core.leaf import Leaf, Tree
from upslope.core.observation_keys import is_under, key_of
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.spaces import Space, Spaces
from upslope.core.transitions import TimeStep
from upslope.envs import atari
from upslope.learning.joint import JointAgent
from upslope.maths.normalizer import Normalizer
from upslope.nets.encoder import statistics_in


class PolicyMetadata(NamedTuple):
    """Where a policy came from."""

    env: Any
    env_kwargs: Any
    """As given. In a policy from a file, the private ones are `serialization.WITHHELD`."""
    seed: int
    steps: int
    saw_masks: bool
    eval_return: float | None = None
    preprocessing: str | None = None
    """What was done to the environment's observations before the agent saw them."""
    pruned: Sequence[str] = ()
    """The names of the weights that were open to pruning."""
    screen: Sequence[int] | None = None
    """The shape of the observations before the preprocessing."""
    episode_steps: float = 0
    """About the length of the longest episodes in training."""
    training_returns: Sequence[float] | None = None
    """The mean and the standard deviation of the last training returns."""
    game: Mapping[str, Any] | None = None
    """For the joint policy of a game's teams, the values of its `Game`."""
    role: Mapping[str, Any] | None = None
    """For one agent of a game: any "index" in its team, and if its observation "is_wrapped"."""

    def values(self) -> dict[str, Any]:
        """The fields as a file holds them, with `game` and `role` left out unless they are set."""
        unused = {name for name in ("game", "role") if getattr(self, name) is None}
        return {name: x for name, x in self._asdict().items() if name not in unused}


class PolicyData(NamedTuple):
    """The contents of a `Policy`."""

    settings: AgentConfig
    agent: BuiltAgent
    snapshot: Any
    metadata: PolicyMetadata
    critics: Params | None = None
    """The further groups that values are computed with. `None` if its file left them out."""

    @property
    def game(self) -> Game | None:
        """The game, if this is its joint policy. `agent` is then a `JointAgent`."""
        return None if self.metadata.game is None else Game.of(self.metadata.game)

    @property
    def critic_only(self) -> tuple[str, ...]:
        return () if self.metadata.game else tuple(getattr(self.settings.member, "critic_only", ()))

    @property
    def raw_spaces(self) -> Spaces:
        """`spaces` as the environment has them, without what a team adds."""
        spaces, role = self.spaces, self.metadata.role
        if not role:
            return spaces
        space = spaces.observation.without((AGENT_ID,) * (role["index"] is not None))
        if role["is_wrapped"]:
            leaves = [replace(x, path=x.path[1:]) for x in space.declared_leaves]
            space = Space(space.gym[OBSERVATION], space.name, leaves)  # type: ignore[index]
        return spaces._replace(observation=space)

    def require_one_agent(self) -> None:
        if game := self.game:
            raise UpslopeError(
                "This is the joint policy of a game. Take an agent's own, as in "
                f'policy.agents["{game.learners[0]}"], or run.agents.'
            )

    def given(self, obs: Any, lead: tuple[int, ...], xp: ModuleType) -> Any:
        """A user's observations, with the batch axes `lead`, as the agent reads them."""
        self.require_one_agent()
        if not (role := self.metadata.role):
            return self.prepared(obs, len(lead), xp)
        parts = obs if isinstance(obs, Mapping) else {OBSERVATION: obs}
        index = role["index"]
        return {**parts, **({} if index is None else {AGENT_ID: xp.full(lead, index, np.int32)})}

    @property
    def spaces(self) -> Spaces:
        """The spaces that the policy acts on, without the keys that only critics read."""
        spaces = self.agent.spaces
        return spaces._replace(observation=spaces.observation.without(self.critic_only))

    def with_critics(self) -> Any:
        """The snapshot, with the critics among its weights."""
        return with_groups(self.snapshot, self.critics or {}, by_team=bool(self.metadata.game))

    def completed(self, timestep: TimeStep) -> TimeStep:
        """The timestep, with zeros for the keys that only critics read."""
        if not (keys := self.critic_only):
            return timestep
        space = self.agent.spaces.observation
        blank = space.blank(len(timestep.first))
        obs = space.map(lambda x: x.pick(blank if is_under(x.path, keys) else timestep.obs))
        return timestep._replace(obs=obs)

    def prepared(self, obs: Any, batch_axes: int, xp: ModuleType) -> Any:
        """Observations after any Atari preprocessing, unless they have had it already."""
        if self.metadata.preprocessing == atari.NAME and atari.is_screen(
            np.shape(obs)[batch_axes:]
        ):
            in_colour = len(self.agent.spaces.observation.leaves[0].shape) == 3
            return atari.shrink(xp.asarray(obs), xp, in_colour=in_colour)
        return obs

    @property
    def normalizers(self) -> dict[Leaf, Normalizer]:
        """The normalizer of each Box observation that is no image, if it has one."""
        boxes = [leaf for leaf in self.agent.spaces.observation.leaves if leaf.kind == "box"]
        sets = [rows.key for rows in self.settings.values().get("sets", ())]
        pairs = zip(boxes, statistics_in(self.snapshot).observations.boxes, strict=False)
        return {
            leaf: x for leaf, x in pairs if x.mean.shape == leaf.shape[key_of(leaf.path) in sets :]
        }


def with_groups(snapshot: Any, groups: Params, *, by_team: bool) -> Any:
    """A snapshot with more parameter groups. A game's has them for each team."""
    if not by_team:
        return snapshot._replace(params=snapshot.params | groups)
    teams = {x: with_groups(y, groups.get(x, {}), by_team=False) for x, y in snapshot.teams.items()}
    return snapshot._replace(teams=teams)


def split_critics(agent: Any, snapshot: Any) -> tuple[Any, Params]:
    """The inverse of `PolicyData.with_critics`."""
    if not isinstance(agent, JointAgent):
        params = dict(snapshot.params)
        critics = {name: params.pop(name) for name in critic_names(agent)}
        return snapshot._replace(params=params), critics
    pairs = {name: split_critics(team, snapshot.teams[name]) for name, team in agent.teams.items()}
    teams, critics = ({name: pair[i] for name, pair in pairs.items()} for i in range(2))
    return snapshot._replace(teams=teams), critics


class BatchedPolicy:
    """A policy acting in a batch of environments, with its hidden state and random stream."""

    def __init__(self, trained: PolicyData, size: int, seed: int) -> None:
        self._weights, structure = jax.tree.flatten(trained.snapshot)
        self._prepared, self._completed = trained.prepared, trained.completed
        self._program = _act_program(trained.agent.actor, trained.agent.spaces, structure)
        self._bundling = Bundling(trained.agent.spaces.observation)
        self._acts: dict[bool, Executable] = {}
        self._action = trained.agent.spaces.action
        self._carry = trained.agent.actor.init_carry(size)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Restart the random stream."""
        self._key, self._calls = key_data(seed, Stream.SAMPLING), 0

    def act(self, timestep: TimeStep, *, sample: bool) -> Tree:
        """Internal actions for the batch."""
        action, self._carry = self.act_from(self._carry, timestep, sample=sample)
        return action

    @property
    def carry(self) -> Any:
        return self._carry

    def act_from(self, carry: Any, timestep: TimeStep, *, sample: bool) -> tuple[Tree, Any]:
        """Internal actions and the next carry, from the caller's carry."""
        timestep = self._completed(TimeStep(self._prepared(timestep.obs, 1, np), *timestep[1:]))
        self._calls = (self._calls + sample) % 2**32
        draw = np.array([*self._key, self._calls], np.uint32) if sample else None
        bundled = self._bundling.bundled(timestep.obs), *timestep[1:]
        arguments = self._weights, carry, bundled, draw
        if sample not in self._acts:
            self._acts[sample] = self._program.compile(*arguments)
        action, after = self._acts[sample](*arguments)
        return self._action.map(lambda _, x: np.asarray(x), action), after or carry


@functools.lru_cache(maxsize=16)
def _act_program(actor: Actor, spaces: Spaces, structure: Any) -> Program:
    """The compiled `act`. Its arguments are flat, as each pytree node costs time on every call."""

    def act(weights: Any, carry: Any, bundled: Any, draw: Any) -> Any:
        """`draw` is a raw key and a count, or `None` for greedy actions."""
        timestep = TimeStep(Bundling(spaces.observation).apart(bundled[0]), *bundled[1:])
        words = np.zeros(3, np.uint32) if draw is None else draw
        key, snapshot = (
            jax.random.fold_in(as_key(words[:2]), words[2]),
            structure.unflatten(weights),
        )
        action, carry, _ = actor.act(snapshot, carry, timestep, key, explore=draw is not None)
        return action, carry if any(x.size for x in jax.tree.leaves(carry)) else None

    return Program(jit(act), actor, spaces, str(structure))


def critic_names(agent: BuiltAgent) -> list[str]:
    """The groups that a policy's `critics` hold."""
    actor: Any = agent.actor
    return list(actor.networks.critics)
