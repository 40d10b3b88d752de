"""Acting with options: one runs until it stops, and then the critic chooses the next."""

from abc import ABC
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agents.off_policy import OffPolicy, OffPolicySettings, Snapshot
from upslope.agents.settings import WorkerSettings
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import Hyperparameters, Mean, MetricMeans, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.algorithm import Model
from upslope.maths.options import choose_option
from upslope.maths.td import greedy, select
from upslope.nets.action_spaces import DiscreteActions
from upslope.nets.actor_critic import NetworkSettings
from upslope.nets.encoder import Carry
from upslope.nets.heads import PolicyHead
from upslope.nets.layers import MLP


@dataclass(frozen=True, kw_only=True)
class OptionSettings(WorkerSettings, NetworkSettings, OffPolicySettings):
    """Which options there are, and how they are chosen."""

    usual_rollout: ClassVar[int] = 128
    least_rollout_steps: ClassVar[int] = 16

    activation: Literal["tanh", "relu"] = with_default(OffPolicySettings, "activation", "relu")
    options: int = setting(4, "Options that are learned.", least=1, most=256, network=True)
    primitives: bool = setting(False, "Offer each action as a one-step option.", network=True)
    epsilon: float | Linear = setting(0.1, "The chance of a random option.", least=0, most=1)
    pull_period_rollouts: int = setting(
        1, "Rollouts between the workers' pulls of the heads.", least=1, most=1_000_000
    )


class Running(NamedTuple):
    """The option that chose an action. Primitive actions are numbered after the learned options."""

    option: Any
    age: Any
    """Its steps so far, that one included."""
    survival: Any
    """Its chance of having lasted that long."""


class OptionActor(OffPolicy, ABC):
    """The heads "critic" (Q over options), "actor" (their policies) and "termination"."""

    exploration_dial = "epsilon"
    groups: tuple[str, ...] = "encoder", "critic", "actor", "termination"
    """Those that a policy keeps."""

    def __init__(self, settings: OptionSettings, spaces: Spaces, inputs: int | None = None) -> None:
        super().__init__(settings, spaces)
        self.count = settings.options
        purpose, way_out = "Offering primitive actions as options", "Set primitives=False."
        self.primitives = (
            DiscreteActions(spaces.action, purpose, way_out) if settings.primitives else None
        )
        self.head_layers = layers = settings.layers(inputs or self.encoder.size)
        self.critic = MLP(layers, self.count + (self.primitives.size if self.primitives else 0))
        self.actor = PolicyHead(spaces.action, layers, self.count)
        self.termination = MLP(layers, self.count)

    def head_inputs(self, params: Params, encoded: Array) -> Array:
        """What the heads read, given the encoder's output."""
        del params
        return encoded

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """Values of 0, uniform policies, and an even chance of stopping."""
        keys = jax.random.split(key, 3)
        return {
            "critic": self.critic.init(keys[0]),
            "actor": self.actor.init(keys[1], hyperparameters["initial_std"]),
            "termination": self.termination.init(keys[2]),
        }

    def snapshot(self, model: Model) -> Snapshot:
        """All that acting and drawing need."""
        return Snapshot({group: model.params[group] for group in self.groups}, model.statistics)

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory, and no option."""
        blank = np.zeros(num_envs, np.int32)
        running = Running(blank, blank, np.zeros(num_envs, np.float32))
        return super().init_carry(num_envs)._replace(option=running)

    def act(
        self, snapshot: Snapshot, carry: Carry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, Running]:
        """Without exploring, an option stops once it is likelier than not to have stopped."""
        params, senses, before = snapshot.params, self.encoder.sense(timestep, carry), carry.option
        encoded, memory = self.encoder.step(
            params["encoder"], snapshot.scales.inputs, senses, carry.memory
        )
        inputs = self.head_inputs(params, encoded)
        values, legal = self.critic(params["critic"], inputs), self.legal(timestep.mask)
        stop = self.stop_chance(params, inputs, before.option)
        survival = before.survival * (1 - stop)
        stop_key, option_key, action_key = jax.random.split(key, 3)
        if explore:
            stops = timestep.first | (jax.random.uniform(stop_key, stop.shape, jnp.float32) < stop)
            fresh = choose_option(option_key, values, legal, snapshot.scales.exploration)
        else:
            stops, fresh = timestep.first | (survival <= 0.5), greedy(values, legal)
        running = jax.tree.map(
            lambda new, old: jnp.where(stops, new, old),
            Running(fresh, 1, 1),
            Running(before.option, before.age + 1, survival),
        )
        policy = self.actor(params["actor"], inputs, timestep.mask, running.option)
        action = policy.sample(action_key) if explore else policy.mode()
        action = self._or_primitive(action, running.option)
        carry = self.encoder.carry_on(senses, memory, action)._replace(option=running)
        return action, carry, running

    def legal(self, mask: Array) -> Array:
        """Which options may be chosen [..., options]."""
        learned = jnp.ones((*mask.shape[:-1], self.count), bool)
        if not self.primitives:
            return learned
        return jnp.concatenate([learned, self.primitives.legal(mask)], axis=-1)

    def stop_chance(self, params: Params, inputs: Array, option: Array) -> Array:
        """β [...]. A primitive action always stops."""
        logit = select(self.termination(params["termination"], inputs), option)
        return jnp.where(option < self.count, jax.nn.sigmoid(logit), 1)

    def usage(self, rollout: Rollout, stop: Array) -> MetricMeans:
        """How much each option ran, for how long, and its chance to `stop` after each step."""
        running: Running = rollout.extras
        before = jax.tree.map(
            lambda start, x: jnp.concatenate([start[None], x[:-1]]), rollout.carry.option, running
        )
        ended, options = (
            (running.age == 1) & (before.age > 0),
            jnp.arange(self.count)[:, None, None],
        )
        runs, ends = running.option[None] == options, ended[None] & (before.option[None] == options)
        sums = jnp.stack([runs, runs * stop[None], ends, ends * before.age[None]]).sum(axis=(2, 3))
        names = ["options", *(f"option_{i}" for i in range(self.count))]
        metrics: MetricMeans = {}
        for name, (steps, stops, count, ages) in zip(names, [sums.sum(1), *sums.T], strict=True):
            metrics[f"{name}/usage"] = steps / stop.size
            metrics[f"{name}/termination_rate"] = Mean(stops / jnp.maximum(steps, 1), steps)
            metrics[f"{name}/length"] = Mean(ages / jnp.maximum(count, 1), count)
        return metrics

    def _or_primitive(self, action: Tree, option: Array) -> Tree:
        if not self.primitives:
            return action
        index = jnp.where(option < self.count, self.primitives.flat(action), option - self.count)
        return self.primitives.nest(index)
