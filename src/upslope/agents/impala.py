"""IMPALA (Espeholt et al. 2018): an actor-critic whose actors lag, corrected by V-trace."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    BuiltAgent,
    Linear,
    Mode,
    Net,
    PolicyLagLearner,
    Scheduled,
    Spaces,
    evaluate_rollout,
    register,
    setting,
    value_targets,
    vtrace,
    with_default,
)
from upslope.agents.a2c import A2C


@register("impala")
class IMPALA(A2C):
    """An actor-critic that corrects for lagging actors, for any observation and action space."""

    worker_mode: ClassVar[Mode] = "async"

    learning_rate: Scheduled = with_default(A2C, "learning_rate", Linear(3e-3, 3e-4))
    gae_lambda: Scheduled = with_default(A2C, "gae_lambda", 0.95)
    normalize_advantages: bool = with_default(A2C, "normalize_advantages", False)
    entropy_weight: Scheduled = with_default(A2C, "entropy_weight", 0.01)
    error_cap: Scheduled = setting(
        1.0, "V-trace's rho bar: the clip on a TD error's ratio.", above=0
    )
    trace_cap: Scheduled = setting(1.0, "V-trace's c bar: the clip on a trace's ratio.", least=0)
    policy_cap: Scheduled = setting(1.0, "The clip on the policy gradient's ratio.", above=0)
    lag_rollouts: int = setting(
        2, "Without Ray, the policy lag of the actors, in updates.", least=0, most=1_000
    )
    squash_rewards: bool = setting(False, "Learn from 5 tanh(r / 5), and 0.3 of that below 0.")

    def clip_reward(self, reward: Array) -> Array:
        reward = super().clip_reward(reward)
        if not self.squash_rewards:
            return reward
        return jnp.where(reward < 0, 1.5, 5) * jnp.tanh(reward / 5)

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """V-trace targets and advantages. A ratio past every clip need not be finite."""
        batch = evaluate_rollout(net, batch)
        log_ratio = batch.current_log_prob - batch.log_prob
        caps = self.error_cap, self.trace_cap, self.policy_cap
        rho, c, weights = (jnp.minimum(jnp.exp(log_ratio), cap) for cap in caps)
        return value_targets(
            net,
            batch.with_metrics({"policy/ratio": weights, "policy/kl": -log_ratio}),
            lambda errors: vtrace(errors, batch.discount, batch.ended, rho, c, self.gae_lambda),
            normalize_advantages=self.normalize_advantages,
            advantage_weights=weights,
        )

    def build(self, spaces: Spaces) -> BuiltAgent:
        return PolicyLagLearner(self, spaces, self.lag_rollouts)
