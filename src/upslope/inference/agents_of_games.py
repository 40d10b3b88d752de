"""The policy of each agent of a game, from the game's joint policy."""

from typing import Any

from upslope.core.game import AGENT_ID
from upslope.inference.policy_data import PolicyData
from upslope.learning.joint import JointAgent
from upslope.registry import team_settings


def by_agent(joint: PolicyData) -> dict[str, PolicyData]:
    """Members of a team share their arrays, and differ in the index that they give the network."""
    agent: Any = joint.agent
    assert isinstance(agent, JointAgent)
    found = {}
    for view in agent.views:
        settings, name = team_settings(joint.settings, agent.game, view), view.name
        metadata = joint.metadata._replace(
            game=None, saw_masks=bool(joint.snapshot.saw_masks[name]), training_returns=None
        )
        for index, member in enumerate(view.members):
            role = {
                "index": index if AGENT_ID in view.added else None,
                "is_wrapped": view.is_wrapped,
            }
            found[member] = PolicyData(
                settings,
                agent.teams[name],
                joint.snapshot.teams[name],
                metadata._replace(role=role if view.added else None),
                joint.critics and joint.critics[name],
            )
    return {name: found[name] for name in agent.game.learners}
