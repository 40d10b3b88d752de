"""The off-policy feed: each rollout joins the replay, and updates draw their batches from there."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import (
    ITEMS,
    ActorLearnerSplit,
    Hyperparameters,
    Inspect,
    Mean,
    MetricMeans,
    Params,
)
from upslope.core.named_array import NamedArray
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate, shard
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Addon, Model, ReplayAlgorithm, model_with, phases_with
from upslope.learning.feeding import ReplayActors
from upslope.learning.phases import Batch, Phase, only_if, refuse_repeats
from upslope.learning.storing import add_rollout
from upslope.replay.buffer import ReplayBuffer, ReplayState

_WORST_ROW_SHARE = 0.9
"""A window's priority mixes its largest error with its mean (Kapturowski et al. 2019)."""


class Learning(NamedTuple):
    """What an update changes."""

    params: Params
    rules: dict[str, Any]
    updates: Array
    """How many have been made, modulo 2**32. Only periods read it."""


class State(NamedTuple):
    """A model, each phase's rule state, and the feed's clocks."""

    model: Model
    rules: dict[str, Any]
    updates: Array
    warmup_left: Array
    owed: Array
    """The fraction of an update that earlier transitions have paid for."""


class Pace(NamedTuple):
    """How much is learned, and in what portions."""

    warmup_steps: int
    updates_per_step: float
    batch_size: int
    round_updates: int
    """So many batches are drawn at once, and their priorities written back together."""


