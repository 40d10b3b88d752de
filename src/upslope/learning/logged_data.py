"""Logged episodes in a ring of their own, from which learners sample as they do from replay."""

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.sharding import replicate, shard
from upslope.core.transitions import LoggedSteps
from upslope.learning.addon import Addon
from upslope.learning.base_learner import BaseLearner
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, clipped_reward
from upslope.learning.replay_batches import ReplayBatches, Slot
from upslope.maths.return_scale import discounted_step
from upslope.nets.encoder import EncoderInput
from upslope.replay.ring import Slots, Window

_VALIDATION_ROWS, _LEAST_VALIDATION_WINDOWS = 2_048, 256
_NUMBERS_AT_ONCE = 2**22
_REFRESHED_SEQUENCES, _REFRESHED_STEPS = 32, 64
_REFRESH_STREAM = 2**25


@dataclass(frozen=True, eq=False)
class LoggedData(Addon):
    """Has a learner make room for a data set of `rows` rows."""

    stage: ClassVar[int] = 0
    label: ClassVar[str] = "data"
    refuses_teams: ClassVar[str | None] = "each member learns from its own experience"

    rows: int
    extras: dict[str, Any] = field(default_factory=dict)
    """One row of the data's own extras."""

    @classmethod
    def of(cls, steps: LoggedSteps) -> "LoggedData":
        return cls(len(steps.first), jax.tree.map(lambda x: x[0], steps.extras))


class DataState(NamedTuple):
    slots: Slots
    """The training episodes, in the rows that count as used, and then the held-out ones."""
    held_out: Array
    """The indices of evenly spaced transitions of the held-out episodes."""


