"""The policies inside an agent's state: one, or one for each member of a team."""

from collections.abc import Callable
from typing import Any

from upslope.agents.registry import build
from upslope.core.protocols import Agent
from upslope.core.settings import Settings
from upslope.rules.pruning import by_name, masked_names
from upslope.runs.policy import Origin, Trained


class Roster:
    """A policy knows nothing of the team or the add-ons that trained it."""

    def __init__(self, settings: Settings, agent: Agent) -> None:
        self._agent, self._settings = agent, settings.member
        is_alone = settings.member is settings
        self._member = agent if is_alone else build(settings.member, agent.spaces)

    def members(
        self, state: Any, origin: Origin, place: Callable[[Any], Any] = lambda snapshot: snapshot
    ) -> list[Trained]:
        """Each policy as it stands, with its arrays wherever `place` puts them."""
        snapshots = self._agent.policies(state)
        pruned = sorted(by_name(snapshots[0].params).keys() & masked_names(state))
        origin = origin._replace(pruned=pruned)
        return [Trained(self._settings, self._member, place(x), origin) for x in snapshots]
