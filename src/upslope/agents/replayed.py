"""What agents that learn from replay share: what is stored, and how a window becomes a batch."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from upslope.agents.off_policy import OffPolicy, OffPolicySettings, Rows, Scales, Snapshot
from upslope.core.errors import UpslopeError
from upslope.core.masks import MaskLayout
from upslope.core.protocols import Dials, Params
from upslope.core.rollout import Outcome, Rollout
from upslope.core.schedules import Linear
from upslope.core.settings import redefault, setting
from upslope.core.spaces import Spaces, Tree
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch
from upslope.learning.replaying import Pace, ReplayAgent
from upslope.maths.values import n_step
from upslope.nets.encoder import Senses
from upslope.nets.frames import frames_along
from upslope.replay.packing import Packing
from upslope.replay.ring import Ring, Window
from upslope.replay.store import Store
from upslope.rules import descend
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Rule

_MOST_ROUND_UPDATES = 16
_MOST_ROUND_NUMBERS = 2**22
_MOST_SLOTS = 2**30
_USUAL_BYTES = 10**9


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(OffPolicySettings):
    """Settings common to DQN, DDPG, TD3 and SAC."""

    usual_envs: ClassVar[int] = 4
    usual_rollout: ClassVar[int] = 16
    least_rollout_steps: ClassVar[int] = 1
    usual_capacity: ClassVar[int] = 1_000_000

    hidden: tuple[int, ...] = redefault(OffPolicySettings, "hidden", (256, 256))
    learning_rate: float | Linear = setting(1e-3, "Adam's step size.", least=0)
    max_grad_norm: float | Linear | None = setting(
        None, "Clip on each gradient's global norm; none turns it off.", above=0
    )
    huber_delta: float | None = setting(
        None, "The error beyond which the loss is linear; none keeps it squared.", above=0
    )
    batch_size: int = setting(
        256, "Transitions in an update; with memory, windows.", least=1, most=10_000_000
    )
    updates_per_step: float = setting(
        1.0, "Updates per transition, such as 0.25.", above=0, most=10_000, dial=False
    )
    replay_capacity: int | None = setting(
        None, "Observations that replay keeps; none is automatic.", least=1
    )
    warmup_steps: int = setting(
        1_000, "Random transitions before the first update.", least=0, most=2_000_000_000
    )
    return_steps: int = setting(1, "Rewards in a target: the n of n-step.", least=1, most=1_000)
    prioritized: bool = setting(False, "Draw transitions by the size of their errors.")
    priority_alpha: float = setting(0.6, "How strongly priorities count.", least=0, most=1)
    priority_beta: float | Linear = setting(
        0.4, "How fully their bias is corrected.", least=0, most=1
    )
    memory_steps: int = setting(
        16, "How far gradients reach back through memory.", least=1, most=10_000
    )
    burn_in_steps: int = setting(
        8, "Steps that refresh a stored memory before a window.", least=0, most=10_000
    )

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """With every automatic value filled in, and a replay of at least two rollouts."""
        usual = max(1, min(self.usual_capacity, _USUAL_BYTES // observation_bytes))
        settings = super().resolved(num_envs, frame_stack=frame_stack)
        capacity = max(self.replay_capacity or usual, 2 * math.prod(settings.rollout_shape))
        return dataclasses.replace(settings, replay_capacity=capacity)

    def dials(self) -> dict[str, Linear]:
        """Every dial that is in use."""
        unused = () if self.prioritized else ("priority_alpha", "priority_beta")
        return {name: line for name, line in super().dials().items() if name not in unused}

    def with_replay(self, algorithm: "Replayed", spaces: Spaces) -> ReplayAgent:
        """Join an algorithm to the replay feed."""
        assert self.replay_capacity
        steps, streams = self.rollout_shape
        depth = -(-self.replay_capacity // streams)
        slot = algorithm.blank_slot(spaces)
        ring = Ring(Packing(slot), streams, depth, *algorithm.reach)
        if ring.size > _MOST_SLOTS:
            needed = ring.size * ring.slot_bytes
            raise UpslopeError(
                f"Replay would need {needed / 1e9:,.1f} GB of memory for {ring.size:,} slots, and "
                f"the limit is {_MOST_SLOTS:,} slots. Lower replay_capacity."
            )
        window = (sum(algorithm.reach) + 1) * sum(x.size for x in jax.tree.leaves(slot))
        round_updates = min(
            math.ceil(self.updates_per_step * steps * streams),
            _MOST_ROUND_UPDATES,
            max(1, _MOST_ROUND_NUMBERS // (self.batch_size * window)),
        )
        pace = Pace(self.warmup_steps, self.updates_per_step, self.batch_size, round_updates)
        return ReplayAgent(algorithm, spaces, (steps, streams), Store(ring, self.prioritized), pace)


class Slot(NamedTuple):
    """One observation as replay keeps it, and what was done there."""

    senses: Senses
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
    sequence: Senses
    """Without memory, those states. With it, the whole window from the start of the burn-in."""
    later: Array
    """Where each of those states is in the window."""
    memory: Array
    """Before the burn-in."""


class Replayed(OffPolicy):
    """An algorithm that learns from replay, with slow copies of some groups under "target"."""

    def __init__(self, settings: ReplaySettings, spaces: Spaces, followed: Sequence[str]) -> None:
        super().__init__(settings, spaces)
        self.followed: tuple[str, ...] = "encoder", *followed
        self._steps, self.return_steps = settings.window_steps, settings.return_steps
        self._burn_in = settings.burn_in_steps if settings.memory else 0
        self._frames = self.encoder.frame_stack - 1
        self.reach = self._frames + self._burn_in, self._steps + self.return_steps - 1
        """The slots that a window needs before its anchor, and after it."""

    @abstractmethod
    def aimed(self, model: Model, sample: Sample, batch: Batch, dials: Dials, key: Array) -> Rows:
        """The batch's rows, with their targets."""

    @abstractmethod
    def errors(self, model: Model, batch: Batch, dials: Dials) -> Array:
        """What each row's priority is made from."""

    def init(self, key: Array, dials: Dials, snapshot: Snapshot | None) -> Model:
        """A fresh model, whose targets are copies."""
        params, scales = super().init(key, dials, snapshot)
        return Model({**params, "target": {name: params[name] for name in self.followed}}, scales)

    def warmed(self, model: Model, is_warming: Array) -> Model:
        """The model, which stops acting at random once warm-up is over."""
        scales: Scales = model.statistics
        return model._replace(statistics=scales._replace(at_random=scales.at_random & is_warming))

    def blank_slot(self, spaces: Spaces) -> Slot:
        """The shapes and dtypes of one slot."""
        carry = self.encoder.init_carry(1)
        flag: Any = np.False_
        number: Any = np.float32(0)
        action = spaces.action.map(
            lambda leaf: np.zeros(leaf.shape, np.float32 if leaf.kind == "box" else np.int32)
        )
        senses = Senses(spaces.observation.blank(), flag, carry.last_action[0], number)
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

    def cut(self, scales: Scales, dials: Dials, window: Window, importance: Array) -> Sample:
        """Stack a window's frames, and sum its rewards."""
        senses: Senses = window.slots.senses
        unknown = (_rows(senses.obs, 0),) * self._frames  # They reach only rows that are dropped.
        senses = senses._replace(earlier=frames_along(unknown, senses.obs, senses.first))
        stacked = Window(window.slots._replace(senses=senses), window.acted)
        slots, acted = _rows(stacked, slice(self._frames, None))
        start, stop = self._burn_in, self._burn_in + self._steps
        returns, discounts, taken = n_step(
            self.rewards(scales, slots.reward[start:-1], dials),
            slots.terminated[start:-1],
            acted[start:-1],
            dials["gamma"],
            self.return_steps,
        )
        later = jnp.arange(start, stop)[:, None] + taken
        now, after = _rows(slots, slice(start, stop)), _rows(slots, slice(start + 1, stop + 1))
        outcome = Outcome(now.reward, now.terminated, now.truncated, after.senses.obs, after.mask)
        importance = jnp.broadcast_to(importance, returns.shape)
        return Sample(
            Rows(now.senses, now.mask, now.action, outcome, importance),
            acted[start:stop].astype(jnp.float32) if self._steps > 1 else None,
            returns,
            discounts,
            _at(slots.mask, later),
            slots.senses if self.encoder.memory_size else _at(slots.senses, later),
            later,
            slots.memory[0],
        )

    def batch(self, model: Model, sample: Sample, dials: Dials, key: Array) -> Batch:
        """Refresh the stored memory over the burn-in, and fix the targets."""
        memory = sample.memory
        if self._burn_in:
            burn_in = _rows(sample.sequence, slice(self._burn_in))
            encoder, inputs = model.params["encoder"], model.statistics.inputs
            memory = self.encoder.unroll(encoder, inputs, burn_in, memory)[1][-1]
        batch = Batch(sample.rows, memory, sample.weight)
        return batch._replace(rows=self.aimed(model, sample, batch, dials, key))

    def later_features(self, scales: Scales, params: Params, sample: Sample) -> Array:
        """The encoder's output at the state from which each row's target bootstraps."""
        encoder, inputs = params["encoder"], scales.inputs
        features = self.encoder.unroll(encoder, inputs, sample.sequence, sample.memory)[0]
        return _at(features, sample.later) if self.encoder.memory_size else features

    def follow(self, params: Params, share: Any) -> Params:
        """Move each target a `share` of the way to its group."""
        live = {name: params[name] for name in self.followed}
        return {**params, "target": optax.incremental_update(live, params["target"], share)}


def adam(dials: Dials, rate: str = "learning_rate", *, per_group: bool = False) -> Rule:
    """A phase's own Adam and clip. A `rate` that is not set falls back to the common one."""
    max_norm = dials.get("max_grad_norm")
    optimizer = flat_if_small(optax.adam(dials.get(rate, dials["learning_rate"])))
    return descend(optimizer, max_norm=max_norm, per_group=per_group and max_norm is not None)


def _rows(tree: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _at(tree: Any, times: Array) -> Any:
    """From sequences [S, B, ...], the rows at `times` [T, B]."""

    def take(x: Array) -> Array:
        return jnp.take_along_axis(x, times.reshape(times.shape + (1,) * (x.ndim - 2)), 0, "clip")

    return jax.tree.map(take, tree)
