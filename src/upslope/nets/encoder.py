"""The encoder that an agent's heads share: normalization, feature extraction and the RNN."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.config.fields import Config, Requires, setting
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.leaf import Tree
from upslope.core.observation_keys import Key, ObservationKeys, Set, is_under
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep
from upslope.maths.normalizer import Normalizer
from upslope.maths.reward_range import RewardRange
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.features import FeatureLayout, FeatureSize
from upslope.nets.frame_stack import Frames, frames_after, frames_along, frames_at
from upslope.nets.layers import Layers
from upslope.nets.module import Module
from upslope.nets.perception import Perception
from upslope.nets.preprocessing import (
    ImageLayout,
    Inputs,
    InputStatistics,
    flat_features,
    flat_size,
)
from upslope.nets.rnn import RNN
from upslope.nets.set_rows import sets_in, without_padding
from upslope.remat import Mode, mark

NEEDS_MEMORY = Requires("memory='gru' or 'lstm'", lambda values: values["memory"])

NetworkFactory = Callable[..., Any]
"""The type of a setting that holds a user's network."""


def network_setting(role: str) -> Any:
    """The setting `actor_network` or `critic_network`."""
    return setting(None, f"Custom {role} network, as network(inputs, outputs, key).")


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config):
    """How an agent reads its observations, and the hidden layers that follow."""

    hidden: tuple[int, ...] = setting(
        (64, 64), "Hidden layer sizes of each network.", least=1, most=65_536, network=True
    )
    activation: Literal["tanh", "relu"] = setting(
        "tanh", "Activation function: tanh or relu.", network=True
    )
    layer_norm: bool = setting(False, "Layer normalization before each activation.", network=True)
    encoder: NetworkFactory | None = setting(
        None, "Custom feature extractor, as encoder(observation_space, key)."
    )
    ignore: tuple[Key, ...] = setting((), "Keys of the observation that are never read.")
    critic_only: tuple[Key, ...] = setting(
        (), "Keys of the observation that only critics read.", network=True
    )
    sets: tuple[Set, ...] = setting(
        (), "Parts of the observation whose rows have no order.", network=True
    )
    normalize_observations: bool = setting(
        True, "Normalize Box observations by running statistics.", network=True
    )
    image_layout: ImageLayout = setting(
        "auto", "Axis order of images: auto, channels_first, channels_last or flat.", network=True
    )
    frame_stack: int | None = setting(
        None, "Number of stacked frames; none is 1, or 4 on Atari.", least=1, most=64, network=True
    )
    memory: Literal["gru", "lstm"] | None = setting(
        None, "Recurrent network (RNN): gru, lstm or none.", network=True
    )
    memory_size: int = setting(
        64, "Hidden state size of the RNN.", least=1, most=65_536, network=True, needs=NEEDS_MEMORY
    )
    see_last_action: bool = setting(
        False, "Add the previous action to each observation.", network=True
    )
    see_last_reward: bool = setting(
        False, "Add the previous reward to each observation.", network=True
    )
    remat: Mode | None = setting(
        None, "Gradient checkpointing, to save memory: marked, products, segments or none."
    )

    def layers(
        self,
        inputs: int,
        network: NetworkFactory | None = None,
        hidden: tuple[int, ...] | None = None,
    ) -> Layers:
        """The `hidden` layers on `inputs` features, or a custom `network` in their place."""
        widths = () if network else self.hidden if hidden is None else hidden
        layout = inputs.layout if isinstance(inputs, FeatureSize) else None
        form = widths, self.activation, self.remat, self.layer_norm, network
        return Layers(layout.common if layout else inputs, *form, layout=layout)


def observation_keys(values: Mapping[str, Any], *, is_acting: bool = False) -> ObservationKeys:
    """The keys in an agent's settings. Acting needs neither ignored keys nor `critic_only` ones."""
    config = EncoderConfig(**{x: values.get(x, ()) for x in ("ignore", "critic_only", "sets")})
    if not is_acting:
        return ObservationKeys(config.ignore, config.sets)
    sets = tuple(x for x in config.sets if not is_under((*x.key.split("/"),), config.critic_only))
    return ObservationKeys((), sets, config.ignore + config.critic_only)


class InputNormalizer(NamedTuple):
    """Running statistics of observations and rewards. They belong to the policy."""

    observations: InputStatistics
    last_reward: Normalizer | None
    """`None` unless the policy sees the last reward."""
    rewards: RunningMeanStd
    """Of the rewards clipped to `reward_range`."""
    reward_range: RewardRange

    @property
    def is_empty(self) -> Array:
        """Whether no rollout has been seen yet."""
        return self.rewards.is_empty


