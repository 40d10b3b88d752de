"""Agents by name, and built agents by what shapes them."""

import functools

from upslope.agents.ppo import PPO
from upslope.core.convert import plain_name
from upslope.core.errors import unknown
from upslope.core.protocols import Agent
from upslope.core.settings import Settings
from upslope.core.spaces import Spaces

AGENTS: dict[str, type[Settings]] = {agent.name: agent for agent in (PPO,)}


def settings_class(name: object) -> type[Settings]:
    """The settings of the agent with this name, in any letter case."""
    try:
        return AGENTS[plain_name(name).replace("_", "-")]
    except KeyError:
        raise unknown("agent", name, AGENTS) from None


def build(settings: Settings, spaces: Spaces) -> Agent:
    """The agent for resolved settings.

    Equal structures give the same object, so runners reuse its programs. Users' code is built
    afresh, since it may have changed under the same name.
    """
    structure = settings.structure()
    if any(map(callable, structure.values().values())):
        return structure.build(spaces)
    return _build_once(structure, spaces)


@functools.lru_cache(maxsize=16)
def _build_once(structure: Settings, spaces: Spaces) -> Agent:
    return structure.build(spaces)
