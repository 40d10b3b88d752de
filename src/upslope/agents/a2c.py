"""The advantage actor-critic with TD(λ), including bsuite's recurrent one (Osband et al. 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import optax

from upslope.agents.actor_critic import ActorCritic, ActorCriticSettings, Rows, Scales
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.learning.phases import Batch, Phase
from upslope.rules import descend
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class A2C(ActorCriticSettings):
    """The advantage actor-critic with TD(λ), for any observation and action space."""

    name: ClassVar[str] = "a2c"
    usual_rollout: ClassVar[int] = 32

    gae_lambda: float | Linear = setting(0.9, "The λ of TD(λ).", least=0, most=1)
    share_layers: bool = setting(
        False, "bsuite's network: linear heads on the hidden layers plus the memory.", network=True
    )
    learning_rate: float | Linear = setting(Linear(3e-3, 3e-4), "Adam's step size.", least=0)
    entropy_weight: float | Linear = setting(0.0, "Weight of the entropy bonus.", least=0)
    value_weight: float | Linear = setting(0.5, "Weight of the squared value error.", least=0)
    max_grad_norm: float | Linear | None = setting(
        5.0, "Clip on the gradient's global norm; none turns it off.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_layers and self.memory and self.hidden[-1:] != (self.memory_size,):
            raise UpslopeError(
                f"share_layers adds the memory to the last hidden layer, so memory_size="
                f"{self.memory_size} must equal that layer's width, and hidden is {self.hidden}."
            )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """A2C for these spaces."""
        return self.in_epochs(PolicyGradient(self, spaces), spaces)


class PolicyGradient(ActorCritic):
    """One gradient step on each rollout. The TD(λ) return is the value target of GAE."""

    def __init__(self, settings: A2C, spaces: Spaces) -> None:
        super().__init__(settings, spaces, sharing="layers" if settings.share_layers else "encoder")

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phase "main"."""

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            rows: Rows = batch.rows
            policy, value, _ = self.replay(statistics, params, batch)
            entropy = policy.entropy()
            terms = {
                "policy": -rows.advantage * policy.log_prob(rows.action),
                "value": hyperparameters["value_weight"] * jnp.square(value - rows.value_target),
                "entropy": -hyperparameters["entropy_weight"] * entropy,
            }
            return terms, {"policy/entropy": entropy}

        adam = flat_if_small(optax.adam(hyperparameters["learning_rate"]))
        main = Phase(
            name="main",
            groups=("encoder", "actor", "critic"),
            losses=losses,
            policy=lambda params, batch: self.replay(statistics, params, batch).policy,
            rule=descend(adam, max_norm=hyperparameters.get("max_grad_norm")),
            sums_over_time=True,
        )
        return [main]