def statistics_in(snapshot: Any) -> InputNormalizer:
    """The statistics that a policy acts with."""
    parts = jax.tree.leaves(snapshot, is_leaf=lambda x: isinstance(x, InputNormalizer))
    return next(x for x in parts if isinstance(x, InputNormalizer))


class Carry(NamedTuple):
    """What an agent keeps between steps. A part that the settings leave out has width 0."""

    memory: Any
    """The hidden state of each encoder's RNN, side by side."""
    last_action: Any
    frames: Frames = ()
    state: Any = None
    """The agent's own state, by name."""
    noise_key: Any = None
    """The key that exploration samples with, if that lasts for several steps."""


class EncoderInput(NamedTuple):
    """All that the encoder reads at a step. Observations are without their offsets."""

    obs: Tree
    first: Array
    last_action: Array
    last_reward: Array
    earlier: Frames = ()


class Encoder(Module):
    """Features of the observation, followed by the RNN's output if there is one.

    With `shared_layers` they are bsuite's: the hidden layers' output plus relu of the RNN's.
    After those come any features for critics alone, and the rows that actions pick from.
    """

    def __init__(self, config: EncoderConfig, spaces: Spaces, shared_layers: bool = False) -> None:
        self.frame_stack = config.frame_stack or 1
        self.action_space, self.sees_last_action = spaces.action, config.see_last_action
        self._sets = sets_in(spaces, config.sets)
        reading = config.normalize_observations, config.image_layout, self.frame_stack
        self.inputs = Inputs(spaces.observation, *reading, self._sets)
        self._common, self._critic_only = Perception.pair(config, self.inputs)
        self._action_leaves = spaces.action.leaves if config.see_last_action else ()
        self._action_size = sum(map(flat_size, self._action_leaves))
        self._sees_last_reward = config.see_last_reward
        extracted = self._common.size + self._action_size + config.see_last_reward
        if extracted > 10_000_000:
            raise UpslopeError(
                f"An observation would become {extracted:,} inputs, past the limit of 10,000,000. "
                "Use a Box for wide ranges of integers, or bring your own encoder."
            )
        self._rnn = config.memory and RNN(config.memory, extracted, config.memory_size)
        self._trunk = config.layers(extracted) if shared_layers else None
        recurrent = self._rnn.size if self._rnn else 0
        common = self._trunk.size if self._trunk else extracted + recurrent
        self.layout = FeatureLayout(common, self._critic_only.size, self._common.picks)
        self.size = FeatureSize.of(self.layout)
        """The number of features."""
        self.memory_size = self._rnn.state_size if self._rnn else 0
        self.memory_start = 0
        """Where its hidden state begins, among those of an agent's encoders."""

    def memory_scale(self, factor: float) -> Any:
        """Factors [size] that scale only the RNN's output, or `None` if that is not apart."""
        if not self._rnn or self._trunk:
            return None
        places = np.arange(self.size)
        is_memory = (places >= self._rnn.inputs) & (places < self.layout.common)
        return np.where(is_memory, factor, 1).astype(np.float32)

    def legal(self, obs: Tree, mask: Any) -> Any:
        """An action mask that also rules out the padding of sets."""
        return without_padding(self._sets, self.action_space, obs, mask)

    def init_params(self, key: Array) -> Params:
        extractor_key, trunk_key, rnn_key = jax.random.split(key, 3)
        return {
            **self._common.init(extractor_key),
            "critic_only": self._critic_only.init(jax.random.fold_in(key, 3)),
            "trunk": self._trunk.init(trunk_key) if self._trunk else [],
            "memory": self._rnn.init(rnn_key) if self._rnn else {},
        }

    def init_statistics(self) -> InputNormalizer:
        last_reward = Normalizer.empty() if self._sees_last_reward else None
        rewards = RunningMeanStd.empty(), RewardRange.empty()
        return InputNormalizer(self.inputs.init(), last_reward, *rewards)

    def update_statistics(
        self, statistics: InputNormalizer, obs: Tree, raw_reward: Array, reward: Array
    ) -> InputNormalizer:
        """The statistics with rows [T, B] added, whose rewards add-ons have made into `reward`."""
        observations, last_reward, rewards, earlier = statistics
        before, reward_range = rewards.samples.as_float(), earlier.including(reward)
        rewards = rewards.times(reward_range.shrinkage(earlier))
        return InputNormalizer(
            self.inputs.observe(observations, obs, before),
            last_reward and last_reward.including(raw_reward, before),
            rewards.including(reward_range.clipped(reward)),
            reward_range,
        )

    def init_carry(self, num_envs: int, memory_size: int) -> Carry:
        """The carry at the start of an episode, in NumPy so that nothing compiles."""
        return Carry(
            np.zeros((num_envs, memory_size), np.float32),
            np.zeros((num_envs, self._action_size), np.float32),
            tuple(self.inputs.space.blank(num_envs) for _ in range(self.frame_stack - 1)),
        )

    def next_carry(self, inputs: EncoderInput, memory: Array, action: Tree) -> Carry:
        """What to keep after acting on `inputs`."""
        last_action = self._action_features(action, inputs.first.shape)
        return Carry(memory, last_action, frames_after(inputs.earlier, inputs.obs))

    def acting_inputs(self, timestep: TimeStep, carry: Carry) -> EncoderInput:
        frames = frames_at(carry.frames, timestep.obs, timestep.first)
        return EncoderInput(
            timestep.obs, timestep.first, carry.last_action, timestep.last_reward, frames
        )

    def rollout_inputs(self, rollout: Rollout) -> EncoderInput:
        actions = self._action_features(rollout.action, rollout.reward.shape)
        before = jnp.concatenate([rollout.carry.last_action[None], actions[:-1]])
        frames = frames_along(rollout.carry.frames, rollout.obs, rollout.first)
        return EncoderInput(rollout.obs, rollout.first, before, rollout.last_reward, frames)

    def next_inputs(
        self, inputs: EncoderInput, action: Tree, reward: Array, next_obs: Tree
    ) -> EncoderInput:
        """The input at each row's true next observation, which is never a reset."""
        return EncoderInput(
            next_obs,
            jnp.zeros_like(inputs.first),
            self._action_features(action, inputs.first.shape),
            reward,
            frames_after(inputs.earlier, inputs.obs),
        )

    def own_memory(self, memory: Array) -> Array:
        """This encoder's part of an agent's hidden state."""
        return memory[..., self.memory_start : self.memory_start + self.memory_size]

    def step(
        self, statistics: InputNormalizer, inputs: EncoderInput, memory: Array
    ) -> tuple[Array, Array]:
        """Features [..., size] and the next hidden state, one step on from each `memory`."""
        return self._encode(RNN.step, statistics, inputs, memory)

    def unroll(
        self, statistics: InputNormalizer, inputs: EncoderInput, memory: Array
    ) -> tuple[Array, Array]:
        """Features [T, B, size] and the hidden state after each step, from `memory` [B, ...]."""
        return self._encode(RNN.unroll, statistics, inputs, memory)

    def _action_features(self, action: Tree, lead: tuple[int, ...]) -> Array:
        parts = [flat_features(leaf, leaf.pick(action)) for leaf in self._action_leaves]
        return jnp.concatenate([jnp.zeros((*lead, 0), jnp.float32), *parts], axis=-1)

    def _encode(
        self,
        recur: Callable[[RNN, Params, Array, Array, Array], Array],
        statistics: InputNormalizer,
        inputs: EncoderInput,
        memory: Array,
    ) -> tuple[Array, Array]:
        leaves = self.inputs(statistics.observations, inputs.obs, inputs.earlier)
        parts, rows = self._common(self.params, leaves, inputs.obs)
        tail = self._critic_only(self.params["critic_only"], leaves, inputs.obs)[0] + rows
        history = [inputs.last_action]
        if statistics.last_reward:
            history.append(statistics.last_reward(inputs.last_reward)[..., None])
        recent = jnp.where(inputs.first[..., None], 0, jnp.concatenate(history, axis=-1))
        extracted = mark(jnp.concatenate(parts or [recent[..., :0]], axis=-1))
        extracted = jnp.concatenate([extracted, recent], axis=-1)
        features = self._trunk(self.params["trunk"], extracted) if self._trunk else extracted
        if not self._rnn:
            memory = jnp.zeros((*inputs.first.shape, 0), jnp.float32)
        else:
            memory = mark(recur(self._rnn, self.params["memory"], memory, extracted, inputs.first))
            if self._trunk:
                features += jax.nn.relu(self._rnn.output(memory))
            else:
                tail.insert(0, self._rnn.output(memory))
        return jnp.concatenate([features, *tail], axis=-1), memory
