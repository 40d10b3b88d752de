"""The policies inside an agent's state: one, or one for each member of a team."""

import dataclasses
from collections.abc import Callable
from typing import Any

from upslope.config.agent_config import AgentConfig
from upslope.core.interfaces import BuiltAgent
from upslope.inference.policy_data import PolicyData, PolicyMetadata, critic_names
from upslope.learning.joint import JointAgent
from upslope.registry import build, built
from upslope.rules.pruning import by_name, masked_names


class PolicyExtractor:
    """Makes policies that do not depend on the team or the add-ons that trained them."""

    def __init__(self, settings: AgentConfig, agent: BuiltAgent) -> None:
        self._agent, self._settings = agent, settings.member
        is_alone = settings.member is settings
        self._member = agent if is_alone else build(settings.member, agent.spaces)
        if isinstance(agent, JointAgent):  # Without the add-ons, and so without a pool.
            self._member = built(settings, agent.spaces, game=agent.game)

    def members(
        self,
        state: Any,
        metadata: PolicyMetadata,
        place: Callable[[Any], Any] = lambda snapshot: snapshot,
    ) -> list[PolicyData]:
        """Each member's current policy, with its arrays wherever `place` puts them."""
        snapshots = self._agent.policies(state)
        if isinstance(self._member, JointAgent):
            return [self._joint(self._member, state, snapshots[0], metadata)]
        pruned = sorted(by_name(snapshots[0].params).keys() & masked_names(state))
        metadata = metadata._replace(pruned=pruned)
        names = critic_names(self._member)
        critics = [{x: own[x] for x in names} for own in self._agent.critics(state)]
        return [
            PolicyData(self._settings, self._member, place(snapshot), metadata, place(own))
            for snapshot, own in zip(snapshots, critics, strict=True)
        ]

    def _joint(self, agent: Any, state: Any, snapshot: Any, metadata: PolicyMetadata) -> PolicyData:
        critics, pruned = {}, set[str]()
        for name, own in self._agent.critics(state)[0].items():
            critics[name] = {x: own[x] for x in critic_names(agent.teams[name])}
            pruned |= by_name(snapshot.teams[name].params).keys() & masked_names(state.teams[name])
        metadata = metadata._replace(pruned=sorted(pruned), game=dataclasses.asdict(agent.game))
        return PolicyData(self._settings, agent, snapshot, metadata, critics)
