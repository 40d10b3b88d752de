"""Trust region policy optimization (Schulman et al. 2015)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope import rules
from upslope.agent import (
    Batch,
    Encoder,
    Epochs,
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
    ValueHead,
    gae,
    network_setting,
    register,
    setting,
    value_targets,
    with_default,
)
from upslope.agents.ppo import PPO


@register("trpo")
class TRPO(OnPolicy):
    """Trust region policy optimization, for any observation and action space."""

    max_kl: Scheduled = setting(0.01, "Bound on the mean KL divergence of a step.", above=0)
    damping: Scheduled = setting(0.1, "Damping added to the Fisher matrix's diagonal.", least=0)
    cg_steps: int = setting(15, "Maximum conjugate gradient iterations.", least=1, most=100_000)
    line_search_shrink: float = setting(
        0.8, "Backtracking factor of the line search.", above=0, most=0.99
    )
    line_search_tries: int = setting(15, "Maximum line search steps.", least=1, most=100_000)
    subsample: int = setting(1, "The policy step uses one transition in this many.", least=1)
    epochs: int = setting(10, "The critic's passes over each rollout.", least=1, most=100_000)
    minibatch_size: int = setting(128, "Maximum transitions per step of the critic.", least=1)
    learning_rate: Scheduled = setting(1e-3, "Adam learning rate of the critic.", least=0)
    gae_lambda: Scheduled = with_default(PPO, "gae_lambda", 0.95)
    normalize_advantages: bool = with_default(PPO, "normalize_advantages", True)
    initial_std: float = with_default(PPO, "initial_std", 0.65)
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        """The critic has its own encoder, so that fitting it cannot move the policy."""
        actor_key, critic_key, *encoder_keys = jax.random.split(key, 4)
        encoder = Encoder(self, spaces)
        actor_layers = self.layers(encoder.size, self.actor_network)
        return Networks(
            encoder=encoder.init(encoder_keys[0]),
            critic_encoder=encoder.init(encoder_keys[1]),
            actor=PolicyHead(spaces.action, actor_layers, self.initial_std).init(actor_key),
            critic=ValueHead(self.layers(encoder.size, self.critic_network)).init(critic_key),
            acting=["actor"],
            representation=("critic_encoder", "critic"),
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        action = policy.mode() if key is None else policy.sample(key)
        return action, {"log_prob": policy.log_prob(action)}

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        def estimator(errors: Array) -> Array:
            return gae(errors, batch.discount, batch.ended, self.gae_lambda)

        return value_targets(net, batch, estimator, normalize_advantages=self.normalize_advantages)

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        policy = net.policy(batch)
        ratio = jnp.exp(policy.log_prob(batch.action) - batch.log_prob)
        return LossOutput(
            {"policy": -ratio * batch.advantage}, {"policy/entropy": policy.entropy()}
        )

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        return LossOutput({"value": jnp.square(net.value(batch) - batch.value_target)})

    def phases(self) -> list[Phase]:
        """One natural-gradient step for the actor, and then regression for the critic."""
        trust_region = rules.trust_region(
            self.max_kl,
            damping=self.damping,
            cg_steps=self.cg_steps,
            shrink=self.line_search_shrink,
            tries=self.line_search_tries,
        )
        once, epochs = Epochs(subsample=self.subsample), Epochs(self.epochs, self.minibatch_size)
        adam = rules.adam(self.learning_rate, eps=1e-5)
        return [
            Phase("actor", ["encoder", "actor"], self.actor_loss, trust_region, batches=once),
            Phase("critic", ["critic_encoder", "critic"], self.critic_loss, adam, batches=epochs),
        ]
