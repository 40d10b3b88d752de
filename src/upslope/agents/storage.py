"""What replay keeps of each step, and how a window of it becomes a sample."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agents.off_policy import OffPolicy, Rows, Scales
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, StepResult
from upslope.learning.algorithm import Model
from upslope.maths.td import n_step
from upslope.nets.encoder import EncoderInput
from upslope.nets.frame_stack import frames_along
from upslope.replay.packing import Packing
from upslope.replay.ring import Ring, Window

_MOST_SLOTS = 2**30
_USUAL_BYTES = 10**9


def capacity_for(
    given: int | None, usual: int, observation_bytes: int, rollout_shape: tuple[int, int]
) -> int:
    """The capacity given, or the usual one within a gigabyte; at least two rollouts."""
    automatic = min(usual, _USUAL_BYTES // observation_bytes)
    return max(given or automatic, 2 * math.prod(rollout_shape))


class Slot(NamedTuple):
    """One observation as replay keeps it, and what was done there."""

    senses: EncoderInput
    """Without the earlier frames, which have slots of their own."""
    mask: Any
    memory: Any
    """As it was while acting, before this observation."""
    action: Tree
    reward: Any
    terminated: Any
    truncated: Any


class Sample(NamedTuple):
    """A window [T, B], with all that can be worked out without weights."""

    rows: Rows
    weight: Array | None
    returns: Array
    discounts: Array
    later_mask: Array
    """At the state from which each row's target bootstraps."""
    sequence: EncoderInput
    """Without memory, those states. With it, the whole window from the start of the burn-in."""
    later: Array
    """Where each of those states is in the window."""
    memory: Array
    """Before the burn-in."""


class Storage:
    """Windows of so many `steps`, with a burn-in before them and later rewards after."""

    def __init__(
        self, algorithm: OffPolicy, steps: int, return_steps: int = 1, burn_in: int = 0
    ) -> None:
        self._algorithm, self.encoder = algorithm, algorithm.encoder
        self._steps, self._return_steps, self._burn_in = steps, return_steps, burn_in
        self._frames = self.encoder.frame_stack - 1

    def ring(self, spaces: Spaces, streams: int, capacity: int) -> Ring:
        """A ring for such windows."""
        reach = self._frames + self._burn_in, self._steps + self._return_steps - 1
        ring = Ring(Packing(self.blank_slot(spaces)), streams, -(-capacity // streams), *reach)
        if ring.size > _MOST_SLOTS:
            needed = ring.size * ring.slot_bytes
            raise UpslopeError(
                f"Replay would need {needed / 1e9:,.1f} GB of memory for {ring.size:,} slots, and "
                f"the limit is {_MOST_SLOTS:,} slots. Lower replay_capacity."
            )
        return ring

    def blank_slot(self, spaces: Spaces) -> Slot:
        """The shapes and dtypes of one slot."""
        carry = self.encoder.init_carry(1)
        flag: Any = np.False_
        number: Any = np.float32(0)
        action = spaces.action.map(
            lambda leaf: np.zeros(leaf.shape, np.float32 if leaf.kind == "box" else np.int32)
        )
        senses = EncoderInput(spaces.observation.blank(), flag, carry.last_action[0], number)
        mask = np.zeros(MaskLayout(spaces.action).size, bool)
        return Slot(senses, mask, carry.memory[0], action, number, flag, flag)

    def slots(self, model: Model, rollout: Rollout) -> tuple[Slot, Slot]:
        """Each row's slot and its successor's. The weights in `model` are those that acted."""
        now, following = self.encoder.senses(rollout)
        start = rollout.carry.memory
        after = self.encoder.unroll(model.params["encoder"], model.statistics.inputs, now, start)[1]
        before = jnp.concatenate([start[None], after[:-1]])
        done = rollout.action, rollout.reward, rollout.terminated, rollout.truncated
        return (
            Slot(now._replace(earlier=()), rollout.mask, before, *done),
            Slot(following._replace(earlier=()), rollout.next_mask, after, *done),
        )

    def stacked(self, window: Window) -> Window:
        """A window with each slot's frames stacked, less the slots that were there for those."""
        senses: EncoderInput = window.slots.senses
        unknown = (rows_of(senses.obs, 0),) * self._frames  # They reach only rows that are dropped.
        senses = senses._replace(earlier=frames_along(unknown, senses.obs, senses.first))
        stacked = Window(window.slots._replace(senses=senses), window.acted)
        return Window(*rows_of(stacked, slice(self._frames, None)))

    def cut(
        self, scales: Scales, hyperparameters: Hyperparameters, window: Window, importance: Array
    ) -> Sample:
        """Stack a window's frames, and sum its rewards."""
        slots, acted = self.stacked(window)
        start, stop = self._burn_in, self._burn_in + self._steps
        returns, discounts, taken = n_step(
            self._algorithm.rewards(scales, slots.reward[start:-1], hyperparameters),
            slots.terminated[start:-1],
            acted[start:-1],
            hyperparameters["gamma"],
            self._return_steps,
        )
        later = jnp.arange(start, stop)[:, None] + taken
        now, after = rows_of(slots, slice(start, stop)), rows_of(slots, slice(start + 1, stop + 1))
        step_result = StepResult(
            now.reward, now.terminated, now.truncated, after.senses.obs, after.mask
        )
        importance = jnp.broadcast_to(importance, returns.shape)
        return Sample(
            Rows(now.senses, now.mask, now.action, step_result, importance),
            acted[start:stop].astype(jnp.float32) if self._steps > 1 else None,
            returns,
            discounts,
            at_times(slots.mask, later),
            slots.senses if self.encoder.memory_size else at_times(slots.senses, later),
            later,
            slots.memory[0],
        )


def rows_of(tree: Any, rows: int | slice) -> Any:
    """Some rows of every array."""
    return jax.tree.map(lambda x: x[rows], tree)


def at_times(tree: Any, times: Array) -> Any:
    """From sequences [S, B, ...], the rows at `times` [T, B]."""

    def take(x: Array) -> Array:
        return jnp.take_along_axis(x, times.reshape(times.shape + (1,) * (x.ndim - 2)), 0, "clip")

    return jax.tree.map(take, tree)