@dataclass(frozen=True, eq=False)
class ReplayAgent:
    """An algorithm fed from replay."""

    actor: ReplayAlgorithm
    spaces: Spaces
    rollout_shape: tuple[int, int]
    store: ReplayBuffer
    pace: Pace
    addons: tuple[Addon, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""
        return self.actor.notes

    def with_addons(self, addons: Sequence[Addon]) -> "ReplayAgent":
        """The same agent, with its phases changed by each add-on in turn."""
        return dataclasses.replace(self, addons=(*self.addons, *addons))

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        """The sizes that devices would have to share equally."""
        self.phases(
            None, hyperparameters
        )  # Refuses an add-on that does not fit, before anything compiles.
        return {"environments": self.rollout_shape[1], "samples per batch": self.pace.batch_size}

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Actors feed the replay."""
        return ReplayActors(self)

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> State:
        """A fresh state, which acts like `snapshot` if one is given."""
        model = model_with(self.addons, self.actor, key, hyperparameters, snapshot)
        model = self.actor.warmed(model, jnp.bool(self.pace.warmup_steps > 0))
        rules = {
            x.name: x.init(model.params) for x in self.phases(model.statistics, hyperparameters)
        }
        return State(model, rules, jnp.uint32(0), jnp.int32(self.pace.warmup_steps), jnp.float32(0))

    def init_replay(self) -> ReplayState:
        """An empty replay."""
        return self.store.init()

    def forget(self, replay: ReplayState, transitions: int) -> ReplayState:
        """The replay without the rollout that was added last."""
        return self.store.without_newest(replay, transitions)

    def snapshot(self, state: State) -> Any:
        """All that acting needs."""
        return self.actor.snapshot(state.model)

    def policies(self, state: State) -> list[Any]:
        """The one snapshot."""
        return [self.snapshot(state)]

    def learn(
        self,
        state: State,
        replay: ReplayState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[State, ReplayState, MetricMeans]:
        """Store a rollout, and make the updates that its transitions pay for."""
        slots = functools.partial(self.actor.slots, state.model)
        replay, indices = add_rollout(self.store, slots, replay, rollout, hyperparameters)
        warming = jnp.minimum(state.warmup_left, rollout.reward.size)
        model = self.actor.observe(state.model, rollout, hyperparameters)
        model = self.actor.warmed(model, state.warmup_left > warming)
        owed = state.owed + self.pace.updates_per_step * (rollout.reward.size - warming)
        due = jnp.floor(owed + 1e-4)  # Ten times float32's 0.1 must pay for one.
        before = Learning(model.params, state.rules, state.updates)
        after, replay, metrics = self._rounds(
            before, replay, model.statistics, hyperparameters, key, due.astype(jnp.int32)
        )
        model = model._replace(params=after.params)
        if by_item:
            metrics |= self._item_losses(model, replay, indices, hyperparameters, key)
        state = State(model, after.rules, after.updates, state.warmup_left - warming, owed - due)
        return state, replay, metrics

    def examine(
        self,
        state: State,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        look: Inspect,
    ) -> Any:
        """What `look` makes of the parameters, and given a rollout, of a batch from the replay."""
        if rollout is None:
            return look(state.model.params, [])
        indices = self.store.ring.draw(replay.slots, key, (self.pace.batch_size,))
        batch = self.batch_at(state.model, replay, indices, hyperparameters, key)
        phases = self.phases(state.model.statistics, hyperparameters)
        return look(state.model.params, [(phase, batch) for phase in phases])

    def phases(self, statistics: Any, hyperparameters: Hyperparameters) -> list[Phase]:
        """The algorithm's, as the add-ons leave them."""
        return phases_with(self.addons, self.actor, statistics, hyperparameters)

    def batch_at(
        self,
        model: Model,
        replay: ReplayState,
        indices: Array,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Batch:
        """The windows at some anchors, all of equal importance."""
        windows = self.store.ring.windows(replay.slots, indices.ravel())
        sample = self.actor.cut(model.statistics, hyperparameters, windows, jnp.ones(indices.size))
        return self.actor.batch(model, sample, hyperparameters, key)._replace(
            key=standard_keys(key, 1)[0]
        )

    def window_errors(self, model: Model, batch: Batch, hyperparameters: Hyperparameters) -> Array:
        """What each window's priority is made from."""
        errors = batch.weights * abs(self.actor.errors(model, batch, hyperparameters))
        mean = errors.sum(axis=0) / batch.weights.sum(axis=0)
        return mean + _WORST_ROW_SHARE * (errors.max(axis=0) - mean)

    def _rounds(
        self,
        start: Learning,
        replay: ReplayState,
        statistics: Any,
        hyperparameters: Hyperparameters,
        key: Array,
        due: Array,
    ) -> tuple[Learning, ReplayState, MetricMeans]:
        """Make `due` updates. The count is traced, so warm-up needs no program of its own."""
        shape = self.pace.round_updates, self.pace.batch_size
        update = jax.jit(functools.partial(self._update, statistics, hyperparameters))

        @jax.jit
        def draw(replay: ReplayState, key: Array) -> tuple[Array, Any]:
            indices, importance = self.store.draw(replay, key, shape, hyperparameters)
            windows = self.store.ring.windows(replay.slots, shard(indices, 1))
            return indices, jax.vmap(self.actor.cut, (None, None, 0, 0))(
                statistics, hyperparameters, windows, importance
            )

        def one_round(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            made, learning, replay, totals = loop
            draw_key, step_key = jax.random.split(jax.random.fold_in(key, made))
            indices, samples = draw(replay, draw_key)
            keys = jax.random.split(step_key, shape[0])

            def step(i: Array, inner: tuple[Any, ...]) -> tuple[Any, ...]:
                learning, totals, errors = inner
                learning, report, error = update(
                    learning, *jax.tree.map(lambda x: x[i], (samples, keys))
                )
                return learning, jax.tree.map(jnp.add, totals, report), errors.at[i].set(error)

            count = jnp.minimum(shape[0], due - made)
            unknown = jnp.full(shape, jnp.nan, jnp.float32)
            learning, totals, errors = jax.lax.fori_loop(
                0, count, step, (learning, totals, unknown)
            )
            replay = self.store.update_priorities(
                replay, indices, replicate(errors), hyperparameters
            )
            return made + count, learning, replicate(replay), totals

        sample = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), draw.eval_shape(replay, key)[1]
        )
        zeros = jax.tree.map(jnp.zeros_like, update.eval_shape(start, sample, key)[1])
        _, end, replay, totals = jax.lax.while_loop(
            lambda loop: loop[0] < due, one_round, (jnp.int32(0), start, replay, zeros)
        )
        refuse_repeats([name for table in totals for name in table.labels[:-1]])
        metrics: MetricMeans = {}
        for table in totals:
            sums = table.as_dict()
            steps = sums.pop("")
            metrics |= {name: Mean(x / jnp.maximum(steps, 1), steps) for name, x in sums.items()}
        return end, replay, metrics

    def _update(
        self,
        statistics: Any,
        hyperparameters: Hyperparameters,
        learning: Learning,
        sample: Any,
        key: Array,
    ) -> tuple[Learning, list[NamedArray], Array]:
        """Each phase in turn on one batch. Its metrics end with "", which is 1 if it ran."""
        params, rules, number = learning.params, dict(learning.rules), learning.updates + 1
        batch_key, key = jax.random.split(key)
        batch = self.actor.batch(Model(params, statistics), sample, hyperparameters, batch_key)
        priorities = self.window_errors(Model(params, statistics), batch, hyperparameters)
        reports = []
        for index, phase in enumerate(self.phases(statistics, hyperparameters)):
            rule_key, loss_key = standard_keys(jax.random.fold_in(key, index), 2)
            step = functools.partial(_step, phase, batch._replace(key=loss_key), rule_key, number)
            due = phase.when
            if phase.period > 1:
                due = (number % phase.period == 0) & (True if due is None else due)
            (params, rules[phase.name]), report = only_if(due, step, (params, rules[phase.name]))
            reports.append(report)
        return replicate(Learning(params, rules, number)), reports, priorities

    def _item_losses(
        self,
        model: Model,
        replay: ReplayState,
        indices: Array,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> MetricMeans:
        """Each loss at each of the transitions just stored."""
        batch = self.batch_at(model, replay, indices, hyperparameters, key)
        return {
            ITEMS + name: jnp.broadcast_to(items, batch.shape)[0].reshape(indices.shape)
            for phase in self.phases(model.statistics, hyperparameters)
            for name, items in phase.losses(model.params, batch)[0].items()
        }


def _step(
    phase: Phase, batch: Batch, key: Array, number: Array, carry: tuple[Params, Any]
) -> tuple[tuple[Params, Any], NamedArray]:
    params, rule_state, metrics = phase.step(*carry, batch, key)
    params = phase.after(params, number) if phase.after else params
    return (params, rule_state), NamedArray.of({**metrics, "": 1.0})
