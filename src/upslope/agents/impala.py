"""IMPALA (Espeholt et al. 2018): an actor-critic whose actors lag, corrected by V-trace."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from upslope.agents.a2c import A2C, PolicyGradient
from upslope.agents.actor_critic import Estimator
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Mode
from upslope.core.spaces import Spaces
from upslope.learning.lagging import LaggingAgent
from upslope.maths.returns import vtrace


@dataclass(frozen=True, kw_only=True)
class IMPALA(A2C):
    """An actor-critic that corrects for lagging actors, for any observation and action space."""

    name: ClassVar[str] = "impala"
    worker_mode: ClassVar[Mode] = "async"

    gae_lambda: float | Linear = with_default(A2C, "gae_lambda", 0.95)
    normalize_advantages: bool = with_default(A2C, "normalize_advantages", False)
    entropy_weight: float | Linear = with_default(A2C, "entropy_weight", 0.01)
    max_grad_norm: float | Linear | None = with_default(A2C, "max_grad_norm", 40.0)
    error_cap: float | Linear = setting(1.0, "V-trace's cap on the ratio of an error.", above=0)
    trace_cap: float | Linear = setting(1.0, "Its cap on the ratio in a trace.", least=0)
    policy_cap: float | Linear = setting(1.0, "Its cap on the policy gradient's ratio.", above=0)
    lag_rollouts: int = setting(
        2, "Without Ray, how many updates the actors are behind.", least=0, most=1_000
    )
    squash_rewards: bool = setting(False, "Learn from 5 tanh(r / 5), and 0.3 of that below 0.")

    def clipped(self, rewards: Array, hyperparameters: Hyperparameters) -> Array:
        """Raw rewards under `reward_clip`, and then squashed."""
        rewards = super().clipped(rewards, hyperparameters)
        if not self.squash_rewards:
            return rewards
        return jnp.where(rewards < 0, 1.5, 5) * jnp.tanh(rewards / 5)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """IMPALA for these spaces."""
        shape, lag = self.rollout_shape, self.lag_rollouts
        return LaggingAgent(VTrace(self, spaces), spaces, shape, self.window_steps, lag=lag)


class VTrace(PolicyGradient):
    """A2C's phase, on targets and advantages that are weighted by capped ratios."""

    def estimator(
        self, log_ratios: Array, discounts: Array, ended: Array, hyperparameters: Hyperparameters
    ) -> Estimator:
        """V-trace, in which a ratio past every cap need not be finite."""
        caps = [hyperparameters[f"{name}_cap"] for name in ("error", "trace", "policy")]
        rho, c, weights = (jnp.minimum(jnp.exp(log_ratios), cap) for cap in caps)
        return Estimator(
            lambda errors: vtrace(errors, discounts, ended, rho, c, hyperparameters["gae_lambda"]),
            weights,
            {"policy/ratio": weights.mean(), "policy/kl": -log_ratios.mean()},
        )
