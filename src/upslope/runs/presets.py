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
    ("ppo", "CartPole-v1"): Preset(100_000, {"learning_rate": Linear(1e-3, 1e-4)}),
}


def preset(name: str, env_id: str, **overrides: Any) -> Settings:
    """The settings tuned for an environment, or the agent's defaults if there are none."""
    agent = settings_class(name)
    tuned = PRESETS.get((agent.name, env_id))
    return agent(**{**(tuned.settings if tuned else {}), **overrides})
