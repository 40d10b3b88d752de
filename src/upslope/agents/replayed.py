"""What agents that learn from replay share: their settings, and their target networks."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import optax
from jax import Array

from upslope.agents.off_policy import Rows, Scales, Snapshot, Stepwise, StepwiseSettings
from upslope.agents.storage import Sample, Storage, at_times, capacity_for, rows_of
from upslope.config.fields import Requires, setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import Hyperparameters, Mode, Params
from upslope.core.spaces import Spaces
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch
from upslope.learning.replaying import Pace, ReplayAgent
from upslope.nets.encoder import MEMORY
from upslope.replay.buffer import ReplayBuffer
from upslope.rules import descend
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Rule

_MOST_ROUND_UPDATES = 16
_MOST_ROUND_NUMBERS = 2**22
_PRIORITIZED = Requires("prioritized=True", lambda values: values["prioritized"])


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(StepwiseSettings):
    """Settings common to DQN, DDPG, TD3 and SAC."""

    worker_mode: ClassVar[Mode] = "async"
    usual_envs: ClassVar[int] = 4
    usual_rollout: ClassVar[int] = 16
    least_rollout_steps: ClassVar[int] = 1
    usual_capacity: ClassVar[int] = 1_000_000

    hidden: tuple[int, ...] = with_default(StepwiseSettings, "hidden", (256, 256))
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
        1.0, "Updates per transition, such as 0.25.", above=0, most=10_000, traced=False
    )
    replay_capacity: int | None = setting(
        None, "Observations that replay keeps; none is automatic.", least=1
    )
    warmup_steps: int = setting(
        1_000, "Random transitions before the first update.", least=0, most=2_000_000_000
    )
    return_steps: int = setting(1, "Rewards in a target: the n of n-step.", least=1, most=1_000)
    prioritized: bool | None = setting(False, "Draw transitions by the size of their errors.")
    priority_alpha: float = setting(
        0.6, "How strongly priorities count.", least=0, most=1, needs=_PRIORITIZED
    )
    priority_beta: float | Linear = setting(
        0.4, "How fully their bias is corrected.", least=0, most=1, needs=_PRIORITIZED
    )
    memory_steps: int = setting(
        16, "How far gradients reach back through memory.", least=1, most=10_000, needs=MEMORY
    )
    burn_in_steps: int = setting(
        8, "Steps that refresh a stored memory before a window.", least=0, most=10_000, needs=MEMORY
    )

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """With every automatic value filled in, and a replay of at least two rollouts."""
        settings = super().resolved(num_envs, frame_stack=frame_stack)
        capacity = capacity_for(
            self.replay_capacity, self.usual_capacity, observation_bytes, settings.rollout_shape
        )
        return dataclasses.replace(
            settings, replay_capacity=capacity, prioritized=bool(self.prioritized)
        )

    def schedules(self) -> dict[str, Linear]:
        """Every dial that is in use."""
        unused = () if self.prioritized else ("priority_alpha", "priority_beta")
        return {name: line for name, line in super().schedules().items() if name not in unused}

    def with_replay(self, algorithm: "Replayed", spaces: Spaces) -> ReplayAgent:
        """Join an algorithm to the replay feed."""
        assert self.replay_capacity
        steps, streams = self.rollout_shape
        ring = algorithm.storage.ring(spaces, streams, self.replay_capacity)
        slot = algorithm.storage.blank_slot(spaces)
        window = (ring.before + ring.after + 1) * sum(x.size for x in jax.tree.leaves(slot))
        round_updates = min(
            math.ceil(self.updates_per_step * steps * streams),
            _MOST_ROUND_UPDATES,
            max(1, _MOST_ROUND_NUMBERS // (self.batch_size * window)),
        )
        pace = Pace(self.warmup_steps, self.updates_per_step, self.batch_size, round_updates)
        return ReplayAgent(
            algorithm, spaces, (steps, streams), ReplayBuffer(ring, bool(self.prioritized)), pace
        )


class Replayed(Stepwise):
    """An algorithm that learns from replay, with slow copies of some groups under "target"."""

    def __init__(self, settings: ReplaySettings, spaces: Spaces, followed: Sequence[str]) -> None:
        super().__init__(settings, spaces)
        self.followed: tuple[str, ...] = "encoder", *followed
        self.return_steps = settings.return_steps
        self._burn_in = settings.burn_in_steps if settings.memory else 0
        self.storage = Storage(self, settings.window_steps, self.return_steps, self._burn_in)
        self.slots, self.cut = self.storage.slots, self.storage.cut

    @abstractmethod
    def aimed(
        self,
        model: Model,
        sample: Sample,
        batch: Batch,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Rows:
        """The batch's rows, with their targets."""

    @abstractmethod
    def errors(self, model: Model, batch: Batch, hyperparameters: Hyperparameters) -> Array:
        """What each row's priority is made from."""

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Snapshot | None
    ) -> Model:
        """A fresh model, whose targets are copies."""
        params, scales = super().init(key, hyperparameters, snapshot)
        return Model({**params, "target": {name: params[name] for name in self.followed}}, scales)

    def warmed(self, model: Model, is_warming: Array) -> Model:
        """The model, which stops acting at random once warm-up is over."""
        scales: Scales = model.statistics
        return model._replace(statistics=scales._replace(at_random=scales.at_random & is_warming))

    def varied(self, snapshot: Snapshot, rank: Array) -> Snapshot:
        """Every actor explores alike."""
        del rank
        return snapshot

    def batch(
        self, model: Model, sample: Sample, hyperparameters: Hyperparameters, key: Array
    ) -> Batch:
        """Refresh the stored memory over the burn-in, and fix the targets."""
        memory = sample.memory
        if self._burn_in:
            burn_in = rows_of(sample.sequence, slice(self._burn_in))
            encoder, inputs = model.params["encoder"], model.statistics.inputs
            memory = self.encoder.unroll(encoder, inputs, burn_in, memory)[1][-1]
        batch = Batch(sample.rows, memory, sample.weight)
        return batch._replace(rows=self.aimed(model, sample, batch, hyperparameters, key))

    def later_features(self, scales: Scales, params: Params, sample: Sample) -> Array:
        """The encoder's output at the state from which each row's target bootstraps."""
        encoder, inputs = params["encoder"], scales.inputs
        features = self.encoder.unroll(encoder, inputs, sample.sequence, sample.memory)[0]
        return at_times(features, sample.later) if self.encoder.memory_size else features

    def follow(self, params: Params, share: Any) -> Params:
        """Move each target a `share` of the way to its group."""
        live = {name: params[name] for name in self.followed}
        return {**params, "target": optax.incremental_update(live, params["target"], share)}


def adam(
    hyperparameters: Hyperparameters, rate: str = "learning_rate", *, per_group: bool = False
) -> Rule:
    """A phase's own Adam and clip. A `rate` that is not set falls back to the common one."""
    max_norm = hyperparameters.get("max_grad_norm")
    optimizer = flat_if_small(
        optax.adam(hyperparameters[rate if rate in hyperparameters else "learning_rate"])
    )
    return descend(optimizer, max_norm=max_norm, per_group=per_group and max_norm is not None)
