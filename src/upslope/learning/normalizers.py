"""The running statistics of a run, in two forms that differ in how they scale values.

Each also carries the current value of any hyperparameter that `act` reads, so that a policy needs
nothing but its snapshot.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.maths.return_scale import ReturnScale
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.encoder import InputNormalizer


class ReturnNormalizer(NamedTuple):
    """For policy gradients: rewards keep their units, and PopArt scales the critic's output."""

    inputs: InputNormalizer
    rollout_inputs: InputNormalizer
    """The statistics the rollout was collected with. Learning uses them, so ratios start at 1."""
    returns: RunningMeanStd
    acting_values: dict[str, Array]

    @classmethod
    def start(cls, _: Any, inputs: InputNormalizer, snapshot: Any) -> "ReturnNormalizer":
        inputs = snapshot.normalizer.inputs if snapshot else inputs
        has_critic = snapshot and "critic" in snapshot.params  # Its output is in those units.
        return cls(inputs, inputs, snapshot.returns if has_critic else RunningMeanStd.empty(), {})

    @property
    def network_inputs(self) -> InputNormalizer:
        return self.rollout_inputs

    def updated(self, agent: Any, inputs: InputNormalizer, reward: Array) -> "ReturnNormalizer":
        """With the input statistics that include a new rollout.

        A new policy ignores its input, so the first rollout can be learned from with its own
        statistics and still start from ratios of 1. Raw units never reach a gradient.
        """
        before, returns = self.inputs, self.returns
        acted = jax.tree.map(lambda new, old: jnp.where(before.is_empty, new, old), inputs, before)
        if agent.scale_rewards:
            returns = returns.times(inputs.reward_range.shrinkage(before.reward_range))
        return self._replace(inputs=inputs, rollout_inputs=acted, returns=returns)

    def scale_reward(self, agent: Any, reward: Array, bonus: Any = 0) -> Array:
        """Rewards with outliers clipped, plus any exploration bonus, in their own units."""
        return jnp.asarray(clipped_reward(agent, self.inputs, reward) + bonus)

    def unscale_value(self, agent: Any, value: Array) -> Array:
        return self.returns.mean + self.returns.scale * value

    def with_acting_values(self, agent: Any, values: Mapping[str, Array]) -> "ReturnNormalizer":
        return self._replace(acting_values=dict(values))

    def values_for_acting(self, agent: Any) -> dict[str, Array]:
        return self.acting_values

    def snapshot(self, params: Params) -> "ReturnSnapshot":
        return ReturnSnapshot(params, self.inputs, self.returns, self.acting_values)


class ReturnSnapshot(NamedTuple):
    """The policy of an agent with a `ReturnNormalizer`."""

    params: Params
    inputs: InputNormalizer
    returns: RunningMeanStd
    acting_values: dict[str, Array]

    @property
    def normalizer(self) -> ReturnNormalizer:
        return ReturnNormalizer(self.inputs, self.inputs, self.returns, self.acting_values)


class RewardNormalizer(NamedTuple):
    """For action values: rewards are divided by their typical size."""

    inputs: InputNormalizer
    rewards: RunningMeanStd
    """The moments [2] of the rewards, and of whether they are nonzero."""
    exploration: Array
    """The value of the agent's `exploration_setting`."""
    is_warming_up: Array
    acting_values: dict[str, Array]
    returns: ReturnScale | None = None
    """With `scale_by_returns`, what rewards are divided by instead."""

    @classmethod
    def start(cls, agent: Any, inputs: InputNormalizer, snapshot: Any) -> "RewardNormalizer":
        by_returns = agent.scale_rewards and getattr(agent, "scale_by_returns", False)
        rewards, returns = RunningMeanStd.empty((2,)), ReturnScale.empty() if by_returns else None
        if snapshot:
            inputs, rewards, *_, returns = snapshot.normalizer
        return cls(inputs, rewards, jnp.float32(0), jnp.bool(not snapshot), {}, returns)

    @property
    def network_inputs(self) -> InputNormalizer:
        return self.inputs

    @property
    def reward_size(self) -> Array:
        """What rewards are divided by."""
        return self.returns.size if self.returns else typical_reward(self.rewards)

    def updated(self, agent: Any, inputs: InputNormalizer, reward: Array) -> "RewardNormalizer":
        """With the input statistics that include a new rollout, and with that rollout's rewards."""
        shrinkage = inputs.reward_range.shrinkage(self.inputs.reward_range)
        reward = agent.clip_reward(inputs.reward_range.clipped(reward))
        rewards = including_rewards(self.rewards, reward, shrinkage)
        return self._replace(inputs=inputs, rewards=rewards)

    def scale_reward(self, agent: Any, reward: Array, bonus: Any = 0) -> Array:
        """Rewards with outliers clipped, plus any exploration bonus, in the units of values."""
        reward = clipped_reward(agent, self.inputs, reward) + bonus
        return jnp.asarray(reward / self.reward_size if agent.scale_rewards else reward)

    def unscale_value(self, agent: Any, value: Array) -> Array:
        return value * self.reward_size if agent.scale_rewards else value

    def with_acting_values(self, agent: Any, values: Mapping[str, Array]) -> "RewardNormalizer":
        others = dict(values)
        exploration = jnp.array(others.pop(agent.exploration_setting, 0), jnp.float32)
        return self._replace(exploration=exploration, acting_values=others)

    def values_for_acting(self, agent: Any) -> dict[str, Array]:
        name = agent.exploration_setting
        return self.acting_values | ({name: self.exploration} if name else {})

    def snapshot(self, params: Params) -> "RewardSnapshot":
        return RewardSnapshot(params, self)


class RewardSnapshot(NamedTuple):
    """The policy of an agent with a `RewardNormalizer`."""

    params: Params
    normalizer: RewardNormalizer


class Model(NamedTuple):
    """What an agent has learned."""

    params: Params
    """By parameter group."""
    normalizer: Any


def clipped_reward(agent: Any, inputs: InputNormalizer, reward: Array) -> Array:
    """Rewards within `reward_clip`, and with `scale_rewards` rid of outliers."""
    reward = inputs.reward_range.clipped(reward) if agent.scale_rewards else reward
    return jnp.asarray(agent.clip_reward(reward))


def including_rewards(moments: RunningMeanStd, reward: Array, shrinkage: Array) -> RunningMeanStd:
    """The moments [2] of rewards and of their being nonzero, with earlier rewards shrunk."""
    moments = moments.times(jnp.stack([shrinkage, jnp.ones_like(shrinkage)]))
    return moments.including(jnp.stack([reward, reward != 0], axis=-1))


def typical_reward(moments: RunningMeanStd, default: Any = 1) -> Array:
    """The root mean square of the nonzero rewards, which sparseness does not shrink."""
    (mean, share), variance = moments.mean, moments.variance[0]
    size = jnp.sqrt((variance + mean**2) / jnp.maximum(share, 1e-30))
    return jnp.where((share > 0) & (size > 0), size, default)
