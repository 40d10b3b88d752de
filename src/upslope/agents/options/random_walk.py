"""Random walks that learn successor representations with no task. `train` does not list them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from upslope import rules
from upslope.agent import (
    AuxiliaryReplayLearner,
    Batch,
    BuiltAgent,
    Encoder,
    Layers,
    Linear,
    LossOutput,
    Net,
    Networks,
    OnPolicy,
    Phase,
    PolicyHead,
    RewardNormalizer,
    Scheduled,
    Spaces,
    Step,
    UpslopeError,
    register,
    setting,
    with_default,
)
from upslope.agents.options.encoding import encode_transitions
from upslope.agents.options.successor_features import SuccessorFeatures, goal_free_targets

_MOST_LINEAR_FEATURES = 5_000


@dataclass(frozen=True, kw_only=True)
class Walk(OnPolicy):
    """Uniform over the legal choices, and Gaussian in a Box, in rollouts of 30 steps."""

    normalizer: ClassVar[Any] = RewardNormalizer
    default_rollout_size: ClassVar[int] = 1
    min_rollout_steps: ClassVar[int] = 30

    gamma: Scheduled = with_default(OnPolicy, "gamma", 0.9)
    max_grad_norm: float | None = setting(40.0, "Gradient clipping norm.", above=0)

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        key = jax.random.key(0) if key is None else key
        untrained = PolicyHead(net.spaces.action, Layers(1, (), "relu"), 0.6).init(key)
        return untrained(jnp.zeros((*step.first.shape, 1)), step.mask).sample(key), {}

    def encoded(self, net: Net, batch: Batch) -> tuple[Batch, Array]:
        """The batch with its metric, and the encoder's output [2, T, B, n] around each row."""
        encoded = encode_transitions(net, batch)
        return batch.with_metrics({"walk/terminated": batch.terminated}), encoded


@register("successor-representation")
class LinearWalk(Walk):
    """The successor representation, linear in the raw observation."""

    default_num_envs: ClassVar[int] = 32

    normalize_observations: bool = with_default(Walk, "normalize_observations", False)
    image_layout: Any = with_default(Walk, "image_layout", "flat")
    learning_rate: Scheduled = setting(Linear(0.05, 0), "Adam learning rate.", least=0)

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder = Encoder(self, spaces)
        if (size := encoder.size) > _MOST_LINEAR_FEATURES:
            raise UpslopeError(
                f"A linear successor representation takes at most {_MOST_LINEAR_FEATURES:,} "
                f"features, and these observations have {size:,}. Use successor_features."
            )
        return Networks(encoder=encoder.init(key), successor=jnp.zeros((size, size), jnp.float32))

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        batch, features = self.encoded(net, batch)
        successors = jnp.tensordot(features, net.successor, 1)
        target = goal_free_targets(features[0], successors, batch, self.gamma)
        return batch.add(state_features=features[0], successor_target=target)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        errors = jnp.tensordot(batch.state_features, net.successor, 1) - batch.successor_target
        return LossOutput({"successor": jnp.square(errors).mean(axis=-1)})

    def phases(self) -> list[Phase]:
        rule = rules.adam(self.learning_rate, self.max_grad_norm)
        return [Phase("successor", ["successor"], self.loss, rule)]


@register("successor-features")
class DeepWalk(SuccessorFeatures, Walk):
    """Deep successor features. The features settle in the first half, and their sums after."""

    gamma: Scheduled = with_default(Walk, "gamma", 0.9)
    feature_norm: bool = with_default(SuccessorFeatures, "feature_norm", False)
    updates_per_step: float = with_default(SuccessorFeatures, "updates_per_step", 0.0625)
    huber_delta: float | None = with_default(SuccessorFeatures, "huber_delta", None)
    feature_learning_rate: Scheduled = with_default(
        SuccessorFeatures, "feature_learning_rate", Linear(5e-3, 0, 0.5)
    )
    successor_learning_rate: Scheduled = with_default(
        SuccessorFeatures, "successor_learning_rate", Linear(0.05, 0)
    )

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, key = jax.random.split(key)
        encoder = Encoder(self, spaces).init(encoder_key)
        return Networks(encoder=encoder, **self.successor_networks(spaces, encoder.size, key))

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        batch, encoded = self.encoded(net, batch)
        return self.with_successor_targets(net, batch, net["features"](encoded))

    def phases(self) -> list[Phase]:
        return self.successor_phases(self.max_grad_norm)

    def build(self, spaces: Spaces) -> BuiltAgent:
        return AuxiliaryReplayLearner(self, spaces, **self.replay_options())
