"""`Agent`: the hyperparameters that every agent has, and the methods that it defines."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from jax import Array

from upslope.config.agent_config import AgentConfig
from upslope.config.fields import setting
from upslope.config.schedules import Scheduled
from upslope.core.errors import UpslopeError
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.learning.batch import Batch, Rows, Step
from upslope.learning.net import Net
from upslope.learning.phase import Phase
from upslope.maths.td import select
from upslope.nets.action_spaces import DiscreteActions
from upslope.nets.critics import ActionInputCritic, BoxCritic, QHead, ValueHead
from upslope.nets.encoder import NEEDS_MEMORY, EncoderConfig
from upslope.nets.networks import Networks


@dataclass(frozen=True, kw_only=True)
class Agent(EncoderConfig, AgentConfig):
    """The base of every agent. Its methods are pure, and run under `jax.jit`."""

    normalizer: ClassVar[Any]
    """`ReturnNormalizer` or `RewardNormalizer`."""
    exploration_setting: ClassVar[str | None] = None
    """The name of the hyperparameter that sets how much `act` explores, such as "epsilon"."""
    info_keys: ClassVar[tuple[str, ...]] = ()
    """The entries of the environment's `info` that `batch.info` holds."""
    default_num_envs: ClassVar[int] = 8
    """Parallel environments, when `num_envs` is automatic."""
    default_rollout_size: ClassVar[int] = 1024
    """Transitions in a rollout, when `rollout_steps` is automatic."""
    min_rollout_steps: ClassVar[int] = 32

    num_envs: int | None = setting(
        None, "Number of parallel environments; none is automatic.", least=1, most=1_000_000
    )
    rollout_steps: int | None = setting(
        None, "Steps per environment between updates; none is automatic.", least=1, most=10_000_000
    )
    memory_steps: int = setting(
        64, "Length of truncated backpropagation through time.", least=1, needs=NEEDS_MEMORY
    )
    gamma: Scheduled = setting(0.99, "Discount factor.", least=0, most=1)
    reward_clip: float | None = setting(None, "Clip rewards to this size for learning.", above=0)
    scale_rewards: bool = setting(True, "Normalize rewards or returns by running statistics.")
    matmul_dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "Mixed precision: what learning multiplies in, float32 or bfloat16."
    )
    noise_hold_steps: int = setting(
        1, "Mean steps for which exploration noise is kept the same.", least=1, most=100_000
    )

    @abstractmethod
    def networks(self, spaces: Spaces, key: Array) -> Networks:
        """The networks, with their initial weights."""

    @abstractmethod
    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        """An action for each environment, which is the greedy one if `key` is `None`.

        Returns the action, a dict of extras to record with it, and perhaps the next `step.state`.
        """

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch | tuple[Net, Batch]:
        """The batch with its targets, which stay fixed while the phases run; or a net and that."""
        return batch

    @abstractmethod
    def phases(self) -> Sequence[Phase]:
        """What is trained and how, in the order in which it runs."""

    def initial_state(self, spaces: Spaces) -> dict[str, Any]:
        """NumPy arrays that `act` carries through an episode, for one environment."""
        return {}

    def explore(self, net: Net, step: Step, key: Array) -> tuple[Any, ...]:
        """What the agent does in training."""
        return self.act(net, step, key)

    def clip_reward(self, reward: Array) -> Array:
        """Rewards, clipped to ±`reward_clip` if that is set."""
        limit = self.reward_clip
        return reward if limit is None else reward.clip(-limit, limit)

    # What `net.policy`, `net.value`, `net.q_value` and `net.q_values` call.

    def policy(self, net: Net, rows: Rows) -> Any:
        """By default, the network `actor` on the features and the action mask."""
        if "actor" not in net.networks.groups:
            raise UpslopeError(f"{self.name} has no policy network. Use net.q_values().")
        return net.actor(net.features(rows), rows.mask)

    def value(self, net: Net, rows: Rows) -> Array:
        """By default, the first `ValueHead`, or else `q_value` at the batch's action."""
        if critic := _first(net, ValueHead):
            return jnp.asarray(critic(critic_features(net, rows)))
        if (action := getattr(rows, "action", None)) is None:
            raise UpslopeError(f"{self.name} values actions, so use net.q_value(action, ...).")
        return self.q_value(net, rows, action)

    def q_value(self, net: Net, rows: Rows, action: Tree) -> Array:
        """By default, the first `BoxCritic`, or else the action's entry in `q_values`."""
        if critic := _first(net, BoxCritic | ActionInputCritic):
            return jnp.asarray(critic(critic_features(net, rows), action))
        return select(self.q_values(net, rows), DiscreteActions(net.spaces.action).flat(action))

    def q_values(self, net: Net, rows: Rows) -> Array:
        """By default, the first `QHead`."""
        if critic := _first(net, QHead):
            return jnp.asarray(critic.values(critic_features(net, rows)))
        raise UpslopeError(f"{self.name} has no q_values. Use net.value() or net.policy().")

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        num_envs = self.num_envs or num_envs or self.default_num_envs
        steps = max(self.min_rollout_steps, math.ceil(self.default_rollout_size / num_envs))
        return dataclasses.replace(
            self,
            num_envs=num_envs,
            rollout_steps=self.rollout_steps or steps,
            frame_stack=self.frame_stack or frame_stack,
        )

    @property
    def rollout_shape(self) -> tuple[int, int]:
        """`rollout_steps` and `num_envs`, once they are resolved."""
        assert self.rollout_steps
        assert self.num_envs
        return self.rollout_steps, self.num_envs

    @property
    def window_steps(self) -> int:
        """The most consecutive steps that a loss is taken over."""
        return self.memory_steps if self.memory else 1


def _first(net: Net, kind: Any) -> Any:
    """The network of a kind that is called "critic", or else the first."""
    names = [name for name, x in net.networks.groups.items() if isinstance(x, kind)]
    return net["critic" if "critic" in names else names[0]] if names else None


def critic_features(net: Net, rows: Rows) -> Array:
    has_own = "critic_encoder" in net.networks.encoders
    return net.features(rows, encoder="critic_encoder" if has_own else "encoder")
