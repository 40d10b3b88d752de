"""What TD3 and SAC share: one critic or two, each fitted to the same target."""

from abc import abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from upslope.agents.off_policy import Scales
from upslope.agents.replayed import Replayed, ReplaySettings
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.interfaces import Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch
from upslope.maths.td import td_loss
from upslope.nets.representation import Part
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class TwinSettings(ReplaySettings):
    """Settings common to DDPG, TD3 and SAC."""

    twin_critics: bool = setting(True, "Bootstrap from the lesser of two critics.")
    tau: float | Linear = setting(0.005, "How far targets move in one step.", above=0, most=1)
    actor_learning_rate: float | Linear | None = setting(
        None, "The actor's step size; none is learning_rate.", least=0
    )


class Twins(Replayed):
    """An actor and its critics. Only the critics' loss trains the encoder that they all read."""

    acting_head = "actor"
    encoder_part = Part("critic", (("encoder",),))
    hidden_part = Part("actor", (("actor", "hidden"),))

    def __init__(self, settings: TwinSettings, spaces: Spaces, *, follow_actor: bool) -> None:
        self.critics = ("critic_1", "critic_2")[: 1 + settings.twin_critics]
        super().__init__(settings, spaces, self.critics + ("actor",) * follow_actor)

    @abstractmethod
    def value(self, critic: Params, features: Array, action: Tree) -> Array:
        """One critic's value of a stored action."""

    def errors(self, model: Model, batch: Batch, hyperparameters: Hyperparameters) -> Array:
        """The mean absolute error of the critics, so that errors cannot cancel."""
        del hyperparameters
        values = self._values(model.statistics, model.params, batch)
        return jnp.stack([abs(value - batch.rows.target) for value in values]).mean(axis=0)

    def critic_losses(
        self, scales: Scales, hyperparameters: Hyperparameters, params: Params, batch: Batch
    ) -> tuple[Losses, Metrics]:
        """The losses "q1" and "q2"."""
        values, rows = self._values(scales, params, batch), batch.rows
        delta = self.huber_delta(scales, hyperparameters)
        losses = {
            f"q{number}": rows.importance * td_loss(value - rows.target, delta)
            for number, value in enumerate(values, 1)
        }
        return losses, {"q/mean": values[0]}

    def _values(self, scales: Scales, params: Params, batch: Batch) -> list[Array]:
        features = self.features(scales, params, batch)
        return [self.value(params[name], features, batch.rows.action) for name in self.critics]
