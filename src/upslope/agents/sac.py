"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agent import (
    Batch,
    BoxActions,
    Encoder,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OffPolicy,
    Phase,
    Requires,
    Scheduled,
    SoftActor,
    Spaces,
    Step,
    UpslopeError,
    WeightedActions,
    actions_of,
    network_setting,
    q_critic,
    register,
    setting,
    td_loss,
    with_default,
)

_NO_TARGET = Requires("target_entropy=None", lambda values: values["target_entropy"] is None)


@register("sac")
class SAC(OffPolicy):
    """Soft actor-critic, for bounded continuous actions or for discrete ones."""

    learning_rate: Scheduled = with_default(OffPolicy, "learning_rate", 5e-4)
    actor_learning_rate: Scheduled | None = setting(
        None, "Learning rate of the actor; none is learning_rate.", least=0
    )
    twin_critics: bool = setting(True, "Clipped double Q-learning: the lesser of two critics.")
    tau: Scheduled = setting(0.005, "Polyak coefficient of the target networks.", above=0, most=1)
    initial_temperature: float = setting(0.1, "Initial entropy coefficient, alpha.", above=0)
    temperature_learning_rate: Scheduled | None = setting(
        None, "Learning rate of log alpha; none is learning_rate, and 0 fixes alpha.", least=0
    )
    target_entropy: Scheduled | None = setting(None, "Target entropy in nats; none is automatic.")
    entropy_share: Scheduled = setting(
        0.5,
        "Discrete target entropy, as a share of the maximum.",
        least=0,
        most=1,
        needs=_NO_TARGET,
    )
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    @property
    def critics(self) -> list[str]:
        return ["critic_1", "critic_2"][: 1 + self.twin_critics]

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, heads_key = jax.random.split(key)
        *critic_keys, actor_key = jax.random.split(heads_key, 1 + max(2, len(self.critics)))
        encoder, actions = Encoder(self, spaces), actions_of(spaces.action, "SAC")
        critic = q_critic(actions, self.layers(encoder.size, self.critic_network))
        critics: Any = {name: critic.init(critic_keys[i]) for i, name in enumerate(self.critics)}
        return Networks(
            encoder=encoder.init(encoder_key),
            actor=SoftActor(actions, self.layers(encoder.size, self.actor_network)).init(actor_key),
            **critics,
            temperature=jnp.log(self.initial_temperature),  # It is learned as its logarithm.
            acting=["actor"],
            target=["encoder", *self.critics],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        return policy.mode() if key is None else policy.sample(key), {}

    def soft_value(
        self, critics: list[Any], alpha: Any, features: Array, actions: WeightedActions
    ) -> Array:
        """E[min Q - alpha log pi]: from one reparameterized sample, or exact if discrete."""
        q = functools.reduce(jnp.minimum, [critic.values(features, actions) for critic in critics])
        return actions.expectation(q - alpha * actions.log_probs)

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the soft Bellman target, and the entropy of the actor's sample for this batch."""
        next_key, actor_key = jax.random.split(key)
        next_value = self.soft_value(
            [net.target[name] for name in self.critics],
            jnp.exp(net.temperature),
            net.target.features(batch.next),
            net.policy(batch.next).weighted_actions(next_key),
        )
        actions = net.actor(net.features(batch), batch.mask).weighted_actions(actor_key)
        return batch.add(
            value_target=batch.n_step_return + batch.discount * next_value,
            entropy=-actions.expectation(actions.log_probs),
            actor_key=actor_key,
        )

    def td_error(self, net: Net, batch: Batch) -> Array:
        """The critics' mean absolute error, so that their errors cannot cancel."""
        values = jnp.stack([net[x](net.features(batch), batch.action) for x in self.critics])
        return jnp.abs(values - batch.value_target[None]).mean(axis=0)

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        values = [net[name](features, batch.action) for name in self.critics]
        losses = {
            f"q{i}": batch.importance
            * td_loss(q - batch.value_target, self.huber_delta, net.largest_reward)
            for i, q in enumerate(values, 1)
        }
        return LossOutput(losses, {"q/mean": values[0]})

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        features, critics = net.features(batch), [net[name] for name in self.critics]
        actions = net.actor(features, batch.mask).weighted_actions(batch.actor_key)
        value = self.soft_value(critics, jnp.exp(net.temperature), features, actions)
        return LossOutput({"policy": -value})

    def temperature_loss(self, net: Net, batch: Batch) -> LossOutput:
        actions, target = net.actor.actions, self.target_entropy
        if target is None and isinstance(actions, BoxActions):
            target = -actions.free_size
        elif target is None:
            target = self.entropy_share * jnp.log(actions.legal(batch.mask).sum(axis=-1))
        metrics = {"policy/entropy": batch.entropy, "policy/temperature": jnp.exp(net.temperature)}
        return LossOutput({"temperature": net.temperature * (batch.entropy - target)}, metrics)

    def phases(self) -> list[Phase]:
        def polyak(net: Net, _: Any) -> Net:
            return net.update_target(self.tau)

        critics, alpha_rate = ["encoder", *self.critics], self.temperature_learning_rate
        return [
            Phase("critic", critics, self.critic_loss, self.adam(per_group=True), after=polyak),
            Phase("actor", ["actor"], self.actor_loss, self.adam(self.actor_learning_rate)),
            Phase("temperature", ["temperature"], self.temperature_loss, self.adam(alpha_rate)),
        ]

    def validate(self, spaces: Spaces) -> None:
        """An entropy that no policy has would drive the temperature to 0 or to infinity."""
        target, actions = self.schedules().get("target_entropy"), actions_of(spaces.action, "SAC")
        least, most = 0.0, np.log(actions.size)
        if isinstance(actions, BoxActions):
            least, most = -np.inf, np.log(2) * actions.free_size
        if target and not all(least <= x <= most for x in (target.start, target.end)):
            raise UpslopeError(
                f"target_entropy={self.target_entropy} is out of reach: in this action space a "
                f"policy has from {least:g} to {most:.3g} nats. Choose a value in between."
            )
