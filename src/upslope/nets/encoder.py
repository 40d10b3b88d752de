"""The trunk that an agent's heads share: normalisation, perception and memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.config.fields import Config, Requires, setting
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, StepResult, TimeStep
from upslope.maths.normalizer import Normalizer
from upslope.maths.reward_range import RewardRange
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.extractors import CustomExtractor, FeatureExtractor
from upslope.nets.frame_stack import Frames, frames_after, frames_along, frames_at
from upslope.nets.layers import Layers
from upslope.nets.preprocessing import (
    ImageLayout,
    Inputs,
    InputStatistics,
    flat_features,
    flat_size,
)
from upslope.nets.rnn import RNN
from upslope.remat import Mode, mark

MEMORY = Requires("memory='gru' or 'lstm'", lambda values: values["memory"])


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config):
    """How an agent reads its observations, and the layers that follow."""

    hidden: tuple[int, ...] = setting(
        (64, 64), "Layer widths of each network.", least=1, most=65_536, network=True
    )
    activation: Literal["tanh", "relu"] = setting("tanh", "tanh or relu.", network=True)
    layer_norm: bool = setting(False, "Normalise each layer before its activation.", network=True)
    encoder: Callable[..., Any] | None = setting(
        None, "Your own network, as encoder(observation_space, key)."
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations as they arrive.", network=True
    )
    image_layout: ImageLayout = setting(
        "auto", "auto, channels_first, channels_last or flat.", network=True
    )
    frame_stack: int | None = setting(
        None, "Observations seen at once; none is 1, or 4 on Atari.", least=1, most=64, network=True
    )
    memory: Literal["gru", "lstm"] | None = setting(
        None, "A recurrent cell: gru, lstm or none.", network=True
    )
    memory_size: int = setting(
        64, "Units of the recurrent cell.", least=1, most=65_536, network=True, needs=MEMORY
    )
    see_last_action: bool = setting(
        False, "Add the previous action to each observation.", network=True
    )
    see_last_reward: bool = setting(
        False, "Add the previous reward to each observation.", network=True
    )
    remat: Mode | None = setting(
        None, "Recompute activations to save memory: marked, products, segments or none."
    )

    def layers(self, inputs: int) -> Layers:
        """The hidden layers on so many inputs."""
        return Layers(inputs, self.hidden, self.activation, self.remat, self.layer_norm)


class InputNormalizer(NamedTuple):
    """What normalisation has measured. It belongs to the policy."""

    observations: InputStatistics
    last_reward: Normalizer | None
    """Only if the policy sees it."""
    rewards: RunningMeanStd
    """Of rewards within the range."""
    reward_range: RewardRange

    @property
    def is_empty(self) -> Array:
        """Whether no rollout has been seen yet."""
        return self.rewards.is_empty


def statistics_in(snapshot: Any) -> InputNormalizer:
    """Those that a policy acts with."""
    parts = jax.tree.leaves(snapshot, is_leaf=lambda x: isinstance(x, InputNormalizer))
    return next(x for x in parts if isinstance(x, InputNormalizer))


class Carry(NamedTuple):
    """What an agent keeps between steps. A part that the settings leave out has width 0."""

    memory: Any
    last_action: Any
    frames: Frames = ()
    noise: Any = None
    """The state of exploration noise that has one."""
    option: Any = None
    """The one that is running, for an agent with options."""
    held: Any = None
    """The key that exploration draws from, if it lasts for several steps."""


class EncoderInput(NamedTuple):
    """The encoder's input for a step."""

    obs: Tree
    first: Array
    last_action: Array
    last_reward: Array
    earlier: Frames = ()


