"""How a cost's multiplier reaches an agent: by its advantages, its actor or its rewards."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.learning.agent import critic_features
from upslope.learning.batch import Batch, Step
from upslope.learning.net import Net
from upslope.learning.normalizers import ReturnNormalizer
from upslope.learning.off_policy import OffPolicy
from upslope.learning.phase import Epochs, LossOutput, Phase
from upslope.maths.returns import td_errors
from upslope.nets.critics import QCritic, ValueHead, q_critic
from upslope.nets.encoder import EncoderConfig
from upslope.nets.layers import Layers
from upslope.nets.policies import DeterministicActor
from upslope.nets.soft_actor import SoftActor
from upslope.rules.descent import adam

_LEARNING_RATE, _TAU = 1e-3, 0.02
_EPOCHS = Epochs(4, 128)


class Price(NamedTuple):
    multiplier: Array
    """In rewards per unit of cost."""
    typical_cost: Array


@dataclasses.dataclass(frozen=True)
class Penalty:
    """Subtracts the multiplier times the cost from the reward, for value-based agents."""

    key: str
    price: Any
    """From the networks to the current `Price`."""

    @property
    def name(self) -> str:
        """The name of the cost critic's parameter group, phase and loss."""
        return f"cost_critic_{self.key}"

    def init(self, net: Net, key: Array) -> Params:
        return {}

    def apply(self, phases: dict[str, Phase]) -> list[Phase]:
        return []

    def shape_reward(self, net: Net, batch: Batch, reward: Array) -> Array:
        return jnp.asarray(reward - self.price(net).multiplier * batch.info[self.key])

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        return batch


class _Critic(Penalty):
    """A cost critic reads the features of the agent's critic, and does not train them."""

    def shape_reward(self, net: Net, batch: Batch, reward: Array) -> Array:
        return reward

    def _unit(self, net: Net) -> Array:
        """The unit of the critic's outputs, between a step's cost and its sum over the horizon."""
        return jnp.asarray(self.price(net).typical_cost / jnp.sqrt(1.001 - net.agent.gamma))

    def _layers(self, net: Net) -> Layers:
        return EncoderConfig.layers(net.agent, net.networks.groups["encoder"].size)


class StateCritic(_Critic):
    """For policy gradients: the cost's advantage, times the multiplier, joins the reward's."""

    def init(self, net: Net, key: Array) -> Params:
        return {self.name: ValueHead(self._layers(net)).init_params(key)}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        def values(net: Net, *steps: Step) -> list[Array]:
            return [self._unit(net) * self._output(net, step) for step in steps]

        value, next_value = net.scan(values, batch)
        cost = {
            "value": value,
            "errors": td_errors(batch.info[self.key], batch.discount, value, next_value),
            "multiplier": jnp.broadcast_to(self.price(net).multiplier, batch.shape),
        }
        return batch.add(costs={**batch.fields.get("costs", {}), self.key: cost})

    def apply(self, phases: dict[str, Phase]) -> list[Phase]:
        return [Phase(self.name, [self.name], self._loss, adam(_LEARNING_RATE), batches=_EPOCHS)]

    def _loss(self, net: Net, batch: Batch) -> LossOutput:
        if "cost_targets" not in batch:
            raise UpslopeError("CostLimit needs the agent's prepare to call value_targets.")
        target = batch.cost_targets[self.key] / self._unit(net)
        return LossOutput({self.name: jnp.square(self._output(net, batch) - target)})

    def _output(self, net: Net, rows: Any) -> Array:
        head = ValueHead(self._layers(net)).with_params(net.params[self.name])
        return head(critic_features(net, rows))


class ActionCritic(_Critic):
    """For SAC and TD3: the actor minimizes the cost's action value, times the multiplier."""

    def init(self, net: Net, key: Array) -> Params:
        return dict.fromkeys((self.name, self._target), self._head(net).init_params(key))

    def apply(self, phases: dict[str, Phase]) -> list[Phase]:
        actor = next(phase for phase in phases.values() if "actor" in phase.trains)

        def actor_loss(net: Net, batch: Batch) -> LossOutput:
            output = actor.evaluate(net, batch)
            cost = self._unit(net) * self._expected(net, self.name, batch, batch.key)
            term = self.price(net).multiplier * cost / net.unscale_value(jnp.float32(1))
            return output._replace(losses={**output.losses, f"cost_{self.key}": term})

        critic = Phase(self.name, [self.name], self._loss, adam(_LEARNING_RATE), after=self._polyak)
        return [dataclasses.replace(actor, loss=actor_loss), critic]

    @property
    def _target(self) -> str:
        return f"target_{self.name}"

    def _loss(self, net: Net, batch: Batch) -> LossOutput:
        discount = jnp.where(batch.terminated, 0, net.agent.gamma)
        following = self._expected(net, self._target, batch.next_step, batch.key)
        target = batch.info[self.key] / self._unit(net) + discount * following
        head = self._head(net).with_params(net.params[self.name])
        error = head(critic_features(net, batch), batch.action) - jax.lax.stop_gradient(target)
        return LossOutput({self.name: batch.importance * jnp.square(error)})

    def _expected(self, net: Net, group: str, rows: Any, key: Array) -> Array:
        """The value of the policy's actions."""
        head, policy = self._head(net).with_params(net.params[group]), net.policy(rows)
        if isinstance(net.actor, DeterministicActor):
            return head(critic_features(net, rows), policy.mode())
        actions = policy.weighted_actions(key)
        return jnp.asarray(actions.expectation(head.values(critic_features(net, rows), actions)))

    def _polyak(self, net: Net, _: Any) -> Net:
        moved = optax.incremental_update(net.params[self.name], net.params[self._target], _TAU)
        return net.with_params(net.params | {self._target: moved})

    def _head(self, net: Net) -> QCritic:
        layers = dataclasses.replace(self._layers(net), layer_norm=True)
        return q_critic(net.networks.groups["actor"].actions, layers)


def penalty_class_for(net: Net) -> type[Penalty]:
    """The `Penalty` class that suits an agent's critic and actor."""
    groups = net.networks.groups
    if isinstance(net.agent, OffPolicy):
        has_actor = isinstance(groups.get("actor"), SoftActor | DeterministicActor)
        return ActionCritic if has_actor else Penalty
    has_critic = isinstance(groups.get("critic"), ValueHead)
    return StateCritic if has_critic and net.agent.normalizer is ReturnNormalizer else Penalty
