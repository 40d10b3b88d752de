"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope import rules
from upslope.agent import (
    Batch,
    Encoder,
    Epochs,
    Linear,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OnPolicy,
    Phase,
    PolicyHead,
    Requires,
    Scheduled,
    Spaces,
    Step,
    ValueHead,
    clipped_surrogate,
    gae,
    network_setting,
    register,
    setting,
    value_error,
    value_targets,
)

_OWN_MEMORY = Requires(
    "memory, and no share_layers", lambda x: x["memory"] and not x.get("share_layers")
)


@register("ppo")
class PPO(OnPolicy):
    """Proximal policy optimization, for any observation and action space."""

    epochs: int = setting(8, "Passes over each rollout.", least=1, most=100_000)
    minibatch_size: int = setting(128, "Maximum transitions per gradient step.", least=1)
    learning_rate: Scheduled = setting(Linear(1e-3, 1e-4), "Adam learning rate.", least=0)
    gae_lambda: Scheduled = setting(
        0.95, "Lambda of generalized advantage estimation (GAE).", least=0, most=1
    )
    normalize_advantages: bool = setting(True, "Standardize each rollout's advantages.")
    clip_range: Scheduled = setting(0.2, "Clip range of the probability ratio.", least=0)
    value_clip_range: Scheduled | None = setting(
        None, "Clip range of the value, in the critic's units; none turns it off.", least=0
    )
    entropy_weight: Scheduled = setting(0.0, "Entropy coefficient.", least=0)
    value_weight: Scheduled = setting(0.5, "Value loss coefficient.", least=0)
    max_grad_norm: Scheduled | None = setting(
        0.5, "Gradient clipping norm; none turns it off.", above=0
    )
    initial_std: float = setting(
        0.65, "Initial standard deviation of Box actions, which span -1 to 1.", above=0
    )
    critic_memory_scale: float = setting(
        0.1,
        "Factor on the RNN's output where the critic reads it.",
        least=0,
        network=True,
        traced=False,
        needs=_OWN_MEMORY,
    )
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        actor_key, critic_key, encoder_key, _ = jax.random.split(key, 4)
        encoder = Encoder(self, spaces).init(encoder_key)
        actor_layers = self.layers(encoder.size, self.actor_network)
        critic_layers = self.layers(encoder.size, self.critic_network)
        critic = ValueHead(critic_layers, encoder.memory_scale(self.critic_memory_scale))
        return Networks(
            encoder=encoder,
            actor=PolicyHead(spaces.action, actor_layers, self.initial_std).init(actor_key),
            critic=critic.init(critic_key),
            acting=["actor"],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        action = policy.mode() if key is None else policy.sample(key)
        return action, {"log_prob": policy.log_prob(action)}

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """Adds `advantage`, `value` and `value_target`, by GAE."""

        def estimator(errors: Array) -> Array:
            return gae(errors, batch.discount, batch.ended, self.gae_lambda)

        return value_targets(net, batch, estimator, normalize_advantages=self.normalize_advantages)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        return self.loss_terms(net, batch, *net.policy_and_value(batch))

    def loss_terms(self, net: Net, batch: Batch, policy: Any, value: Array) -> LossOutput:
        log_ratio = policy.log_prob(batch.action) - batch.log_prob
        ratio, entropy = jnp.exp(log_ratio), policy.entropy()
        error = value_error(value, batch.value_target, batch.value, self.value_clip_range)
        losses = {
            "policy": -self.surrogate(ratio, batch.advantage),
            "value": self.value_weight * error,
            "entropy": -self.entropy_weight * entropy,
        }
        metrics = {
            "policy/entropy": entropy,
            "policy/kl": ratio - 1 - log_ratio,
            "policy/clipped_share": abs(ratio - 1) > self.clip_range,
        }
        return LossOutput(losses, metrics)

    def surrogate(self, ratio: Array, advantage: Array) -> Array:
        return clipped_surrogate(ratio, advantage, self.clip_range)

    def phases(self) -> list[Phase]:
        # The standard deviation learns slowly, so that exploration outlasts the first good policy.
        slower = {"actor/log_std": 0.4}
        rule = rules.adam(self.learning_rate, self.max_grad_norm, eps=1e-5, scale=slower)
        batches = Epochs(self.epochs, self.minibatch_size)
        return [Phase("main", ["encoder", "actor", "critic"], self.loss, rule, batches=batches)]
