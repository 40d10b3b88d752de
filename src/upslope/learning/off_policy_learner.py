"""The learner of off-policy agents: rollouts join a replay buffer that updates sample from."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import (
    ITEMS,
    ActorLearnerSplit,
    Hyperparameters,
    Inspect,
    MetricMeans,
)
from upslope.core.sharding import shard
from upslope.core.spaces import Spaces
from upslope.core.transitions import LoggedSteps, Rollout
from upslope.learning.acting import tracing_errors
from upslope.learning.addon import Addon
from upslope.learning.apex import ApeXSplit
from upslope.learning.base_learner import Observed
from upslope.learning.batch import Batch
from upslope.learning.logged_data import DataBuffer
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, clipped_reward
from upslope.learning.replay_batches import ReplayBatches
from upslope.learning.replay_learner import ReplayLearner
from upslope.learning.streams import scan_streams
from upslope.maths.return_scale import discounted_step
from upslope.replay.buffer import ReplayState

_DATA_STREAM = 2**24


class OffPolicyState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    """The state of each phase's rule."""
    updates: Array
    """The number of updates made, modulo 2**32. Only periods read it."""
    warmup_left: Array
    updates_owed: Array
    """The fraction of an update that earlier transitions have paid for."""
    returns: Array | None = None
    """With `scale_by_returns`, each environment's discounted sum of its past rewards."""


