"""Agents by name, and a cache of built agents by structure."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from upslope.addons.self_play import SelfPlay
from upslope.agents.a2c import A2C
from upslope.agents.a3c import A3C
from upslope.agents.bc import BC
from upslope.agents.crossq import CrossQ
from upslope.agents.dice.team import DiCE
from upslope.agents.dqn import DQN
from upslope.agents.impala import IMPALA
from upslope.agents.iql import IQL
from upslope.agents.options.eigenoption_critic import EigenoptionCritic
from upslope.agents.options.option_critic import OptionCritic
from upslope.agents.ppo import PPO
from upslope.agents.pqn import PQN
from upslope.agents.sac import SAC
from upslope.agents.simba_v2 import SimbaV2
from upslope.agents.td3 import DDPG, TD3
from upslope.agents.tqc import TQC
from upslope.agents.trpo import TRPO
from upslope.backend import patches
from upslope.config.agent_config import REGISTERED, AgentConfig, is_built_in
from upslope.config.convert import plain_name
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, unknown_name
from upslope.core.game import STATE, Game, TeamView
from upslope.core.interfaces import BuiltAgent
from upslope.core.observation_keys import unknown_key
from upslope.core.prng import as_key
from upslope.core.spaces import Spaces
from upslope.envs.registry import load_object
from upslope.learning.addon import Addon
from upslope.learning.joint import JointActor, JointAgent

_ALONE = PPO(), TRPO(), A2C(), IMPALA(), A3C(), DQN(), PQN(), DDPG(), TD3(), SAC()
_ON_SAC = CrossQ(), TQC(), SimbaV2()
_TEAMS, _WITH_OPTIONS = (DiCE(PPO()), DiCE(SAC())), (OptionCritic(), EigenoptionCritic())
ONLINE_AGENTS: dict[str, AgentConfig] = {
    x.name: x for x in (*_ALONE, *_ON_SAC, *_TEAMS, *_WITH_OPTIONS)
}
AGENTS = ONLINE_AGENTS | {x.name: x for x in (BC(), IQL())}
"""The built-in agents, with their default settings."""


def agent_name(name: object) -> str:
    """A name as it is registered, from any letter case."""
    return plain_name(name).replace("_", "-")


def defaults_of(name: object) -> AgentConfig:
    """The built-in or registered agent of this name, with its default settings."""
    if (key := agent_name(name)) in AGENTS.keys() | REGISTERED.keys():
        return AGENTS.get(key) or REGISTERED[key]()
    if key in ("apex", "ape-x"):
        raise UpslopeError("Ape-X is dqn on Ray: train dqn ENV --ray-workers N")
    if key == "auto":
        raise UpslopeError("auto has no settings of its own: it chooses once train is called.")
    if re.search(r":|-v\d+$", str(name)):
        raise UpslopeError(f"Name the agent first, and then the environment {name}.")
    raise unknown_name("agent", name, {"auto", *AGENTS, *REGISTERED})


def names_agent(word: str) -> bool:
    """Whether a word on the command line is an agent, and so no environment."""
    if not word.rpartition(":")[0].endswith(".py"):
        return agent_name(word) in {"auto", "apex", "ape-x", *AGENTS, *REGISTERED}
    found = load_object(word)
    return issubclass(found if isinstance(found, type) else type(found), AgentConfig)


def given_agent(reference: Any) -> Any:
    """An `agent` argument, with "file.py:Name" imported. That names a class or an instance."""
    if not (isinstance(reference, str) and reference.rpartition(":")[0].endswith(".py")):
        return reference
    found = load_object(reference)
    if isinstance(found, type) and issubclass(found, AgentConfig):
        return found()
    if not isinstance(found, AgentConfig):
        raise UpslopeError(
            f"{reference} is no agent: it does not derive from OnPolicy, OffPolicy or Offline. "
            "Name the agent first, and then the environment."
        )
    return found


def all_schedules(agent: AgentConfig, addons: Sequence[Addon]) -> dict[str, Linear]:
    """The traced hyperparameters of an agent and of its add-ons."""
    added = {name: x for addon in addons for name, x in addon.schedules().items()}
    for name in added.keys() & agent.values().keys():
        raise UpslopeError(f"An add-on uses the name {name!r}. Rename that setting of the agent.")
    return agent.schedules() | added


def build(agent: AgentConfig, spaces: Spaces, addons: Sequence[Addon] = ()) -> BuiltAgent:
    """Join a resolved agent to its learner and its add-ons.

    Equal structures give the same object, so runners reuse its programs. Users' code is built
    afresh, since what it computes may have changed under the same name.
    """
    agent.validate(spaces)
    structure = agent.structure()
    is_ours = is_built_in(type(agent)) and is_built_in(type(agent.member))
    is_ours &= not any(map(callable, structure.values().values()))
    patched = patches.count()
    result = _build_once(structure, spaces, patched) if is_ours else structure.build(spaces)
    if addons:
        result = result.with_addons(addons)
        starts = {name: np.float32(x.start) for name, x in all_schedules(agent, addons).items()}
        jax.eval_shape(result.init, as_key(np.zeros(2, np.uint32)), starts)  # Raises if unsound.
    return result


def built(
    agent: AgentConfig, spaces: Spaces, addons: Sequence[Addon] = (), game: Game | None = None
) -> Any:
    """The agent from `build`, or for a game the `JointAgent` from `build_joint`."""
    return build_joint(agent, game, spaces, addons) if game else build(agent, spaces, addons)


def build_joint(
    agent: AgentConfig, game: Game, spaces: Spaces, addons: Sequence[Addon] = ()
) -> JointAgent:
    """`build` for each team of a game with these joint spaces."""
    self_play = next((x for x in addons if isinstance(x, SelfPlay)), None)
    addons, teams = [x for x in addons if x is not self_play], {}
    for addon in (x for x in addons if x.refuses_games):
        raise UpslopeError(f"A game cannot take {type(addon).__name__}: {addon.refuses_games}.")
    if agent.member is not agent:
        raise UpslopeError("A game cannot take DiCE: its members divide the environments.")
    views = [TeamView(game, name, spaces) for name, _ in game.teams]
    known = {key for view in views for key in view.keys}
    for key in (x for x in agent.values()["critic_only"] if x not in known):
        raise unknown_key(key, known | {STATE})
    for view in views:
        try:
            teams[view.name] = build(team_settings(agent, game, view), view.spaces, addons)
        except UpslopeError as error:
            raise UpslopeError(f"The team {view.name}: {error}") from error
        for key in teams[view.name].info_keys:
            raise UpslopeError(
                f'The agent or an add-on reads info["{key}"], and in a game one decision may span '
                "several steps, each with an info of its own. Put it in the observation or reward."
            )
    actors, share = tuple(x.actor for x in teams.values()), self_play.share if self_play else 0
    actor, num_envs = JointActor(game, spaces, actors, share), agent.values()["num_envs"]
    return JointAgent(actor, teams, num_envs, self_play.pool if self_play else 0)


def team_settings(agent: AgentConfig, game: Game, view: TeamView) -> AgentConfig:
    """The agent's settings for one team of a game.

    Its rollouts have a column for each member in each game. Smaller teams have longer rollouts, so
    that all hold as many rows.
    """
    values, sizes = agent.values(), [len(members) for _, members in game.teams]
    unit, size = math.lcm(*sizes), len(view.members)
    rows = unit * math.ceil(values["rollout_steps"] * max(sizes) / unit)
    own = [
        x if x in view.added else view.own_key(x) for x in values["critic_only"] if x in view.keys
    ]
    return agent.changed(
        num_envs=values["num_envs"] * size,
        rollout_steps=rows // size,
        ignore=(),
        critic_only=own,
        sets=[view.own_set(x) for x in values["sets"] if x.key in view.keys],
    ).resolved(None)


@functools.lru_cache(maxsize=16)
def _build_once(structure: AgentConfig, spaces: Spaces, _patches: int) -> BuiltAgent:
    return structure.build(spaces)
