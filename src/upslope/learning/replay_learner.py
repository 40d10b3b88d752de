"""Gradient updates on sampled batches, which off-policy and offline learners share."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters, Inspect, Mean, MetricMeans, Params
from upslope.core.named_array import NamedArray
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate
from upslope.core.spaces import Spaces
from upslope.learning.base_learner import BaseLearner
from upslope.learning.batch import Batch
from upslope.learning.logged_data import DataBuffer
from upslope.learning.net import Net
from upslope.learning.phase import Epochs, Phase, Replay, check_unique, only_if
from upslope.learning.replay_agent import ReplayAgent
from upslope.learning.replay_batches import ReplayBatches, window_priorities

_MOST_ROUND_UPDATES = 16
_MOST_ROUND_NUMBERS = 2**22


class ReplayLearner(BaseLearner, ABC):
    """Samples batches a round at a time, and runs each phase on each."""

    replay: ReplayBatches
    iteration_updates: int
    """The most updates that one iteration makes."""

    def __init__(self, agent: ReplayAgent, spaces: Spaces) -> None:
        super().__init__(agent, spaces)
        self.batch_size = agent.batch_size
        self.burn_in = agent.burn_in_steps if agent.memory else 0
        self.data: DataBuffer | None = None

    @property
    def round_updates(self) -> int:
        """The updates in a round, whose batches are sampled, and priorities written, at once."""
        ring = self.replay.buffer.ring
        slot = sum(x.size for x in jax.tree.leaves(self.replay.blank_slot()))
        numbers = self.batch_size * (ring.before + ring.after + 1) * slot
        fitting = max(1, _MOST_ROUND_NUMBERS // numbers)
        return min(self.iteration_updates, _MOST_ROUND_UPDATES, fitting)

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        for phase in (x for x in self.phases(hyperparameters) if isinstance(x.batches, Epochs)):
            raise UpslopeError(
                f"The phase {phase.name!r} asks for Epochs, and an OffPolicy or Offline agent "
                "learns from its replay buffer. Leave batches out, or give it Replay."
            )
        return {"samples per batch": self.batch_size}

    @abstractmethod
    def sample_batches(
        self, net: Net, replay: Any, key: Array, shape: tuple[int, int]
    ) -> tuple[Any, Batch]:
        """The indices of `shape` samples, and their batches on a first axis."""

    def update_priorities(self, net: Net, replay: Any, indices: Any, errors: Array) -> Any:
        """The buffer with the priorities at `indices` set from TD errors, if it has priorities."""
        return replay

    def inspect_sample(self, net: Net, replay: Any, key: Array, inspect: Inspect) -> Any:
        """Call `inspect` with every phase paired with one uniformly sampled, prepared batch."""
        indices = self.replay.buffer.ring.draw(replay.slots, key, (self.batch_size,))
        net, batch = self.replay.prepared_at(net, replay, indices, key)
        return inspect(net, [(phase, batch) for phase in self.phases(net.hyperparameters)])

    def run_updates(
        self, net: Net, start: Any, replay: Any, key: Array, due: Array
    ) -> tuple[Any, Any, MetricMeans]:
        """Make `due` updates. The count is traced, so warm-up needs no program of its own."""
        shape = self.round_updates, self.batch_size
        update = jax.jit(functools.partial(self._update, net))

        @jax.jit
        def sample(params: Params, replay: Any, key: Array) -> tuple[Any, Batch]:
            return self.sample_batches(net.with_params(params), replay, key, shape)

        def one_round(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            made, carry, replay, totals = loop
            sample_key, step_key = jax.random.split(jax.random.fold_in(key, made))
            indices, batches = sample(carry[0], replay, sample_key)
            keys = jax.random.split(step_key, shape[0])

            def step(i: Array, inner: tuple[Any, ...]) -> tuple[Any, ...]:
                carry, totals, errors = inner
                carry, report, error = update(carry, *jax.tree.map(lambda x: x[i], (batches, keys)))
                return carry, jax.tree.map(jnp.add, totals, report), errors.at[i].set(error)

            count = jnp.minimum(shape[0], due - made)
            unknown = jnp.full(shape, jnp.nan, jnp.float32)
            carry, totals, errors = jax.lax.fori_loop(0, count, step, (carry, totals, unknown))
            replay = self.update_priorities(net, replay, indices, replicate(errors))
            return made + count, carry, replicate(replay), totals

        batches = sample.eval_shape(start[0], replay, key)[1]
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
        zeros = jax.tree.map(jnp.zeros_like, update.eval_shape(start, batch, key)[1])
        _, end, replay, totals = jax.lax.while_loop(
            lambda loop: loop[0] < due, one_round, (jnp.int32(0), start, replay, zeros)
        )
        check_unique([name for table in totals for name in table.labels[:-1]])
        metrics: MetricMeans = {}
        for table in totals:
            sums = table.as_dict()
            steps = sums.pop("")
            metrics |= {name: Mean(x / jnp.maximum(steps, 1), steps) for name, x in sums.items()}
        return end, replay, metrics

    def _update(
        self, net: Net, carry: Any, batch: Batch, key: Array
    ) -> tuple[Any, list[NamedArray], Any]:
        """Each phase in turn on one batch. Its metrics end with "", which is 1 if it ran."""
        prepare_key, key = jax.random.split(key)
        net, batch = self.replay.prepared(net.with_params(carry[0]), batch, prepare_key)
        priorities = window_priorities(net, batch) if self.replay.prioritized else jnp.nan
        params, rules, number = net.params, dict(carry[1]), carry[2] + 1
        reports = [NamedArray.of({**batch.metrics, "": 1.0})] if batch.metrics else []
        for index, phase in enumerate(self.phases(net.hyperparameters)):
            rule_key, loss_key = standard_keys(jax.random.fold_in(key, index), 2)
            step = functools.partial(
                _step, net, phase, batch.replace(key=loss_key), rule_key, number
            )
            due = phase.when
            if isinstance(phase.batches, Replay) and phase.batches.period > 1:
                due = (number % phase.batches.period == 0) & (True if due is None else due)
            (params, rules[phase.name]), report = only_if(due, step, (params, rules[phase.name]))
            reports.append(report)
        return replicate((params, rules, number)), reports, priorities


def _step(
    net: Net, phase: Phase, batch: Batch, key: Array, number: Array, carry: tuple[Params, Any]
) -> tuple[tuple[Params, Any], NamedArray]:
    params, rule_state, metrics = phase.step(net.with_params(carry[0]), carry[1], batch, key)
    params = phase.finish(net.with_params(params), {**metrics, "updates": number})
    return (params, rule_state), NamedArray.of({**metrics, "": 1.0})
