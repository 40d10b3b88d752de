"""Gradient workers in one process (Mnih et al. 2016), with their lag made deterministic.

Each worker has an equal share of the environments. All pull the shared parameters together, act
with their copy, and take gradients at it. Those are then applied in turn, through one optimizer
state per phase, so that the last worker's is as stale as there are workers before it. Phases
still run in order, so a group that two of them train is pulled again for the second.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import ActorLearnerSplit, Hyperparameters, MetricMeans, Metrics, Params
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model
from upslope.learning.epochs import EpochAgent, run_phases
from upslope.learning.phases import Batch, Phase, by_slopes_alone
from upslope.learning.pushing import GradientWorkers, pull_if_due
from upslope.rules.rule import Losses


class State(NamedTuple):
    """The shared model and rule states, and what the workers hold instead."""

    model: Model
    rules: dict[str, Any]
    pulled: Params
    """The copy of each group that is not pulled after every rollout."""
    rollouts: Array
    """How many have been learned from, modulo 2**32. Only periods read it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkerAgent(EpochAgent):
    """An algorithm whose phases each take one step per worker and rollout."""

    workers: int = 1
    pull_periods: tuple[tuple[str, int], ...] = ()
    """Groups, each with the rollouts between its pulls. Any other has 1."""
    is_remote: bool = False
    """Whether real workers have pushed their gradients, so that only recalling is left to do."""

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Workers send gradients."""
        return GradientWorkers(self)

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> State:
        """A fresh state, which acts like `snapshot` if one is given."""
        model, rules = super().init(key, hyperparameters, snapshot)
        pulled = {group: model.params[group] for group, period in self.pull_periods if period > 1}
        return State(model, rules, pulled, jnp.uint32(0))

    def snapshot(self, state: State) -> Any:
        """What the workers act with."""
        return self.actor.snapshot(_local(state))

    def policies(self, state: State) -> list[Any]:
        """The shared one."""
        return [self.actor.snapshot(state.model)]

    def learn(
        self,
        state: State,
        replay: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[State, Any, MetricMeans]:
        """Push every worker's gradients, then pull the groups that are due."""
        local, windows, metrics = _local(state), None, {}
        if not self.is_remote:
            local, windows, prepared = self.prepared(local, rollout, hyperparameters)
            metrics = {**prepared.metrics}
        turns = self.turns(local, windows, replay, hyperparameters, key)
        shared = local.params | {group: state.model.params[group] for group in state.pulled}
        stale = functools.partial(_at_copy, state.pulled)
        params, rules, metrics = run_phases(
            turns, shared, state.rules, metrics, rollout, key, by_item=by_item, adapt=stale
        )
        count = state.rollouts + 1
        pulled = pull_if_due(state.pulled, params, dict(self.pull_periods), count)
        return State(local._replace(params=params), rules, pulled, count), replay, metrics

    def phases(self, statistics: Any, hyperparameters: Hyperparameters) -> list[Phase]:
        """Each with a minibatch for every worker."""
        phases = super().phases(statistics, hyperparameters)
        return [x if x.recalls else dataclasses.replace(x, workers=self.workers) for x in phases]


def _local(state: State) -> Model:
    return state.model._replace(params=state.model.params | state.pulled)


def _at_copy(pulled: Params, phase: Phase, start: Params) -> Phase:
    """A phase whose gradient, wherever the shared parameters have got to, is that at the copy."""
    if phase.recalls or (phase.workers == 1 and not pulled):
        return phase
    copy = start | pulled

    def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
        held, shared = ({group: x[group] for group in phase.groups} for x in (copy, params))
        tied = jax.tree.map(lambda old, x: old + (x - jax.lax.stop_gradient(x)), held, shared)
        return phase.losses(copy | tied, batch)

    return dataclasses.replace(by_slopes_alone(phase), losses=losses)
