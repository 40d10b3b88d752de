"""An actor and a critic, with as much shared between them as the agent allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope import remat
from upslope.config.fields import setting
from upslope.core.interfaces import Params
from upslope.core.spaces import Spaces
from upslope.maths.distributions import Joint
from upslope.nets.encoder import Carry, Encoder, EncoderConfig, EncoderInput, InputNormalizer
from upslope.nets.heads import PolicyHead, ValueHead

Sharing = Literal["nothing", "encoder", "layers"]
"""With "nothing" the critic has its own encoder. With "layers" both heads are linear."""


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(EncoderConfig):
    """The shape of an actor and a critic."""

    initial_std: float = setting(
        0.65, "First spread of continuous actions, whose range is [-1, 1].", above=0
    )


class Outputs(NamedTuple):
    """The network at each of a batch of steps. The compiler drops whatever goes unread."""

    policy: Joint
    value: Array
    features: Array
    """Those that the actor reads."""


class Network:
    """The groups "encoder", "actor", "critic" and, if nothing is shared, "critic_encoder"."""

    def __init__(self, settings: NetworkSettings, spaces: Spaces, sharing: Sharing) -> None:
        self.encoder = Encoder(settings, spaces, settings.layers if sharing == "layers" else None)
        head = settings.layers(self.encoder.size)
        self.layers = replace(head, widths=()) if sharing == "layers" else head
        self.actor, self.critic = PolicyHead(spaces.action, self.layers), ValueHead(self.layers)
        self._encoders = ("encoder", "critic_encoder") if sharing == "nothing" else ("encoder",)
        self._remat = settings.remat if settings.memory else None

    @property
    def acting_groups(self) -> tuple[str, ...]:
        """The groups that acting needs. A critic's own memory has to be kept up while acting."""
        return (*self._encoders[: 2 if self.encoder.memory_size else 1], "actor")

    def init(self, key: Array, std: Array) -> Params:
        """Every group's weights."""
        actor_key, critic_key, *keys = jax.random.split(key, 4)
        return {
            **{name: self.encoder.init(keys[i]) for i, name in enumerate(self._encoders)},
            "actor": self.actor.init(actor_key, std),
            "critic": self.critic.init(critic_key),
        }

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory. Two encoders keep theirs side by side."""
        return self.encoder.init_carry(num_envs, len(self._encoders))

    def policy(
        self,
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        mask: Array,
        memory: Array,
    ) -> tuple[Joint, Array]:
        """One step with the acting groups alone: the policy, and the memory afterwards."""
        features, memory = self._encode(self.encoder.step, params, statistics, senses, memory)
        return self.actor(params["actor"], features[0], mask), memory

    def step(
        self,
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        mask: Array,
        memory: Array,
    ) -> tuple[Outputs, Array]:
        """One step on from each `memory`, and the memory afterwards."""
        features, memory = self._encode(self.encoder.step, params, statistics, senses, memory)
        return self._heads(params, features, mask), memory

    def unroll(
        self,
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        mask: Array,
        memory: Array,
    ) -> tuple[Outputs, Array]:
        """Steps [T, B] on from `memory` [B, ...], and the memory after each."""
        if not self._remat:
            features, memory = self._encode(self.encoder.unroll, params, statistics, senses, memory)
            return self._heads(params, features, mask), memory

        # The heads go inside the loop too, or their activations would still grow with T.
        def step(memory: Array, row: tuple[EncoderInput, Array]) -> tuple[Array, Any]:
            outputs, memory = self.step(params, statistics, *row, memory)
            return memory, (outputs, memory)

        outputs, memories = remat.scan(step, memory, (senses, mask), self._remat)[1]
        return outputs, memories

    def _encode(
        self,
        run: Callable[..., tuple[Array, Array]],
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        memory: Array,
    ) -> tuple[list[Array], Array]:
        """The features of each encoder that `params` holds, and their joined memories."""
        width = self.encoder.memory_size
        results = [
            run(params[name], statistics, senses, memory[..., i * width : (i + 1) * width])
            for i, name in enumerate(self._encoders)
            if name in params
        ]
        return [x for x, _ in results], jnp.concatenate([after for _, after in results], axis=-1)

    def _heads(self, params: Params, features: list[Array], mask: Array) -> Outputs:
        policy = self.actor(params["actor"], features[0], mask)
        return Outputs(policy, self.critic(params["critic"], features[-1]), features[0])
