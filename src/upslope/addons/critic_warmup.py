"""A start in which only the critic learns, since a new one's gradients would undo a clone."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from upslope.config.schedules import Linear
from upslope.learning.addon import PROGRESS, PROGRESS_SCHEDULE, Addon
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import Epochs, LossOutput, Phase
from upslope.rules.descent import adam

_HELD = {"actor", "temperature"}


@dataclass(frozen=True)
class CriticWarmup(Addon):
    """Holds the phases that train the actor for the first `share` of a run."""

    stage: ClassVar[int] = 2
    label: ClassVar[str] = "critic warm-up"

    share: float

    def schedules(self) -> dict[str, Linear]:
        return PROGRESS_SCHEDULE

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        is_over = net.hyperparameters[PROGRESS] >= self.share
        held = [
            dataclasses.replace(x, when=is_over if x.when is None else is_over & x.when)
            for x in phases.values()
            if _HELD & set(x.trains)
        ]
        if not any("critic" in x.trains for x in held):
            return held
        alone = Phase("warmup", ["critic"], _loss, adam(1e-3, 0.5), batches=Epochs(8, 128))
        return [*held, dataclasses.replace(alone, when=~is_over)]


def _loss(net: Net, batch: Batch) -> LossOutput:
    return LossOutput({"warmup_value": 0.5 * (net.value(batch) - batch.value_target) ** 2})