class Encoder:
    """Features of what is seen now, followed by those of what is remembered.

    With `trunk`, they are instead bsuite's: those layers on what is seen, plus relu of the memory.
    """

    def __init__(
        self,
        settings: EncoderConfig,
        spaces: Spaces,
        trunk: Callable[[int], Layers] | None = None,
    ) -> None:
        self.frame_stack = settings.frame_stack or 1
        self.action_space, self.sees_last_action = spaces.action, settings.see_last_action
        self.inputs = Inputs(
            spaces.observation,
            settings.normalize_observations,
            settings.image_layout,
            self.frame_stack,
        )
        self._perception = (
            CustomExtractor(self.inputs, settings.encoder, settings.remat)
            if settings.encoder
            else FeatureExtractor(self.inputs, settings.remat, settings.layer_norm)
        )
        self._action_leaves = spaces.action.leaves if settings.see_last_action else ()
        self._action_size = sum(map(flat_size, self._action_leaves))
        self._see_reward = settings.see_last_reward
        seen = self._perception.size + self._action_size + self._see_reward
        if seen > 10_000_000:
            raise UpslopeError(
                f"An observation would become {seen:,} inputs, past the limit of 10,000,000. "
                "Use a Box for wide ranges of integers, or bring your own encoder."
            )
        self._memory = settings.memory and RNN(settings.memory, seen, settings.memory_size)
        self._trunk = trunk(seen) if trunk else None
        remembered = self._memory.size if self._memory else 0
        self.size = self._trunk.size if self._trunk else seen + remembered
        self.memory_size = self._memory.state_size if self._memory else 0

    def init(self, key: Array) -> Params:
        """Weights under "perception", "trunk" and "memory"; plain vectors need none."""
        perception_key, trunk_key, memory_key = jax.random.split(key, 3)
        return {
            "perception": self._perception.init(perception_key),
            "trunk": self._trunk.init(trunk_key) if self._trunk else [],
            "memory": self._memory.init(memory_key) if self._memory else {},
        }

    @functools.cached_property
    def has_weights(self) -> bool:
        """Whether there is anything in it to train."""
        return bool(jax.tree.leaves(jax.eval_shape(lambda: self.init(jax.random.key(0)))))

    def init_statistics(self) -> InputNormalizer:
        """Statistics before any data."""
        last_reward = Normalizer.empty() if self._see_reward else None
        return InputNormalizer(
            self.inputs.init(), last_reward, RunningMeanStd.empty(), RewardRange.empty()
        )

    def observe(self, statistics: InputNormalizer, rollout: Rollout) -> InputNormalizer:
        """The statistics with a rollout added."""
        observations, last_reward, rewards, earlier = statistics
        before, reward_range = rewards.samples.as_float(), earlier.including(rollout.reward)
        rewards = rewards.times(reward_range.shrinkage(earlier))
        return InputNormalizer(
            self.inputs.observe(observations, rollout.obs, before),
            last_reward and last_reward.including(rollout.reward, before),
            rewards.including(reward_range.clipped(rollout.reward)),
            reward_range,
        )

    def init_carry(self, num_envs: int, copies: int = 1) -> Carry:
        """Empty memory for so many copies of the encoder, in NumPy so that nothing compiles."""
        return Carry(
            np.zeros((num_envs, copies * self.memory_size), np.float32),
            np.zeros((num_envs, self._action_size), np.float32),
            tuple(self.inputs.space.blank(num_envs) for _ in range(self.frame_stack - 1)),
        )

    def carry_on(self, senses: EncoderInput, memory: Array, action: Tree) -> Carry:
        """What to keep after acting on `senses`."""
        last_action = self._action_features(action, senses.first.shape)
        return Carry(memory, last_action, frames_after(senses.earlier, senses.obs))

    def _action_features(self, action: Tree, lead: tuple[int, ...]) -> Array:
        """An internal action as the next step will see it."""
        parts = [flat_features(leaf, leaf.pick(action)) for leaf in self._action_leaves]
        return jnp.concatenate([jnp.zeros((*lead, 0), jnp.float32), *parts], axis=-1)

    def senses(self, rollout: Rollout) -> tuple[EncoderInput, EncoderInput]:
        """The input at each row of a rollout, and at each row's true successor."""
        actions = self._action_features(rollout.action, rollout.reward.shape)
        before = jnp.concatenate([rollout.carry.last_action[None], actions[:-1]])
        frames = frames_along(rollout.carry.frames, rollout.obs, rollout.first)
        now = EncoderInput(rollout.obs, rollout.first, before, rollout.last_reward, frames)
        return now, self.successor(now, rollout.action, rollout.step_result)

    def successor(
        self, senses: EncoderInput, action: Tree, step_result: StepResult
    ) -> EncoderInput:
        """The input at the true successor of each row."""
        return EncoderInput(
            step_result.next_obs,
            jnp.zeros_like(senses.first),
            self._action_features(action, senses.first.shape),
            step_result.reward,
            frames_after(senses.earlier, senses.obs),
        )

    def sense(self, timestep: TimeStep, carry: Carry) -> EncoderInput:
        """The input while acting."""
        frames = frames_at(carry.frames, timestep.obs, timestep.first)
        return EncoderInput(
            timestep.obs, timestep.first, carry.last_action, timestep.last_reward, frames
        )

    def step(
        self, params: Params, statistics: InputNormalizer, senses: EncoderInput, memory: Array
    ) -> tuple[Array, Array]:
        """Features [..., size] and the memory afterwards, one step on from each `memory`."""
        return self._encode(RNN.step, params, statistics, senses, memory)

    def unroll(
        self, params: Params, statistics: InputNormalizer, senses: EncoderInput, memory: Array
    ) -> tuple[Array, Array]:
        """Features [T, B, size] and the memory after each step, starting from `memory` [B, ...]."""
        return self._encode(RNN.unroll, params, statistics, senses, memory)

    def _encode(
        self,
        recur: Callable[[RNN, Params, Array, Array, Array], Array],
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        memory: Array,
    ) -> tuple[Array, Array]:
        leaves = self.inputs(statistics.observations, senses.obs, senses.earlier)
        history = [senses.last_action]
        if statistics.last_reward:
            history.append(statistics.last_reward(senses.last_reward)[..., None])
        recent = jnp.where(senses.first[..., None], 0, jnp.concatenate(history, axis=-1))
        perceived = mark(self._perception(params["perception"], leaves))
        seen = jnp.concatenate([perceived, recent], axis=-1)
        features = self._trunk(params["trunk"], seen) if self._trunk else seen
        if not self._memory:
            return features, jnp.zeros((*senses.first.shape, 0), jnp.float32)
        memory = mark(recur(self._memory, params["memory"], memory, seen, senses.first))
        remembered = self._memory.output(memory)
        if self._trunk:
            return features + jax.nn.relu(remembered), memory
        return jnp.concatenate([features, remembered], axis=-1), memory
