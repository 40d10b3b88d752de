"""A start in which only the critic learns, since a new one's gradients would undo a clone."""

from dataclasses import dataclass, replace
from typing import ClassVar

from upslope.config.schedules import Linear
from upslope.core.interfaces import Metrics
from upslope.learning.addon import PROGRESS, PROGRESS_SCHEDULE, Addon
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.off_policy import OffPolicy
from upslope.learning.phase import Epochs, LossOutput, Phase
from upslope.rules.descent import adam

_FROZEN = {"encoder", "actor", "temperature"}


@dataclass(frozen=True)
class CriticWarmup(Addon):
    """Freezes the encoder, the actor and the temperature for the first `share` of a run."""

    stage: ClassVar[int] = 2
    label: ClassVar[str] = "critic warm-up"

    share: float

    def schedules(self) -> dict[str, Linear]:
        return PROGRESS_SCHEDULE

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        if "actor" not in net.networks.groups:
            return []
        is_over = net.hyperparameters[PROGRESS] >= self.share
        frozen = [x for x in phases.values() if _FROZEN & set(x.trains)]
        own = _with_replay(frozen, net) if isinstance(net.agent, OffPolicy) else _on_policy(frozen)
        return [
            *(replace(x, when=is_over if x.when is None else is_over & x.when) for x in frozen),
            *(replace(x, when=~is_over) for x in own),
        ]


def _on_policy(frozen: list[Phase]) -> list[Phase]:
    def loss(net: Net, batch: Batch) -> LossOutput:
        return LossOutput({"warmup_value": 0.5 * (net.value(batch) - batch.value_target) ** 2})

    phase = Phase("warmup", ["critic"], loss, adam(1e-3, 0.5), batches=Epochs(8, 128))
    return [phase] * any("critic" in x.trains for x in frozen)


def _with_replay(frozen: list[Phase], net: Net) -> list[Phase]:
    """The critics' own phase without the encoder. It moves the targets for all frozen phases."""
    for phase in (x for x in frozen if set(x.trains) & set(net.networks.critics)):

        def loss(net: Net, batch: Batch, phase: Phase = phase) -> LossOutput:
            losses, _, state = phase.evaluate(net, batch)
            return LossOutput({f"warmup_{name}": x for name, x in losses.items()}, {}, state)

        def after(net: Net, metrics: Metrics) -> Net:
            for other in frozen:
                net = net.with_params(other.finish(net, metrics))
            return net

        critics = [name for name in phase.trains if name not in _FROZEN]
        return [Phase("warmup", critics, loss, net.agent.adam(), after=after)]
    return []
