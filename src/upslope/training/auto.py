"""The agent "auto", which stands for a choice that is made once the environment is known."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from upslope.addons.hindsight import Hindsight
from upslope.agents.bc import BC
from upslope.agents.dqn import DQN
from upslope.agents.iql import IQL
from upslope.agents.ppo import PPO
from upslope.agents.sac import SAC
from upslope.config.agent_config import AgentConfig
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.spaces import Spaces
from upslope.nets.action_spaces import DiscreteActions, action_parts, actions_of
from upslope.nets.preprocessing import layout_of

DEFAULT_STEPS, OFFLINE_STEPS, GAME_STEPS = 50_000, 20_000, 500_000
_MOST_REPLAY_STEPS = {"compiled": 200_000, "Python": 1_000_000}
"""Beyond these budgets, PPO learns as much in a small part of the time."""
_MOST_UPDATES = 250_000
_MOST_IMAGE_UPDATES_PER_STEP = 0.25
_FEW_ACTIONS = 2
"""With so few continuous actions values are soon learned, and more updates fit rewards' noise."""
_MOST_CHOICES = 256
"""More combinations of discrete actions than this are each tried too seldom to be valued apart."""
_GAME_ENTROPY = 0.05
"""Without it, agents settle on one line of play and cannot answer any other. On a Box the bonus
would only widen the noise."""


class Choice(NamedTuple):
    agent: AgentConfig
    reason: str


@dataclass(frozen=True, kw_only=True)
class Auto(AgentConfig):
    """Choose the agent and its size from the spaces and the budget."""

    name: ClassVar[str] = "auto"

    given: Mapping[str, Any] = field(default_factory=dict)
    """The user's settings, which override those of the choice."""

    def changed(self, **changes: Any) -> Self:
        return type(self)(given={**self.given, **changes})

    def values(self) -> dict[str, Any]:
        return {"num_envs": None, **self.given}

    def choose(
        self,
        spaces: Spaces,
        steps: int | None,
        *,
        compiled: bool,
        addons: Sequence[Any] = (),
        has_rewards: bool | None = None,
        needs_actor: bool = False,
    ) -> Choice:
        """The choice for one agent's environment, which is the same on every machine.

        `steps` is `None` for a budget of minutes. `has_rewards` is `None` if there are no data.
        """
        layout = self.given.get("image_layout", "auto")
        has_images = any(layout_of(leaf, layout) for leaf in spaces.observation.leaves)
        replays = any(isinstance(addon, Hindsight) for addon in addons)
        kind = "compiled" if compiled else "Python"
        if not replays and (steps > _MOST_REPLAY_STEPS[kind] if steps else compiled):
            budget = f"{steps:,} steps" if steps else "the many steps"
            reason = f"replaying {budget} of a {kind} environment would take far longer"
            return self.applied_to(Choice(_ppo(has_images=has_images), reason))
        needs_actor |= bool(self.given.get("critic_only")) or has_rewards is False
        agent, reason = _choice(spaces, steps, has_images, needs_actor, replays)
        if has_rewards and "return_steps" in agent.values():  # Longer returns follow the log.
            agent = agent.changed(return_steps=1)
        return self.applied_to(Choice(agent, reason))

    def choose_offline(self, *, has_rewards: bool) -> Choice:
        """The choice for data alone."""
        if has_rewards:
            return self.applied_to(Choice(IQL(), "there are data with rewards, and no environment"))
        return self.applied_to(Choice(BC(), "the data have no rewards"))

    def choose_for_games(self, spaces: Spaces) -> Choice:
        reason = "in a game, replayed experience goes stale as the other agents learn"
        has_box = any(leaf.kind == "box" for leaf in spaces.action.leaves)
        agent = PPO(activation="relu", epochs=4, minibatch_size=256)
        agent = agent if has_box else agent.changed(entropy_weight=_GAME_ENTROPY)
        return self.applied_to(Choice(agent, reason))

    def applied_to(self, choice: Choice) -> Choice:
        """A choice with the user's settings."""
        for name in sorted(self.given.keys() - choice.agent.values().keys()):
            raise UpslopeError(
                f"auto chose {choice.agent.name}, which has no setting {name!r}. Leave it out, "
                "or name an agent that has it."
            )
        return choice._replace(agent=choice.agent.changed(**self.given))

    def resolved(self, *_: Any, **__: Any) -> NoReturn:
        raise UpslopeError("auto has not yet chosen an agent.")

    build = resolved


def _choice(
    spaces: Spaces, steps: int | None, has_images: bool, needs_actor: bool, replays: bool
) -> Choice:
    budget, steps = f"{steps:,} steps" if steps else "each step", steps or DEFAULT_STEPS
    try:
        box, choices = action_parts(actions_of(spaces.action))
    except UpslopeError:
        box = choices = None
    if not (box or choices) or (choices and not replays and _is_too_large(choices, spaces)):
        reason = "the actions are unbounded, or have too many combinations for Q-learning"
        return Choice(_ppo(has_images=has_images), reason)
    agent = SAC() if box or needs_actor else DQN()
    if box and box.size <= _FEW_ACTIONS:
        agent = agent.changed(updates_per_step=1.0, return_steps=1)
    most = _MOST_IMAGE_UPDATES_PER_STEP if has_images else agent.updates_per_step
    ratio = min(most, 2.0 ** math.floor(math.log2(_MOST_UPDATES / steps)))
    agent = agent.changed(updates_per_step=ratio, warmup_steps=min(agent.warmup_steps, steps // 10))
    actions = "mixed" if box and choices else "continuous" if box else "discrete"
    return Choice(agent, f"replay learns the most from {budget} with {actions} actions")


def _is_too_large(choices: DiscreteActions, spaces: Spaces) -> bool:
    """One long list of actions is no easier for PPO, which gains only where they factor."""
    longest = max(int(leaf.counts.max()) for leaf in spaces.action.leaves if leaf.kind != "box")
    return choices.size > max(_MOST_CHOICES, longest)


def _ppo(*, has_images: bool) -> PPO:
    if has_images:
        rate = Linear(2.5e-4, 1e-5)
        return PPO(activation="relu", epochs=4, learning_rate=rate, entropy_weight=0.01)
    return PPO()
