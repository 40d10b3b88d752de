"""What the replay buffer keeps of each step, and how windows of it become batches."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Tree
from upslope.core.masks import MaskLayout
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate
from upslope.core.transitions import Rollout, StepResult
from upslope.learning.base_learner import BaseLearner
from upslope.learning.batch import Batch, Bootstrap, Step, at_times, transition_fields
from upslope.learning.net import Net
from upslope.learning.streams import STREAM
from upslope.maths.td import n_step
from upslope.nets.encoder import EncoderInput
from upslope.nets.frame_stack import frames_along
from upslope.replay.buffer import ReplayBuffer, ReplayState
from upslope.replay.packing import Packing
from upslope.replay.ring import Ring, Slots, Window

_MOST_SLOTS = 2**30
_DEFAULT_BYTES = 10**9
_RELABEL_STREAM = 2**23
_LARGEST_ERROR_SHARE = 0.9  # Kapturowski et al. 2019.

PRIORITY = "replay/priority"
"""An extra of a remote actor's rollout: each row's first priority."""


def replay_capacity(
    given: int | None, default: int, observation_bytes: int, rollout_shape: tuple[int, int]
) -> int:
    """The capacity given, or the default within a gigabyte; and at least two rollouts."""
    automatic = min(default, _DEFAULT_BYTES // observation_bytes)
    return max(given or automatic, 2 * math.prod(rollout_shape))


def window_priorities(net: Net, batch: Batch) -> Array:
    """What each window's priority is made from: a mix of its largest TD error and its mean."""
    errors = batch.weight * abs(net.agent.td_error(net.on(batch), batch))
    mean = errors.sum(axis=0) / batch.weight.sum(axis=0)
    return jnp.asarray(mean + _LARGEST_ERROR_SHARE * (errors.max(axis=0) - mean))


def from_actor(rollout: Rollout, envs: Array, priority: Array | None = None) -> Rollout:
    """A remote actor's rollout, marked with the numbers of its environments."""
    added = {STREAM: jnp.broadcast_to(envs, rollout.reward.shape)}
    added |= {} if priority is None else {PRIORITY: priority}
    return rollout._replace(extras={**rollout.extras, **added})


