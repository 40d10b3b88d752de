"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    CategoricalValue,
    Encoder,
    Linear,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OffPolicy,
    Phase,
    QuantileValue,
    Replay,
    Requires,
    ScalarValue,
    Scheduled,
    SoftActor,
    Spaces,
    Step,
    UpslopeError,
    WeightedActions,
    action_parts,
    actions_of,
    entropy_range,
    network_setting,
    q_critic,
    register,
    setting,
    with_default,
)

CriticType = Literal["scalar", "categorical", "quantile"]

_NO_TARGET = Requires("target_entropy=None", lambda x: x["target_entropy"] is None)
_OWN = Requires("critic_network=None", lambda x: x.get("critic_network") is None)
_TWINS = Requires("twin_critics=True", lambda x: x["twin_critics"])
_CATEGORICAL = Requires("critic_type='categorical'", lambda x: x["critic_type"] == "categorical")
_QUANTILE = Requires("critic_type='quantile'", lambda x: x["critic_type"] == "quantile")


@register("sac")
class SAC(OffPolicy):
    """Soft actor-critic, for bounded continuous actions, discrete ones, or both together."""

    hidden: tuple[int, ...] = with_default(OffPolicy, "hidden", (96, 96, 96))
    layer_norm: bool = with_default(OffPolicy, "layer_norm", True)
    project_weights: bool = with_default(OffPolicy, "project_weights", True)
    batch_size: int = with_default(OffPolicy, "batch_size", 128)
    updates_per_step: float = with_default(OffPolicy, "updates_per_step", 4.0)
    return_steps: int = with_default(OffPolicy, "return_steps", 3)
    learning_rate: Scheduled = with_default(OffPolicy, "learning_rate", Linear(2e-3, 2e-5))
    actor_learning_rate: Scheduled | None = setting(
        None, "Learning rate of the actor; none is learning_rate.", least=0
    )
    actor_period_updates: int = setting(
        3, "Policy delay: critic updates per actor update.", least=1, most=1_000_000
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, "Hidden layer sizes of the critics; none is hidden.", least=1, most=65_536, needs=_OWN
    )
    twin_critics: bool = setting(True, "Clipped double Q-learning: the least of several critics.")
    num_critics: int = setting(2, "Number of critics.", least=1, most=100, needs=_TWINS)
    critic_type: CriticType = setting(
        "scalar", "What a critic predicts: scalar, or a categorical or quantile distribution."
    )
    atoms: int = setting(101, "Atoms of a critic.", least=2, most=1_000, needs=_CATEGORICAL)
    max_value: float | None = setting(
        None,
        "The atoms span -max_value to max_value; none is 5, and needs scale_by_returns.",
        above=0,
        traced=False,
        needs=_CATEGORICAL,
    )
    quantiles: int = setting(25, "Quantiles of a critic.", least=1, most=1_000, needs=_QUANTILE)
    dropped_quantiles: int = setting(
        2, "Top quantiles that the target drops, per critic.", least=0, needs=_QUANTILE
    )
    tau: Scheduled = setting(0.02, "Polyak coefficient of the target networks.", above=0, most=1)
    initial_temperature: float = setting(0.1, "Initial entropy coefficient, alpha.", above=0)
    temperature_learning_rate: Scheduled | None = setting(
        None, "Learning rate of log alpha; none is learning_rate, and 0 fixes alpha.", least=0
    )
    target_entropy: Scheduled | None = setting(None, "Target entropy in nats; none is automatic.")
    entropy_per_dimension: Scheduled = setting(
        -0.5, "Continuous target entropy, per entry of the Box.", most=0.69, needs=_NO_TARGET
    )
    entropy_share: Scheduled = setting(
        0.5,
        "Discrete target entropy, as a share of the maximum.",
        least=0,
        most=1,
        needs=_NO_TARGET._replace(
            text="target_entropy=None (mixed actions take entropy_per_dimension)"
        ),
    )
    backup_choice_entropy: bool | None = setting(
        None, "Count discrete actions' entropy in the target; none is unless they are mixed."
    )
    smooth_log_std: bool = setting(
        False, "Map the log standard deviation to -10 to 2 by tanh, not by clipping.", network=True
    )
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    @property
    def critics(self) -> list[str]:
        return [f"critic_{i + 1}" for i in range(self.num_critics if self.twin_critics else 1)]

    @property
    def distribution(self) -> ScalarValue:
        """What a critic's outputs stand for."""
        if self.critic_type == "categorical":
            return CategoricalValue(self.atoms, self.max_value or CategoricalValue.max_value)
        if self.critic_type == "quantile":
            return QuantileValue(self.quantiles, self.dropped_quantiles)
        return ScalarValue()

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, heads_key = jax.random.split(key)
        *critic_keys, actor_key = jax.random.split(heads_key, 1 + max(2, len(self.critics)))
        encoder, actions = Encoder(self, spaces), actions_of(spaces.action, type(self).__name__)
        layers = self.layers(encoder.size, self.critic_network, self.critic_hidden)
        critic = q_critic(actions, layers, self.distribution)
        critics: Any = {name: critic.init(critic_keys[i]) for i, name in enumerate(self.critics)}
        actor = SoftActor(
            actions, self.layers(encoder.size, self.actor_network), self.smooth_log_std
        )
        log_alpha = jnp.log(self.initial_temperature)
        return Networks(
            encoder=encoder.init(encoder_key),
            actor=actor.init(actor_key),
            **critics,
            temperature=jnp.stack([log_alpha] * 2) if all(action_parts(actions)) else log_alpha,
            acting=["actor"],
            target=["encoder", *self.critics],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        return policy.mode() if key is None else policy.sample(key), {}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the soft Bellman target, and the entropies of the actor's sample for this batch."""
        next_key, actor_key = jax.random.split(key)
        actions = net.policy(batch.next).weighted_actions(next_key)
        features = net.target.features(batch.next)
        outputs = jnp.stack([net.target[x].table(features, actions.vector) for x in self.critics])
        sampled = net.actor(net.features(batch), batch.mask).weighted_actions(actor_key)
        target = self.bellman_target(net, batch, outputs, actions)
        return batch.add(value_target=target, entropies=sampled.entropies, actor_key=actor_key)

    def bellman_target(
        self, net: Net, batch: Batch, next_outputs: Array, next_actions: WeightedActions
    ) -> Any:
        """R + discount * E[min Q - alpha log pi], as a value or as a distribution."""
        backup = self.backup_choice_entropy
        backup = next_actions.vector is None if backup is None else backup
        alphas = jnp.broadcast_to(jnp.exp(net.temperature), 2) * jnp.array([1.0, backup])
        bonus = next_actions.entropy_bonus(alphas)
        shift = batch.n_step_return[..., None] + batch.discount[..., None] * bonus
        return self.distribution.target(next_outputs, shift, batch.discount, next_actions.weights)

    def soft_value(
        self, critics: list[Any], alpha: Any, features: Array, actions: WeightedActions
    ) -> Array:
        """E[min Q - alpha log pi]: from one reparameterized sample, and exact over the choices."""
        q = self.distribution.combine(jnp.stack([x.values(features, actions) for x in critics]))
        return actions.expectation(q + actions.entropy_bonus(alpha))

    def td_error(self, net: Net, batch: Batch) -> Array:
        """The critics' mean absolute error, so that their errors cannot cancel."""
        values = jnp.stack([net[x](net.features(batch), batch.action) for x in self.critics])
        return jnp.abs(values - self.distribution.target_mean(batch.value_target)[None]).mean(0)

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        outputs = [net[name].taken(features, batch.action) for name in self.critics]
        return self.critic_terms(net, batch, outputs, batch.value_target)

    def critic_terms(self, net: Net, batch: Batch, outputs: list[Array], target: Any) -> LossOutput:
        losses = {
            f"q{i}": batch.importance * self.distribution.loss(x, target, self.huber_limit(net))
            for i, x in enumerate(outputs, 1)
        }
        return LossOutput(losses, self.distribution.metrics(outputs[0], target))

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        features, critics = net.features(batch), [net[name] for name in self.critics]
        actions = net.actor(features, batch.mask).weighted_actions(batch.actor_key)
        value = self.soft_value(critics, jnp.exp(net.temperature), features, actions)
        return LossOutput({"policy": -value})

    def temperature_loss(self, net: Net, batch: Batch) -> LossOutput:
        """Log alpha * (H - target), for the Box part and for the choice."""
        box, choices = action_parts(net.actor.actions)
        legal = choices.legal(batch.mask).sum(axis=-1) if choices else 1
        per_dimension = self.entropy_per_dimension * (box.free_size if box else 0)
        targets = [per_dimension, self.entropy_share * jnp.log(legal)]
        if self.target_entropy is not None:
            targets[0 if box else 1] = self.target_entropy
        log_alphas = jnp.broadcast_to(net.temperature, 2)
        loss = sum(log_alphas[i] * (batch.entropies[..., i] - targets[i]) for i in range(2))
        metrics = {
            "policy/entropy": batch.entropies.sum(-1),
            "policy/temperature": jnp.exp(log_alphas[0]),
        }
        if box and choices:
            metrics["policy/choice_temperature"] = jnp.exp(log_alphas[1])
        return LossOutput({"temperature": jnp.asarray(loss)}, metrics)

    def phases(self) -> list[Phase]:
        def polyak(net: Net, _: Any) -> Net:
            return net.update_target(self.tau)

        critics, delayed = ["encoder", *self.critics], Replay(self.actor_period_updates)
        actor_rule = self.adam(self.actor_learning_rate)
        alpha_rule = self.adam(self.temperature_learning_rate)
        return [
            Phase("critic", critics, self.critic_loss, self.adam(per_group=True), after=polyak),
            Phase("actor", ["actor"], self.actor_loss, actor_rule, batches=delayed),
            Phase(
                "temperature", ["temperature"], self.temperature_loss, alpha_rule, batches=delayed
            ),
        ]

    def validate(self, spaces: Spaces) -> None:
        is_scaled = self.scale_rewards and self.scale_by_returns
        if self.critic_type == "categorical" and not (is_scaled or self.max_value):
            raise UpslopeError(
                "A categorical critic must know the range of its values. Give max_value, or keep "
                "scale_rewards and set scale_by_returns=True with initial_temperature=0.01."
            )
        if self.critic_type == "categorical" and self.huber_delta:
            raise UpslopeError("A categorical critic has no Huber loss. Leave huber_delta out.")
        # An entropy that no policy has would drive the temperature to 0 or to infinity.
        target = self.schedules().get("target_entropy")
        least, most = entropy_range(actions_of(spaces.action, type(self).__name__))
        if target and not all(least <= x <= most for x in (target.start, target.end)):
            raise UpslopeError(
                f"target_entropy={self.target_entropy} is out of reach: in this action space a "
                f"policy has from {least:g} to {most:.3g} nats. Choose a value in between."
            )
