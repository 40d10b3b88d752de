"""What every learner does: join an agent to its add-ons, and keep its running statistics."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.backend.matmul import multiplying_in
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters, Mean, MetricMeans, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.acting import NetworkActor, tracing_errors
from upslope.learning.addon import Addon, BonusAddon
from upslope.learning.agent import Agent
from upslope.learning.batch import Batch, transition_fields
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, ReturnNormalizer, RewardNormalizer, clipped_reward
from upslope.learning.phase import Phase, check_unique

_BONUS_STREAM = 2**22


class Observed(NamedTuple):
    """A new rollout, once the running statistics and the add-ons have seen it."""

    net: Net
    rollout: Rollout
    """The rollout, with any extras that the add-ons store."""
    reward: Array
    """The rollout's rewards, as the add-ons have shaped them."""
    bonus: Any
    shrinkage: Array
    """The factor on earlier rewards and bonuses that puts them on the scale of these."""
    metrics: MetricMeans


class BaseLearner:
    """A learner decides which batches an agent sees, and when. It never knows what a loss means."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self.agent, self.spaces, self.rollout_shape = agent, spaces, agent.rollout_shape
        self.actor = NetworkActor(agent, spaces)
        self.notes = self.actor.encoder.inputs.notes
        self.addons: tuple[Addon, ...] = ()

    @property
    def info_keys(self) -> tuple[str, ...]:
        return tuple(
            sorted({*self.agent.info_keys, *(k for x in self.addons for k in x.info_keys)})
        )

    @property
    def blank_extras(self) -> dict[str, Any]:
        """One row of what `act` records and the add-ons store."""
        stored = {name: x for addon in self._bonuses for name, x in addon.stored_fields.items()}
        return {**self.actor.blank_extras, **stored}

    @property
    def _bonuses(self) -> list[BonusAddon]:
        return [addon for addon in self.addons if isinstance(addon, BonusAddon)]

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        learner = copy.copy(self)
        learner.addons = *self.addons, *addons
        return learner

    def snapshot(self, state: Any) -> Any:
        return self.actor.snapshot(state.model)

    def policies(self, state: Any) -> list[Any]:
        return [self.actor.snapshot(state.model)]

    def critics(self, state: Any) -> list[Params]:
        return [{name: state.model.params[name] for name in self.actor.networks.critics}]

    def init_model(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any
    ) -> tuple[Model, dict[str, Any]]:
        """The agent's groups with those of the add-ons, and the state of each phase's rule."""
        net = self.actor.net(self.actor.init_model(key, hyperparameters, snapshot), hyperparameters)
        for addon in self.addons:
            added = addon.init(net, jax.random.fold_in(key, 2**30 + addon.stage))
            net = net.with_params(net.params | added)
        return net.model, {x.name: x.init(net.params) for x in self.phases(hyperparameters)}

    def phases(self, hyperparameters: Hyperparameters) -> list[Phase]:
        """The agent's phases, changed by each add-on in turn."""
        net = self.actor.net(Model({}, None), hyperparameters)
        with tracing_errors(self.agent):
            listed = net.agent.phases()
        if not (isinstance(listed, Sequence) and all(isinstance(x, Phase) for x in listed)):
            raise UpslopeError("phases must return a list of Phase(name, trains, loss, rule).")
        check_unique([phase.name for phase in listed])
        phases = {phase.name: phase for phase in listed}
        for addon in self.addons:
            phases |= {phase.name: phase for phase in addon.apply(dict(phases), net)}
        return list(phases.values())

    def with_legal_masks(self, rollout: Rollout) -> Rollout:
        """A rollout with the masks that the agent acts under."""
        legal = self.actor.encoder.legal
        masks = legal(rollout.obs, rollout.mask), legal(rollout.next_obs, rollout.next_mask)
        return rollout._replace(mask=masks[0], next_mask=masks[1])

    def rollout_batch(self, rollout: Rollout) -> Batch:
        """A rollout's own fields and what the agent recorded, with nothing worked out yet."""
        rollout = self.with_legal_masks(rollout)
        inputs = self.actor.encoder.rollout_inputs(rollout)
        fields = transition_fields(inputs, rollout.mask, rollout.action, rollout)
        carry = rollout.carry
        batch = Batch(self.spaces.observation, fields, carry.memory, initial_state=carry.state)
        return batch.add(**rollout.extras)

    def shaped_reward(self, net: Net, batch: Batch) -> Array:
        """The batch's rewards, as the add-ons leave them."""
        reward: Array = batch.reward
        for addon in (x for x in self.addons if x.changes_rewards):
            reward = addon.shape_reward(net.on(batch), batch, reward)
        return reward

    def replayed_bonus(self, net: Net, batch: Batch) -> Any:
        """The exploration bonus of stored transitions."""
        return sum(addon.replayed(net, batch) for addon in self._bonuses)

    def observe(self, net: Net, rollout: Rollout, key: Array) -> Observed:
        """Add a new rollout to the running statistics, and show it to the add-ons."""
        normalizer = net.normalizer
        given = rollout.extras.keys() - self.actor.blank_extras.keys()
        if given & {"advantage", "value_target"} and isinstance(normalizer, RewardNormalizer):
            raise UpslopeError(
                f"{type(self.agent).__name__} makes its own targets, so it takes no advantage "
                "or value_target. Leave them out."
            )
        metrics: MetricMeans = {}
        for addon in self.addons:
            groups, measured = addon.track(net, self.rollout_batch(rollout), rollout)
            net, metrics = net.with_params(net.params | groups), metrics | measured
        reward = rollout.reward
        if any(addon.changes_rewards for addon in self.addons):
            reward = self.shaped_reward(net, self.rollout_batch(rollout))
        inputs = self.actor.encoder.update_statistics(
            normalizer.inputs, rollout.obs, rollout.reward, reward
        )
        before, now = normalizer.inputs.reward_range, inputs.reward_range
        shrinkage = now.shrinkage(before)
        normalizer = normalizer.updated(net.agent, inputs, reward)
        normalizer = self.actor.with_acting_values(normalizer, net.hyperparameters)
        net = net.with_model(Model(net.params, normalizer))
        bonus: Any = 0
        for addon in self._bonuses:
            batch, clipped = self.rollout_batch(rollout), clipped_reward(net.agent, inputs, reward)
            key = jax.random.fold_in(key, _BONUS_STREAM)
            found = addon.observe(net, batch, rollout, clipped, shrinkage, key)
            net, bonus = net.with_params(net.params | found.params), bonus + found.reward
            rollout = rollout._replace(extras={**rollout.extras, **found.stored})
            metrics |= found.metrics
            unit = jnp.where((before.least == 0) & (now.least > 0), found.unit, 1)
            net, shrinkage = _with_values_scaled(net, unit), shrinkage * unit
        return Observed(net, rollout, reward, bonus, shrinkage, metrics)

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """`Agent.prepare`, with each of its metrics averaged."""
        for addon in self.addons:
            batch = addon.prepare(net, batch, key)
        with multiplying_in(net.agent.matmul_dtype):
            result = net.agent.prepare(net.on(batch), batch, key)
        net, batch = result if isinstance(result, tuple) else (net, result)
        if not (isinstance(net, Net) and isinstance(batch, Batch)):
            raise UpslopeError(
                "prepare must return the batch, as in batch.add(...), or (net, batch)."
            )
        metrics: MetricMeans = {
            name: x if isinstance(x, Mean) else jnp.mean(x) for name, x in batch.metrics.items()
        }
        return net, batch.replace(metrics=metrics)


def _with_values_scaled(net: Net, factor: Array) -> Net:
    """The net with PopArt's statistics, and so the critic's raw values, multiplied by `factor`.

    The first reward shows the units in which the bonuses so far should have been paid.
    """
    normalizer = net.normalizer
    if not (isinstance(normalizer, ReturnNormalizer) and net.agent.scale_rewards):
        return net
    returns = normalizer.returns.times(jnp.where(normalizer.returns.is_empty, 1, factor))
    return net.with_model(Model(net.params, normalizer._replace(returns=returns)))
