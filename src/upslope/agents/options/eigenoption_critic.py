"""The eigenoption-critic (Liu et al. 2017), with directions from deep successor features."""

import dataclasses
import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    MLP,
    AuxiliaryReplayLearner,
    Batch,
    BuiltAgent,
    Encoder,
    LossOutput,
    Net,
    Networks,
    Phase,
    Refresh,
    Scheduled,
    Spaces,
    Step,
    UpslopeError,
    register,
    select,
    setting,
    td_loss,
    with_default,
)
from upslope.agents.options import spectra
from upslope.agents.options.distinct import is_first_occurrence
from upslope.agents.options.option_critic import OptionCritic
from upslope.agents.options.successor_features import SuccessorFeatures

_REWARDS = {"cosine": spectra.cosine_reward, "difference": spectra.difference_reward}
_STATES_AT_ONCE = 256


@register("eigenoption-critic")
class EigenoptionCritic(SuccessorFeatures, OptionCritic):
    """An option-critic whose options are also paid for moving along learned directions.

    The intra-option policies follow the mixed reward. Choosing and terminating follow the task's.
    """

    noise_hold_steps: ClassVar[int] = 1  # type: ignore[misc]
    heads: ClassVar[tuple[str, ...]] = (*OptionCritic.heads, "eigen_critic", "successor")

    activation: Literal["tanh", "relu"] = with_default(OptionCritic, "activation", "relu")
    options: int = with_default(OptionCritic, "options", 8)
    primitives: bool = with_default(OptionCritic, "primitives", True)
    hidden: tuple[int, ...] = with_default(OptionCritic, "hidden", ())
    learning_rate: Scheduled = with_default(OptionCritic, "learning_rate", 3e-4)
    actor_learning_rate: Scheduled | None = with_default(OptionCritic, "actor_learning_rate", 1e-3)
    termination_learning_rate: Scheduled | None = with_default(
        OptionCritic, "termination_learning_rate", 1e-4
    )
    epsilon: Scheduled = with_default(OptionCritic, "epsilon", 0.2)
    margin: Scheduled = with_default(OptionCritic, "margin", 0.005)
    intrinsic_share: Scheduled = setting(
        0.75, "Share of the intrinsic reward in the options' reward.", least=0, most=1
    )
    intrinsic_reward: Literal["cosine", "difference"] = setting(
        "cosine", "How a move along a direction is measured: cosine or difference."
    )
    directions_over: Literal["recent", "all"] = setting(
        "recent", "Find directions from recent states, or from all distinct ones in a sample."
    )
    direction_states: int = setting(
        5_000, "Number of states that directions are found from.", least=1, most=1_000_000
    )
    direction_period_steps: int = setting(
        5_000, "Transitions between refreshes of the directions.", least=1, most=2_000_000_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options % 2:
            raise UpslopeError(
                f"options must be even, not {self.options}: each direction comes with its opposite."
            )
        if self.options // 2 >= self.feature_size:
            raise UpslopeError(
                f"options={self.options} needs a feature_size above {self.options // 2}, not "
                f"{self.feature_size}. Raise it, or use fewer options."
            )

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        """The option heads on successor features. `directions` are 0 until the first refresh."""
        encoder_key, key = jax.random.split(key)
        heads_key, critic_key, features_key = jax.random.split(key, 3)
        encoder = Encoder(self, spaces).init(encoder_key)
        return Networks(
            encoder=encoder,
            **self.option_heads(spaces, self.feature_size, heads_key),
            **self.successor_networks(spaces, encoder.size, features_key),
            eigen_critic=MLP(self.layers(self.feature_size), self.options).init(critic_key),
            directions=jnp.zeros((self.options, self.feature_size), jnp.float32),
            representation=("encoder", "features"),
        )

    def head_inputs(self, net: Net, encoded: Array) -> Array:
        """Rectified features, which no reward shapes."""
        return self.rectified(net["features"](encoded))

    def batch_inputs(self, net: Net, batch: Batch) -> Array:
        """The rectified features that `prepare` stored, as no head's phase changes them."""
        return self.rectified(batch.state_features)

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Advantages by the mixed reward, and targets for its critic and for the successors."""
        batch, arrival, encoded = self.option_targets(net, batch)
        features, share = net["features"](encoded), self.intrinsic_share
        directions = jax.nn.one_hot(batch.option, self.options) @ net.directions[None]
        intrinsic = _REWARDS[self.intrinsic_reward](features[1] - features[0], directions)
        values, next_values = net.eigen_critic(self.rectified(features))
        arrival = arrival._replace(
            rewards=share * intrinsic + (1 - share) * arrival.rewards,
            values=jnp.concatenate([next_values, arrival.values[..., self.options :]], axis=-1),
        )
        value, cost = select(values, batch.option), (1 - share) * self.deliberation_cost
        target, _ = self.returns(arrival, batch.option, value, cost)
        batch = batch.add(advantage=target - value, eigen_target=target, intrinsic_reward=intrinsic)
        return self.with_successor_targets(net, batch, features)

    def actor_terms(self, net: Net, batch: Batch, inputs: Array) -> LossOutput:
        """The option-critic's terms, and the loss of the critic of the mixed reward."""
        losses, metrics, _ = super().actor_terms(net, batch, inputs)
        value = select(net.eigen_critic(inputs), batch.option)
        losses["eigen_q"] = td_loss(value - batch.eigen_target)
        return LossOutput(losses, metrics | {"options/intrinsic_reward": batch.intrinsic_reward})

    def phases(self) -> list[Phase]:
        """The option-critic's three, which here leave the encoder alone, and then the features'."""
        critic, actor, termination = super().phases()
        return [
            dataclasses.replace(critic, trains=["critic"]),
            dataclasses.replace(actor, trains=["actor", "eigen_critic"]),
            termination,
            *self.successor_phases(self.max_grad_norm),
        ]

    def refresh(self, net: Net, states: Step, is_stored: Array) -> Net:
        """New directions from these states' successor features, each in its old slot."""
        if self.directions_over == "all":
            is_stored &= is_first_occurrence((states.inputs.obs, states.inputs.earlier))

        def successors(state: Step) -> Array:
            return self.successors(net, net["features"](net.features(state)))

        rows = jax.lax.map(successors, states, batch_size=_STATES_AT_ONCE)
        vectors = spectra.leading_vectors(jnp.where(is_stored[:, None], rows, 0), self.options // 2)
        return net.replace(directions=spectra.in_slots(vectors, net.directions))

    def build(self, spaces: Spaces) -> BuiltAgent:
        period = math.ceil(self.direction_period_steps / math.prod(self.rollout_shape))
        return AuxiliaryReplayLearner(
            self,
            spaces,
            self.gradient_workers,
            dict.fromkeys(self.heads, self.pull_period_rollouts),
            refresh=Refresh(period, self.direction_states, self.directions_over == "recent"),
            **self.replay_options(),
        )
