"""Self-play against a bounded pool of the policy's earlier copies."""

from dataclasses import dataclass
from typing import ClassVar

from upslope.addons.named import NamedAddon
from upslope.config.fields import setting
from upslope.core.errors import UpslopeError
from upslope.learning.net import Net
from upslope.learning.phase import Phase


@dataclass(frozen=True, kw_only=True)
class SelfPlay(NamedAddon):
    """In a share of a game's episodes, one side learns and a frozen copy plays the others.

    Play against the latest policy alone can go round in circles. Runs with this add-on evaluate
    each side against random play.
    """

    name: ClassVar[str] = "self_play"
    example: ClassVar[str] = "pool=8"
    stage: ClassVar[int] = 0

    pool: int = setting(
        8, "Frozen copies kept; a new one replaces the oldest.", least=1, most=1_000
    )
    share: float = setting(
        0.5, "Share of episodes played against the pool.", above=0, most=1, traced=False
    )
    period_steps: int | None = setting(
        None, "Steps between copies; none spreads the pool over half of the run.", least=1
    )

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        """A game keeps this add-on to itself, so only a single agent is ever given it."""
        raise UpslopeError("SelfPlay is for a multi-agent game, and this is none. Leave it out.")
