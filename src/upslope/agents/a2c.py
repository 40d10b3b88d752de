"""The advantage actor-critic with TD(λ), including bsuite's recurrent one (Osband et al. 2020)."""

import dataclasses
from typing import Any, ClassVar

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
    Scheduled,
    Spaces,
    Step,
    UpslopeError,
    ValueHead,
    gae,
    network_setting,
    register,
    setting,
    value_targets,
    with_default,
)
from upslope.agents.ppo import PPO


@register("a2c")
class A2C(OnPolicy):
    """The advantage actor-critic with TD(λ), for any observation and action space."""

    default_rollout_size: ClassVar[int] = 32

    learning_rate: Scheduled = setting(Linear(2e-3, 0), "Adam learning rate.", least=0)
    gae_lambda: Scheduled = with_default(PPO, "gae_lambda", 0.9)
    normalize_advantages: bool = with_default(PPO, "normalize_advantages", True)
    entropy_weight: Scheduled = with_default(PPO, "entropy_weight", 0.0)
    value_weight: Scheduled = with_default(PPO, "value_weight", 0.5)
    max_grad_norm: Scheduled | None = with_default(PPO, "max_grad_norm", 40.0)
    initial_std: float = with_default(PPO, "initial_std", 0.65)
    critic_memory_scale: float = with_default(PPO, "critic_memory_scale", 0.1)
    share_layers: bool = setting(
        False, "bsuite's network: linear heads on shared hidden layers plus the RNN.", network=True
    )
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_layers and self.memory and self.hidden[-1:] != (self.memory_size,):
            raise UpslopeError(
                f"share_layers adds the RNN's output to the last hidden layer, so memory_size="
                f"{self.memory_size} must equal that layer's width, and hidden is {self.hidden}."
            )

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        actor_key, critic_key, encoder_key, _ = jax.random.split(key, 4)
        encoder = Encoder(self, spaces, self.share_layers).init(encoder_key)
        actor = self.layers(encoder.size, self.actor_network)
        critic = self.layers(encoder.size, self.critic_network)
        if self.share_layers:
            actor, critic = (dataclasses.replace(x, widths=()) for x in (actor, critic))
        scale = encoder.memory_scale(self.critic_memory_scale)
        return Networks(
            encoder=encoder,
            actor=PolicyHead(spaces.action, actor, self.initial_std).init(actor_key),
            critic=ValueHead(critic, scale).init(critic_key),
            acting=["actor"],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        action = policy.mode() if key is None else policy.sample(key)
        return action, {"log_prob": policy.log_prob(action)}

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """Adds advantages by GAE, whose value target is the TD(λ) return."""

        def estimator(errors: Array) -> Array:
            return gae(errors, batch.discount, batch.ended, self.gae_lambda)

        return value_targets(net, batch, estimator, normalize_advantages=self.normalize_advantages)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        policy, value = net.policy_and_value(batch)
        entropy = policy.entropy()
        losses = {
            "policy": -batch.advantage * policy.log_prob(batch.action),
            "value": self.value_weight * jnp.square(value - batch.value_target),
            "entropy": -self.entropy_weight * entropy,
        }
        return LossOutput(losses, {"policy/entropy": entropy})

    def phases(self) -> list[Phase]:
        """One gradient step on each rollout."""
        rule = rules.adam(self.learning_rate, self.max_grad_norm)
        batches = Epochs(sum_over_time=True)
        return [Phase("main", ["encoder", "actor", "critic"], self.loss, rule, batches=batches)]
