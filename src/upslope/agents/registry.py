"""Agents by name, and built agents by what shapes them."""

import functools
import re
from collections.abc import Sequence

import jax
import numpy as np

from upslope.agents.a2c import A2C
from upslope.agents.a3c import A3C
from upslope.agents.dice.settings import DiCE
from upslope.agents.dqn import DQN
from upslope.agents.impala import IMPALA
from upslope.agents.options.critic import OptionCritic
from upslope.agents.options.eigen import EigenoptionCritic
from upslope.agents.ppo import PPO
from upslope.agents.pqn import PQN
from upslope.agents.sac import SAC
from upslope.agents.td3 import DDPG, TD3
from upslope.agents.trpo import TRPO
from upslope.config.convert import plain_name
from upslope.config.fields import AgentConfig
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, unknown_name
from upslope.core.interfaces import BuiltAgent
from upslope.core.prng import as_key
from upslope.core.spaces import Spaces
from upslope.learning.algorithm import Addon

_ALONE = PPO(), TRPO(), A2C(), IMPALA(), A3C(), DQN(), PQN(), DDPG(), TD3(), SAC()
_TEAMS, _WITH_OPTIONS = (DiCE(PPO()), DiCE(SAC())), (OptionCritic(), EigenoptionCritic())
AGENTS: dict[str, AgentConfig] = {x.name: x for x in (*_ALONE, *_TEAMS, *_WITH_OPTIONS)}
"""Each agent's default settings."""


def defaults_of(name: object) -> AgentConfig:
    """The default settings of the agent with this name, in any letter case."""
    try:
        return AGENTS[plain_name(name).replace("_", "-")]
    except KeyError:
        if plain_name(name) in ("apex", "ape_x"):
            raise UpslopeError("Ape-X is dqn on Ray: train dqn ENV --ray-workers N") from None
        if re.search(r":|-v\d+$", str(name)):
            raise UpslopeError(f"Name the agent first, and then the environment {name}.") from None
        raise unknown_name("agent", name, AGENTS) from None


def all_schedules(settings: AgentConfig, addons: Sequence[Addon]) -> dict[str, Linear]:
    """The schedules of an agent and its add-ons."""
    return settings.schedules() | {
        name: x for addon in addons for name, x in addon.schedules().items()
    }


def build(settings: AgentConfig, spaces: Spaces, addons: Sequence[Addon] = ()) -> BuiltAgent:
    """The agent for resolved settings.

    Equal structures give the same object, so runners reuse its programs. Users' code is built
    afresh, since it may have changed under the same name.
    """
    settings.require_fit(spaces)
    structure = settings.structure()
    has_code = any(map(callable, structure.values().values()))
    agent = structure.build(spaces) if has_code else _build_once(structure, spaces)
    if addons:
        agent = agent.with_addons(addons)
        hyperparameters = {
            name: np.float32(line.start) for name, line in all_schedules(settings, addons).items()
        }
        jax.eval_shape(
            agent.init, as_key(np.zeros(2, np.uint32)), hyperparameters
        )  # Refuses the unsound.
    return agent


@functools.lru_cache(maxsize=16)
def _build_once(structure: AgentConfig, spaces: Spaces) -> BuiltAgent:
    return structure.build(spaces)
