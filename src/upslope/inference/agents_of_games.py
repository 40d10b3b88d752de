"""The policy of each team and each agent of a game, from the game's joint policy."""

from typing import Any

from upslope.core.game import AGENT_ID
from upslope.inference.policy_data import PolicyData
from upslope.registry import team_settings


def by_team(joint: PolicyData) -> dict[str, PolicyData]:
    """Each team's policy. It reads a member's observation and any additions, such as its index."""
    agent: Any = joint.agent
    return {
        view.name: PolicyData(
            team_settings(joint.settings, agent.game, view),
            agent.teams[view.name],
            joint.snapshot.teams[view.name],
            joint.metadata._replace(
                game=None,
                saw_masks=bool(joint.snapshot.saw_masks[view.name]),
                training_returns=None,
            ),
            joint.critics and joint.critics[view.name],
        )
        for view in agent.views
    }


def by_agent(joint: PolicyData) -> dict[str, PolicyData]:
    """Each agent's policy. Members of a team share weights, and differ only in their index."""
    agent: Any = joint.agent
    found = {}
    for view, team in zip(agent.views, by_team(joint).values(), strict=True):
        for place, member in enumerate(view.members):
            index = place if AGENT_ID in view.added else None
            role = {"index": index, "is_wrapped": view.is_wrapped} if view.added else None
            found[member] = team._replace(metadata=team.metadata._replace(role=role))
    return {name: found[name] for name in agent.game.learners}
