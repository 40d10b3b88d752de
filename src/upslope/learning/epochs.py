"""The on-policy feed: each rollout is shuffled and walked through for some epochs, then dropped."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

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
    Metrics,
    Params,
)
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import (
    Addon,
    EpochAlgorithm,
    Model,
    Prepared,
    model_with,
    phases_with,
)
from upslope.learning.batching import (
    Split,
    cut_windows,
    join_windows,
    minibatches,
    one_minibatch,
    run_epochs,
)
from upslope.learning.phases import Batch, Phase, only_if, refuse_repeats


class State(NamedTuple):
    """A model and each phase's rule state."""

    model: Model
    rules: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EpochAgent:
    """An algorithm fed in epochs."""

    actor: EpochAlgorithm
    spaces: Spaces
    rollout_shape: tuple[int, int]
    window_steps: int
    """The longest run of consecutive rows in a minibatch."""
    addons: tuple[Addon, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""
        return self.actor.notes

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        """The same agent, with its phases changed by each add-on in turn."""
        return dataclasses.replace(self, addons=(*self.addons, *addons))

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        """The sizes that devices would have to share equally."""
        steps, num_envs = self.rollout_shape
        count, length = Split.evenly(steps, self.window_steps)
        sizes = {"environments": num_envs}
        for phase in (x for x in self.phases(None, hyperparameters) if not x.recalls):
            what = f"{'windows' if length > 1 else 'rows'} per minibatch of phase {phase.name}"
            sizes[what] = minibatches(phase, length, count * num_envs)[1].size
        return sizes

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Workers only act."""
        return ActorLearnerSplit(self)

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> Any:
        """A fresh state, which acts like `snapshot` if one is given."""
        model = model_with(self.addons, self.actor, key, hyperparameters, snapshot)
        phases = self.phases(model.statistics, hyperparameters)
        return State(model, {phase.name: phase.init(model.params) for phase in phases})

    def init_replay(self) -> Any:
        """Nothing is stored."""

    def forget(self, replay: Any, transitions: int) -> Any:
        """Nothing was stored."""

    def snapshot(self, state: Any) -> Any:
        """All that acting needs."""
        return self.actor.snapshot(state.model)

    def policies(self, state: Any) -> list[Any]:
        """The one snapshot."""
        return [self.snapshot(state)]

    def learn(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[Any, Any, MetricMeans]:
        """Run every phase on one rollout of any shape."""
        model, windows, prepared = self.prepared(state.model, rollout, hyperparameters)
        turns = self.turns(model, windows, replay, hyperparameters, key)
        params, rules, metrics = run_phases(
            turns, model.params, state.rules, prepared.metrics, rollout, key, by_item=by_item
        )
        return State(model._replace(params=params), rules), replay, metrics

    def examine(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        look: Inspect,
    ) -> Any:
        """What `look` makes of the parameters, and given a rollout, of each phase's minibatch."""
        if rollout is None:
            return look(state.model.params, [])
        model, windows, _ = self.prepared(state.model, rollout, hyperparameters)
        turns = [
            (phase.for_rollout(len(rollout.reward)), one_minibatch(phase, whole, key))
            for phase, whole in self.turns(model, windows, replay, hyperparameters, key)
        ]
        return look(model.params, turns)

    def turns(
        self,
        model: Model,
        windows: Batch | None,
        replay: Any,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> list[tuple[Phase, Batch]]:
        """Each phase that has something to learn from, with that. `windows` are the rollout's."""
        del replay, key
        return [
            (phase, windows) for phase in self.phases(model.statistics, hyperparameters) if windows
        ]

    def prepared(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters
    ) -> tuple[Model, Batch, Prepared]:
        """The model that the phases start from, their windows, and what those were cut from."""
        split = Split.evenly(len(rollout.reward), self.window_steps)
        model = self.actor.observe(model, rollout, hyperparameters)
        model, prepared = self.actor.prepare(model, rollout, hyperparameters, split)
        return model, cut_windows(prepared.rows, prepared.memory, split, prepared.weight), prepared

    def phases(self, statistics: Any, hyperparameters: Hyperparameters) -> list[Phase]:
        """The algorithm's, as the add-ons leave them."""
        return phases_with(self.addons, self.actor, statistics, hyperparameters)


def run_phases(
    turns: Sequence[tuple[Phase, Batch]],
    params: Params,
    rules: dict[str, Any],
    metrics: Mapping[str, Array | Mean],
    rollout: Rollout,
    key: Array,
    *,
    by_item: bool,
    adapt: Callable[[Phase, Params], Phase] = lambda phase, _: phase,
) -> tuple[Params, dict[str, Any], MetricMeans]:
    """Each phase on its windows. `adapt` may change it, given the parameters it starts from."""
    (steps, num_envs), rules, metrics = rollout.reward.shape, dict(rules), dict(metrics)
    for index, (phase, windows) in enumerate(turns):
        run = functools.partial(
            _run,
            adapt(phase.for_rollout(steps), params),
            windows,
            jax.random.fold_in(key, index),
            by_item and not phase.recalls,
        )
        (params, rules[phase.name]), (means, items) = only_if(
            phase.when, run, (params, rules[phase.name])
        )
        refuse_repeats([*metrics, *means])
        ran = jnp.float32(True if phase.when is None else phase.when)
        metrics |= {name: Mean(x, ran) for name, x in means.items()}
        metrics |= {ITEMS + name: join_windows(x, steps, num_envs) for name, x in items.items()}
    return params, rules, metrics


def _run(
    phase: Phase, windows: Batch, key: Array, by_item: bool, carry: tuple[Params, Any]
) -> tuple[tuple[Params, Any], tuple[Metrics, Metrics]]:
    params, rule_state, means, items = run_epochs(phase, *carry, windows, key, by_item=by_item)
    params = phase.after_epochs(params, means) if phase.after_epochs else params
    return (params, rule_state), (means, items)
