"""Settings tuned for particular environments."""

from typing import Any, NamedTuple

from upslope.agents.registry import settings_class
from upslope.core.schedules import Linear
from upslope.core.settings import Settings


class Preset(NamedTuple):
    """A step budget, and the settings that differ from the defaults."""

    steps: int
    settings: dict[str, Any]


PRESETS: dict[tuple[str, str], Preset] = {
    ("ppo", "Acrobot-v1"): Preset(200_000, {"learning_rate": Linear(2e-3, 1e-4)}),
    ("ppo", "CartPole-v1"): Preset(
        100_000,
        {"gae_lambda": 0.95, "learning_rate": Linear(2e-3, 1e-4), "clip_range": Linear(0.3, 0.05)},
    ),
    ("ppo", "Pendulum-v1"): Preset(200_000, {"gamma": 0.97}),
}


def preset(name: str, env_id: str, **overrides: Any) -> Settings:
    """The settings tuned for an environment, or the agent's defaults if there are none."""
    agent = settings_class(name)
    tuned = PRESETS.get((agent.name, env_id))
    return agent(**{**(tuned.settings if tuned else {}), **overrides})
