"""`OffPolicy`: the base of agents that learn from a replay buffer."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import Requires, setting
from upslope.config.schedules import Linear, Scheduled
from upslope.core.interfaces import BuiltAgent, Mode
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.learning.acting import checked_output
from upslope.learning.batch import Batch, Step
from upslope.learning.net import Net
from upslope.learning.off_policy_learner import OffPolicyLearner
from upslope.learning.replay_agent import ReplayAgent
from upslope.learning.replay_batches import replay_capacity
from upslope.nets.policies import uniform_action, uniform_log_prob

_PRIORITIZED = Requires("prioritized=True", lambda values: values["prioritized"])


@dataclass(frozen=True, kw_only=True)
class OffPolicy(ReplayAgent):
    """The base of an agent that learns from a replay buffer.

    `prepare` is given each sampled batch, with `n_step_return`, `discount` and `importance`.
    """

    data_settings: ClassVar[tuple[str, ...]] = ("data_share",)
    worker_mode: ClassVar[Mode] = "async"
    default_num_envs: ClassVar[int] = 4
    default_rollout_size: ClassVar[int] = 16
    min_rollout_steps: ClassVar[int] = 1
    default_capacity: ClassVar[int] = 1_000_000
    """The most rows in the replay buffer, when `replay_capacity` is automatic."""

    scale_by_returns: bool = setting(
        False,
        "Divide rewards by the size of discounted returns, not by that of rewards.",
        network=True,
        needs=Requires("scale_rewards=True", lambda values: values["scale_rewards"]),
    )
    huber_delta: float | None = setting(
        None, "TD error beyond which the Huber loss is linear; none is squared error.", above=0
    )
    updates_per_step: float = setting(
        1.0, "Updates per transition (update-to-data ratio).", above=0, most=10_000, traced=False
    )
    replay_capacity: int | None = setting(None, "Replay buffer size; none is automatic.", least=1)
    warmup_steps: int = setting(
        1_000, "Random transitions before learning starts.", least=0, most=2_000_000_000
    )
    return_steps: int = setting(1, "The n of n-step returns.", least=1, most=1_000)
    prioritized: bool | None = setting(False, "Prioritized experience replay: sample by TD error.")
    priority_alpha: float = setting(
        0.6, "Exponent of the priorities.", least=0, most=1, needs=_PRIORITIZED
    )
    priority_beta: Scheduled = setting(
        0.4, "Exponent of the importance-sampling weights.", least=0, most=1, needs=_PRIORITIZED
    )
    data_share: float = setting(
        0.5, "With data, the share of each batch that it gives.", above=0, most=0.99, traced=False
    )

    def huber_limit(self, net: Net) -> Any:
        """The error at which a Huber loss turns linear, or `None`. It follows `largest_reward`."""
        return None if self.huber_delta is None else self.huber_delta * net.largest_reward

    def random_action(self, net: Net, step: Step, key: Array) -> Tree:
        """The action during warm-up: by default, uniform over the legal ones."""
        return uniform_action(net.spaces.action, step.mask, key)

    def is_warming_up(self, net: Net) -> Array:
        """Whether the run is within its `warmup_steps`."""
        return jnp.asarray(net.normalizer.is_warming_up)

    def explore(self, net: Net, step: Step, key: Array) -> tuple[Any, ...]:
        """`act`, but with `random_action` and its `log_prob` until warm-up is over."""
        action, extras, state = checked_output(self.act(net, step, key), net.spaces, step)
        choose = functools.partial(jnp.where, self.is_warming_up(net))
        if "log_prob" in extras:
            uniform = uniform_log_prob(net.spaces.action, step.mask)
            extras["log_prob"] = choose(uniform, extras["log_prob"])
        return jax.tree.map(choose, self.random_action(net, step, key), action), extras, state

    def td_error(self, net: Net, batch: Batch) -> Array:
        """What each row's priority is made from, with `prioritized`."""
        return jnp.asarray(net.value(batch) - batch.value_target)

    def actor_exploration(self, exploration: Array, rank: Array) -> Array:
        """The `exploration_setting` of one of Ray's actors, whose ranks run from 0 to 1."""
        return exploration

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        agent = super().resolved(num_envs, frame_stack=frame_stack)
        capacity = replay_capacity(
            self.replay_capacity, self.default_capacity, observation_bytes, agent.rollout_shape
        )
        return agent.changed(replay_capacity=capacity, prioritized=bool(self.prioritized))

    def schedules(self) -> dict[str, Linear]:
        unused = () if self.prioritized else ("priority_alpha", "priority_beta")
        return {name: line for name, line in super().schedules().items() if name not in unused}

    def build(self, spaces: Spaces) -> BuiltAgent:
        return OffPolicyLearner(self, spaces)