class Slot(NamedTuple):
    """One stored observation and what was done there. The order of fields is file format."""

    inputs: EncoderInput
    """The encoder's input, without the earlier frames, which have slots of their own."""
    mask: Any
    memory: Any
    """The hidden state while acting, before this observation."""
    action: Tree
    reward: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Any]
    info: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ReplayBatches:
    """Windows of the agent's `window_steps`, with a burn-in before and later rewards after."""

    learner: BaseLearner
    streams: int
    capacity: int
    return_steps: int = 1
    burn_in: int = 0
    prioritized: bool = False
    keeps_extras: bool = True

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        before = self._frames + self.burn_in
        after = self.learner.agent.window_steps + self.return_steps - 1
        depth = -(-self.capacity // self.streams)
        ring = Ring(Packing(self.blank_slot()), self.streams, depth, before, after)
        if ring.size > _MOST_SLOTS:
            raise UpslopeError(
                f"The replay buffer would need {ring.size * ring.slot_bytes / 1e9:,.1f} GB for "
                f"{ring.size:,} slots, and the limit is {_MOST_SLOTS:,} slots. Lower "
                "replay_capacity."
            )
        return ReplayBuffer(ring, self.prioritized)

    def blank_slot(self) -> Slot:
        """The shapes and dtypes of one slot."""
        actor, spaces = self.learner.actor, self.learner.spaces
        carry = actor.init_carry(1)
        flag: Any = np.False_
        number: Any = np.float32(0)
        action = spaces.action.map(
            lambda leaf: np.zeros(leaf.shape, np.float32 if leaf.kind == "box" else np.int32)
        )
        inputs = EncoderInput(spaces.observation.blank(), flag, carry.last_action[0], number)
        mask = np.zeros(MaskLayout(spaces.action).size, bool)
        extras = self.learner.blank_extras if self.keeps_extras else {}
        info = dict.fromkeys(self.learner.info_keys, number)
        return Slot(inputs, mask, carry.memory[0], action, number, flag, flag, extras, info)

    def add(self, net: Net, replay: ReplayState, rollout: Rollout) -> tuple[ReplayState, Array]:
        """Store a rollout that `net` made. Also gives the index of each of its rows.

        Columns beyond the buffer's streams are laid end to end in those.
        """
        if STREAM in rollout.extras:
            return self._add_from_actors(net, replay, rollout)
        (steps, given), streams = rollout.reward.shape, self.streams
        if given % streams:
            raise UpslopeError(
                f"The replay buffer keeps num_envs={streams} streams, so a batch must have a "
                f"multiple of {streams}, not {given}. Reshape it, or learn with num_envs=1."
            )

        def in_streams(x: Array) -> Array:
            x = x.reshape(steps, given // streams, streams, *x.shape[2:]).swapaxes(0, 1)
            return x.reshape(steps * given // streams, *x.shape[2:])

        rows = self._slots(net, rollout, jnp.tile(replay.slots.is_open, given // streams))
        replay, indices = self.buffer.add(replay, *jax.tree.map(in_streams, replicate(rows)))
        indices = indices.reshape(-1, steps, streams).swapaxes(0, 1).reshape(steps, given)
        return replicate(replay), indices

    def batch(self, net: Net, window: Window, importance: Any = 1.0) -> Batch:
        """Windows [time, B] with their frames stacked and their n-step returns, before burn-in."""
        slots, is_transition = self.stack_frames(window)
        start, stop = self.burn_in, self.burn_in + self.learner.agent.window_steps
        rewarded = self.transitions(slots, start, len(is_transition) - 1)
        bonus = self.learner.replayed_bonus(net, rewarded) if self.keeps_extras else 0
        reward = self.learner.shaped_reward(net, rewarded)
        reward = net.normalizer.scale_reward(net.agent, reward, bonus)
        returns, discount, taken = n_step(
            reward, rewarded.terminated, is_transition[start:-1], net.agent.gamma, self.return_steps
        )
        times = jnp.arange(start, stop)[:, None] + taken
        inputs = slots.inputs if slots.memory.shape[-1] else at_times(slots.inputs, times)
        batch = self.transitions(slots, start, stop).add(
            scaled_reward=reward[: stop - start],
            n_step_return=returns,
            discount=discount,
            importance=jnp.broadcast_to(importance, returns.shape),
            weight=is_transition[start:stop] if stop - start > 1 else None,
        )
        if net.agent.is_offline:
            batch = batch.add(next_action=at_times(slots.action, times))
        bootstrap = Bootstrap(inputs, at_times(slots.mask, times), slots.memory[0], times)
        return batch.replace(bootstrap=bootstrap)

    def windows(self, net: Net, slots: Slots, indices: Array, key: Array) -> Window:
        """The windows at some sampled indices, once the add-ons have relabelled them."""
        ring, key = self.buffer.ring, jax.random.fold_in(key, _RELABEL_STREAM)
        windows = ring.windows(slots, indices)
        for addon in self.learner.addons:
            windows = addon.relabel(net, ring, slots, indices, windows, key)
        return windows

    def batches(self, net: Net, windows: Window, importance: Array) -> Batch:
        """A `batch` for each entry of a first axis."""
        return jax.vmap(functools.partial(self.batch, net))(windows, importance)

    def burned_in(self, net: Net, batch: Batch) -> Batch:
        """A batch whose stored hidden state the current weights have refreshed."""
        if not (self.burn_in and batch.bootstrap):
            return batch
        inputs = _rows(batch.bootstrap.inputs, slice(self.burn_in))
        return batch.replace(memory=net.encode(inputs, batch.bootstrap.memory, unroll=True)[1][-1])

    def prepared(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """A batch after burn-in and the agent's `prepare`."""
        return self.learner.prepare(net, self.burned_in(net, batch), key)

    def prepared_at(self, net: Net, replay: Any, indices: Array, key: Array) -> tuple[Net, Batch]:
        """`prepared` for the windows at some indices, all of equal importance."""
        batch = self.batch(net, self.buffer.ring.windows(replay.slots, indices.ravel()))
        net, batch = self.prepared(net, batch, key)
        return net, batch.replace(key=standard_keys(key, 1)[0])

    def steps(self, replay: ReplayState, indices: Array) -> tuple[Step, Array]:
        """The observations at some indices [B], and whether a transition starts at each."""
        window = replicate(self.buffer.ring.windows(replay.slots, indices, after=0))
        slots, is_transition = _rows(self.stack_frames(window), 0)
        space = self.learner.spaces.observation
        return Step(space, slots.inputs, slots.mask, slots.memory), is_transition

    @property
    def _frames(self) -> int:
        return self.learner.actor.encoder.frame_stack - 1

    def transitions(self, slots: Slot, start: int, stop: int) -> Batch:
        """The transitions that start at times `start` to `stop` - 1 of some windows."""
        now, after = _rows(slots, slice(start, stop)), _rows(slots, slice(start + 1, stop + 1))
        flags = now.terminated, now.truncated
        result = StepResult(now.reward, *flags, after.inputs.obs, after.mask, now.info)
        fields = transition_fields(now.inputs, now.mask, now.action, result)
        return Batch(self.learner.spaces.observation, fields, now.memory[0]).add(**now.extras)

    def stack_frames(self, window: Window) -> Window:
        """A window with each slot's frames stacked, less the slots that were there for those."""
        inputs: EncoderInput = window.slots.inputs
        unknown = (_rows(inputs.obs, 0),) * self._frames  # They reach only rows that are dropped.
        inputs = inputs._replace(earlier=frames_along(unknown, inputs.obs, inputs.first))
        stacked = Window(window.slots._replace(inputs=inputs), window.acted)
        return Window(*_rows(stacked, slice(self._frames, None)))

    def _slots(self, net: Net, rollout: Rollout, is_open: Array) -> tuple[Any, ...]:
        """Each row's slot and its successor's, and where episodes start and end.

        After a break in a stream, the slots before a row hold no frames or hidden state of its own.
        """
        rollout = self.learner.with_legal_masks(rollout)
        rollout = rollout._replace(first=jnp.asarray(rollout.first).at[0].max(~is_open))
        encoder, start = self.learner.actor.encoder, rollout.carry.memory
        now = encoder.rollout_inputs(rollout)
        following = encoder.next_inputs(now, rollout.action, rollout.reward, rollout.next_obs)
        after = net.encode(now, start, unroll=True)[1]
        before = jnp.concatenate([start[None], after[:-1]])
        names = self.blank_slot().extras.keys()
        for name in names - rollout.extras.keys():
            raise UpslopeError(
                f"The agent's act records {name!r}, which a Trajectory does not have. Give it its "
                "experience through act and observe."
            )
        flags = rollout.terminated, rollout.truncated
        extras, info = {name: rollout.extras[name] for name in names}, rollout.info or {}
        done = rollout.action, rollout.reward, *flags, extras, info
        return (
            Slot(now._replace(earlier=()), rollout.mask, before, *done),
            Slot(following._replace(earlier=()), rollout.next_mask, after, *done),
            rollout.first,
            flags[0] | flags[1],
        )

    def _add_from_actors(
        self, net: Net, replay: ReplayState, rollout: Rollout
    ) -> tuple[ReplayState, Array]:
        """`add`, a column at a time, since a quick actor's environment may appear twice."""
        buffer = self.buffer

        def follow(is_open: Array, column: tuple[Array, Array]) -> tuple[Array, Array]:
            stream, ended = column
            return is_open.at[stream].set(~ended), is_open[stream]

        def add(replay: ReplayState, column: tuple[Any, ...]) -> tuple[ReplayState, Array]:
            (now, following, first, ended), stream, priority = column
            replay, indices = buffer.add(replay, now, following, first, ended, stream[0])
            if priority is not None:
                replay = buffer.update_priorities(replay, indices, priority, net.hyperparameters)
            return replay, indices

        streams, priority = rollout.extras[STREAM], rollout.extras.get(PRIORITY)
        last = streams[-1], (rollout.terminated | rollout.truncated)[-1]
        rows = self._slots(net, rollout, jax.lax.scan(follow, replay.slots.is_open, last)[1])
        columns = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], (rows, streams, priority))
        replay, indices = jax.lax.scan(add, replay, columns)
        return replay, indices[..., 0].T


def _rows(tree: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)