@dataclass(frozen=True)
class DataBuffer:
    """Pure operations on a `DataState`, apart from `load`."""

    batches: ReplayBatches
    validation_share: float

    @classmethod
    def of(
        cls, learner: BaseLearner, return_steps: int, burn_in: int, validation_share: float = 0
    ) -> "DataBuffer | None":
        """The buffer for a learner's `LoggedData`, if it has any."""
        for data in (x for x in learner.addons if isinstance(x, LoggedData)):
            for name in learner.blank_extras.keys() - data.extras.keys():
                raise UpslopeError(
                    f"The agent or an add-on stores {name!r} with each step, which logged data "
                    "lack. Train without data, or without what stores it."
                )
            rows = data.rows + learner.agent.window_steps
            return cls(ReplayBatches(learner, 1, rows, return_steps, burn_in), validation_share)
        return None

    def init(self) -> DataState:
        return DataState(
            self.batches.buffer.ring.init(), jnp.zeros(self._validation_windows, jnp.int32)
        )

    def load(self, net: Net, steps: LoggedSteps) -> tuple[Model, DataState]:
        """The stored data, and the model with the training episodes in its statistics."""
        ring, learner = self.batches.buffer.ring, self.batches.learner
        for key in set(learner.info_keys) - steps.info.keys():
            raise UpslopeError(
                f"The agent or an add-on reads info[{key!r}], which the data lack. Read or "
                f"collect them with info=[{key!r}]."
            )
        training, held_out = split_by_episode(steps, self.validation_share)
        gap = np.zeros(learner.agent.window_steps, int)  # No window reaches a held-out episode.
        order = np.concatenate([training, gap, held_out])
        order = np.pad(order, (0, ring.size - len(order)))
        is_kept, start = np.zeros(ring.size, bool), len(training) + len(gap)
        is_kept[: len(training) - 1] = is_kept[start : start + len(held_out)] = True
        rows = jax.tree.map(lambda x: x[order], steps)
        rows = rows._replace(acted=rows.acted & is_kept)
        train, val = np.split(np.flatnonzero(rows.acted), [rows.acted[:start].sum()])
        val = val[np.linspace(0, len(val), self._validation_windows, False).astype(int)]
        parts = -(-len(train) * ring.slot_bytes // (4 * _NUMBERS_AT_ONCE))
        train = np.random.default_rng(0).permutation(train).astype(np.int32)
        train = np.resize(train, (parts, -(-len(train) // parts)))
        model, slots = jit(functools.partial(self._stored, net))(net.model, rows, train)
        slots = slots._replace(used_rows=jnp.int32(len(training)))
        return model, DataState(slots, jnp.asarray(val, jnp.int32))

    def sample(self, net: Net, data: DataState, key: Array, shape: tuple[int, ...]) -> Window:
        """Windows at uniformly sampled transitions of the training episodes."""
        indices = self.batches.buffer.ring.draw(data.slots, key, shape)
        return self.batches.windows(net, data.slots, shard(indices, len(shape) - 1), key)

    def refreshed(self, net: Net, data: DataState, key: Array) -> DataState:
        """The data with some stored hidden states recomputed by the current weights.

        A log comes with none, and a burn-in from zeros would know nothing of earlier steps.
        """
        ring, burn_in = self.batches.buffer.ring, self.batches.burn_in
        if not net.networks.memory_size:
            return data
        count = int(np.clip(ring.size // _REFRESHED_STEPS, 1, _REFRESHED_SEQUENCES))
        length = min(_REFRESHED_STEPS, ring.size // count)
        key = jax.random.fold_in(key, _REFRESH_STREAM)
        starts = jax.random.randint(key, (1,), 0, ring.size, jnp.int32)
        starts = ring.shifted(starts, jnp.arange(count, dtype=jnp.int32) * (ring.size // count))
        slots = self.batches.stack_frames(ring.windows(data.slots, starts, length - 1)).slots
        slots = jax.tree.map(lambda x: x[burn_in:], slots)
        memory = net.encode(slots.inputs, slots.memory[0], unroll=True)[1]
        later = ring.shifted(starts[None], 1 + jnp.arange(length, dtype=jnp.int32)[:, None])
        contents = ring.at(data.slots, later)._replace(memory=memory)
        return data._replace(slots=replicate(ring.overwritten(data.slots, later, contents)))

    @property
    def _validation_windows(self) -> int:
        windows = _VALIDATION_ROWS // self.batches.learner.agent.window_steps
        return max(windows, _LEAST_VALIDATION_WINDOWS) if self.validation_share else 0

    def _stored(
        self, net: Net, model: Model, rows: LoggedSteps, indices: Array
    ) -> tuple[Model, Slots]:
        ring, learner = self.batches.buffer.ring, self.batches.learner
        net, encoder = net.with_model(model), learner.actor.encoder
        before = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), (rows.action, rows.reward))
        inputs = EncoderInput(rows.obs, rows.first, rows.reward, rows.reward)
        inputs = encoder.next_inputs(inputs, before[0], before[1], rows.obs)
        contents = Slot(
            inputs._replace(first=rows.first, earlier=()),
            encoder.legal(rows.obs, rows.mask),
            jnp.zeros((ring.size, net.networks.memory_size), jnp.float32),
            *(rows.action, rows.reward, rows.terminated, rows.truncated, rows.extras),
            {key: rows.info[key] for key in learner.info_keys},
        )
        slots = ring.init()._replace(packed=ring.packing.pack(contents, ring.size))
        slots = slots._replace(acted=rows.acted)

        def observe(normalizer: Any, indices: Array) -> tuple[Any, None]:
            window = self.batches.stack_frames(ring.windows(slots, indices, after=1))
            start = self.batches.burn_in
            batch = self.batches.transitions(window.slots, start, start + 1)
            reward = learner.shaped_reward(net, batch).T  # Each row counts as a step of its own.
            statistics = encoder.update_statistics(
                normalizer.inputs, batch.inputs.obs, batch.reward, reward
            )
            return normalizer.updated(net.agent, statistics, reward), None

        normalizer = jax.lax.scan(observe, net.normalizer, indices)[0]
        if normalizer.returns:
            reward = clipped_reward(net.agent, normalizer.inputs, rows.reward)
            in_order = indices.ravel().sort()
            ordered = reward[in_order], rows.terminated[in_order]
            step = functools.partial(discounted_step, net.agent.gamma)
            sums = jax.lax.scan(step, jnp.float32(0), ordered)[1]
            normalizer = normalizer._replace(returns=normalizer.returns.including(sums))
        return Model(net.params, normalizer), slots


def split_by_episode(steps: LoggedSteps, share: float) -> tuple[Any, Any]:
    """The rows to train on and those to hold out, which are the same for every seed.

    A lone episode is cut in two.
    """
    rows = np.arange(len(steps.first))
    if not share:
        return rows, rows[:0]
    if steps.acted.sum() < 4:
        raise UpslopeError(
            "Too few transitions are logged to hold any out. Set validation_share=0."
        )
    episode = steps.first.cumsum() - 1
    sizes = np.bincount(episode, steps.acted)
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    if len(shuffled) == 1:
        own = rows[episode == shuffled[0]]
        cut = int(np.clip(round((1 - share) * len(own)), 2, len(own) - 2))
        return own[:cut], own[cut - 1 :]
    count = 1 + abs(sizes[shuffled[:-1]].cumsum() - share * sizes.sum()).argmin()
    is_held = np.isin(episode, shuffled[:count])
    return rows[~is_held], rows[is_held]
