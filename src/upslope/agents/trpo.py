"""Trust region policy optimisation (Schulman et al. 2015)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import optax

from upslope.agents.actor_critic import ActorCritic, ActorCriticSettings, Rows, Scales
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.learning.phases import Batch, Phase
from upslope.rules import descend, trust_region
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class TRPO(ActorCriticSettings):
    """Trust region policy optimisation, for any observation and action space."""

    name: ClassVar[str] = "trpo"
    usual_rollout: ClassVar[int] = 1024

    max_kl: float | Linear = setting(0.01, "Bound on the mean KL of a step.", above=0)
    damping: float | Linear = setting(0.1, "Added to the Fisher matrix's diagonal.", least=0)
    cg_steps: int = setting(15, "Most rounds of conjugate gradients.", least=1, most=100_000)
    line_search_shrink: float = setting(
        0.8, "What a refused step is scaled by.", above=0, most=0.99
    )
    line_search_tries: int = setting(15, "Most steps tried.", least=1, most=100_000)
    subsample: int = setting(1, "The policy step uses one transition in so many.", least=1)
    epochs: int = setting(10, "The critic's passes over each rollout.", least=1, most=100_000)
    minibatch_size: int = setting(128, "Most transitions in one step of the critic.", least=1)
    learning_rate: float | Linear = setting(1e-3, "Adam's step size, for the critic.", least=0)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """TRPO for these spaces."""
        return self.in_epochs(TrustedPolicyGradient(self, spaces), spaces)


class TrustedPolicyGradient(ActorCritic):
    """One bounded step for the actor, then regression for the critic.

    The critic has its own encoder, so that fitting it cannot move the policy outside the bound.
    """

    def __init__(self, settings: TRPO, spaces: Spaces) -> None:
        super().__init__(settings, spaces, sharing="nothing")
        self._trpo = settings

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phases "actor" and "critic"."""

        def surrogate(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            rows: Rows = batch.rows
            policy = self.replay(statistics, params, batch).policy
            ratio = jnp.exp(policy.log_prob(rows.action) - rows.log_prob)
            return {"policy": -ratio * rows.advantage}, {"policy/entropy": policy.entropy()}

        def regression(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            value = self.replay(statistics, params, batch).value
            return {"value": jnp.square(value - batch.rows.value_target)}, {}

        actor = Phase(
            name="actor",
            groups=("encoder", "actor"),
            losses=surrogate,
            policy=lambda params, batch: self.replay(statistics, params, batch).policy,
            rule=trust_region(
                hyperparameters["max_kl"],
                damping=hyperparameters["damping"],
                cg_steps=self._trpo.cg_steps,
                shrink=hyperparameters["line_search_shrink"],
                tries=self._trpo.line_search_tries,
            ),
            subsample=self._trpo.subsample,
        )
        critic = Phase(
            name="critic",
            groups=("critic_encoder", "critic"),
            losses=regression,
            rule=descend(flat_if_small(optax.adam(hyperparameters["learning_rate"], eps=1e-5))),
            epochs=self._trpo.epochs,
            minibatch_size=self._trpo.minibatch_size,
        )
        return [actor, critic]