class OffPolicyLearner(ReplayLearner):
    """Stores each rollout, and makes the updates that its transitions pay for."""

    agent: Any

    def __init__(self, agent: Any, spaces: Spaces) -> None:
        super().__init__(agent, spaces)
        sizes = self.rollout_shape[1], agent.replay_capacity, agent.return_steps, self.burn_in
        self.replay = ReplayBatches(self, *sizes, prioritized=bool(agent.prioritized))
        self.replay.buffer  # noqa: B018  It raises if it is too large.
        self.iteration_updates = math.ceil(agent.updates_per_step * math.prod(self.rollout_shape))

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        learner = super().with_addons(addons)
        learner.replay = dataclasses.replace(self.replay, learner=learner)
        learner.data = DataBuffer.of(learner, self.replay.return_steps, self.burn_in)
        return learner

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        return {"environments": self.rollout_shape[1], **super().batch_sizes(hyperparameters)}

    def actor_learner_split(self) -> ActorLearnerSplit:
        return ApeXSplit(self, self.replay)

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        model, rules = self.init_model(key, hyperparameters, snapshot)
        warmup = jnp.int32(self.agent.warmup_steps)
        returns = (
            jnp.zeros(self.rollout_shape[1], jnp.float32) if model.normalizer.returns else None
        )
        model = _with_warmup_flag(model, warmup > 0)
        return OffPolicyState(model, rules, jnp.uint32(0), warmup, jnp.float32(0), returns)

    def init_replay(self) -> ReplayState:
        return self.replay.buffer.init()._replace(data=self.data and self.data.init())

    def load_data(
        self, state: Any, replay: ReplayState, steps: LoggedSteps, hyperparameters: Hyperparameters
    ) -> tuple[Any, ReplayState]:
        assert self.data
        model, data = self.data.load(self.actor.net(state.model, hyperparameters), steps)
        return state._replace(model=model), replay._replace(data=data)

    def forget(self, replay: ReplayState, transitions: int) -> ReplayState:
        return self.replay.buffer.without_newest(replay, transitions)

    def sample(
        self, net: Net, replay: ReplayState, key: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Indices into the buffer, and their importance weights."""
        return self.replay.buffer.draw(replay, key, shape, net.hyperparameters)

    def sample_batches(
        self, net: Net, replay: ReplayState, key: Array, shape: tuple[int, int]
    ) -> tuple[Any, Batch]:
        """With logged data, those fill the last `data_share` of each batch (Ball et al. 2023)."""
        size = shape[1]
        logged = min(max(1, round(self.agent.data_share * size)), size - 1) if self.data else 0
        indices, importance = self.sample(net, replay, key, (shape[0], size - logged))
        windows = self.replay.windows(net, replay.slots, shard(indices, 1), key)
        if not self.data:
            return indices, self.replay.batches(net, windows, importance)
        key = jax.random.fold_in(key, _DATA_STREAM)
        from_data = self.data.sample(net, replay.data, key, (shape[0], logged))
        windows = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), windows, from_data)
        importance /= importance.mean(axis=1, keepdims=True)  # Or the data would outweigh them.
        importance = jnp.pad(importance, ((0, 0), (0, logged)), constant_values=1)
        batches = self.replay.batches(net, windows, importance)
        is_logged = jnp.broadcast_to(jnp.arange(size) >= size - logged, batches.shape)
        return indices, batches.add(is_logged=is_logged)

    def update_priorities(self, net: Net, replay: ReplayState, indices: Any, errors: Array) -> Any:
        own = errors[:, : indices.shape[1]]  # Any later columns are logged data, with no priority.
        return self.replay.buffer.update_priorities(replay, indices, own, net.hyperparameters)

    def learn(
        self,
        state: OffPolicyState,
        replay: ReplayState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[OffPolicyState, ReplayState, MetricMeans]:
        net = self.actor.net(state.model, hyperparameters)
        observed = self.observe(net, rollout, key)
        replay, indices = self.replay.add(net, replay, observed.rollout)
        model, returns = self._with_returns(observed, state.returns)
        warmup = jnp.minimum(state.warmup_left, rollout.reward.size)
        model = _with_warmup_flag(model, state.warmup_left > warmup)
        owed = state.updates_owed + self.agent.updates_per_step * (rollout.reward.size - warmup)
        due = jnp.floor(owed + 1e-4)  # Ten times float32's 0.1 must pay for one.
        net, start = net.with_model(model), (model.params, state.rules, state.updates)
        if self.data:
            replay = replay._replace(data=self.data.refreshed(net, replay.data, key))
        with tracing_errors(self.agent):
            (params, rules, updates), replay, metrics = self.run_updates(
                net, start, replay, key, due.astype(jnp.int32)
            )
        if by_item:
            metrics |= self._item_losses(net.with_params(params), replay, indices, key)
        model, left = model._replace(params=params), state.warmup_left - warmup
        state = OffPolicyState(model, rules, updates, left, owed - due, returns)
        return state, replay, metrics | observed.metrics

    def examine(
        self,
        state: OffPolicyState,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        net = self.actor.net(state.model, hyperparameters)
        if rollout is None:
            return inspect(net, [])
        return self.inspect_sample(net, replay, key, inspect)

    def _with_returns(self, observed: Observed, returns: Array | None) -> tuple[Model, Any]:
        """The model with a rollout in its return scale, and each environment's running return."""
        net, rollout = observed.net, observed.rollout
        if returns is None:
            return net.model, None
        reward = clipped_reward(net.agent, net.normalizer.inputs, observed.reward) + observed.bonus
        step = functools.partial(discounted_step, net.agent.gamma)
        rows = reward, rollout.terminated
        returns, sums = scan_streams(step, observed.shrinkage * returns, rows, rollout)
        scale = net.normalizer.returns.times(observed.shrinkage).including(sums)
        return Model(net.params, net.normalizer._replace(returns=scale)), returns

    def _item_losses(
        self, net: Net, replay: ReplayState, indices: Array, key: Array
    ) -> MetricMeans:
        """Each loss at each of the transitions just stored."""
        net, batch = self.replay.prepared_at(net, replay, indices, key)
        return {
            ITEMS + name: jnp.broadcast_to(items, batch.shape)[0].reshape(indices.shape)
            for phase in self.phases(net.hyperparameters)
            for name, items in phase.evaluate(net, batch).losses.items()
        }


def _with_warmup_flag(model: Model, is_warming_up: Array) -> Model:
    """A model that stops acting at random once warm-up is over."""
    flag = model.normalizer.is_warming_up & is_warming_up
    return model._replace(normalizer=model.normalizer._replace(is_warming_up=flag))
