"""Gradient workers in processes of their own (Mnih et al. 2016).

A worker differentiates each phase's losses at its copy. The learner hands the phase's rule a plane
with that value and slope, so clipping, fusion, pruning and the optimizer work as they always do.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import (
    ActorLearnerSplit,
    ActorOutput,
    Hyperparameters,
    MetricMeans,
    Metrics,
    Params,
)
from upslope.core.prng import standard_keys
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model
from upslope.learning.epochs import run_phases
from upslope.learning.phases import Batch, Phase, by_slopes_alone
from upslope.learning.storing import Sent
from upslope.rules.rule import Losses

if TYPE_CHECKING:
    from upslope.learning.workers import State, WorkerAgent


class _Held(NamedTuple):
    copies: Array
    pulled: Params
    rollouts: Array


class _Plane(NamedTuple):
    losses: Losses
    diagnostics: Metrics
    slopes: dict[str, Params]
    """Of each loss if the rule fuses them. Otherwise the first loss has the slope of their sum."""


class _Push(NamedTuple):
    planes: dict[str, _Plane]
    metrics: MetricMeans
    adjust: Any


class GradientWorkers(ActorLearnerSplit):
    """Phases that recall stay with the learner, who keeps the one replay."""

    def __init__(self, agent: "WorkerAgent") -> None:
        super().__init__(dataclasses.replace(agent, is_remote=True))
        self._agent = agent
        self._periods = {group: period for group, period in agent.pull_periods if period > 1}

    def weights_for_actor(self, state: "State") -> Model:
        """The shared model."""
        return state.model

    def init_worker(self, weights_for_actor: Model, copies: Array) -> _Held:
        """A first copy of the groups that are not always pulled."""
        return _Held(copies, {x: weights_for_actor.params[x] for x in self._periods}, jnp.uint32(0))

    def acting(self, weights_for_actor: Model, held: _Held, rank: Array) -> Any:
        """The worker's own copy."""
        del rank
        return self._agent.actor.snapshot(self._local(weights_for_actor, held))

    def report(
        self,
        weights_for_actor: Model,
        held: _Held,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> ActorOutput:
        """Every phase's gradient at the worker's copy."""
        local = self._local(weights_for_actor, held)
        model, windows, prepared = self._agent.prepared(local, rollout, hyperparameters)
        phases = self._fresh_phases(model, hyperparameters)
        planes = {
            phase.name: _plane(
                phase.for_rollout(len(rollout.reward)), model.params, windows._replace(key=own)
            )
            for phase, own in zip(phases, standard_keys(key, len(phases)), strict=True)
        }
        held = _Held(held.copies, {x: local.params[x] for x in self._periods}, held.rollouts + 1)
        push = _Push(planes, {**prepared.metrics}, prepared.adjust)
        return ActorOutput(held, Sent.on(rollout, held.copies), push)

    def pushed(
        self,
        state: "State",
        rollout: Rollout,
        push: _Push,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> tuple["State", MetricMeans]:
        """Add the rollout to the shared statistics, and take one step of each phase."""
        model = self._agent.actor.observe(state.model, rollout, hyperparameters)
        if push.adjust:
            model, _ = push.adjust(model, rollout.reward.shape[1] / self._agent.rollout_shape[1])
        no_rows = Batch(jnp.zeros((1, 1)), jnp.zeros((1, 0)))
        turns = [
            (_on(push.planes[x.name], x), no_rows)
            for x in self._fresh_phases(model, hyperparameters)
        ]
        params, rules, metrics = run_phases(
            turns, model.params, state.rules, push.metrics, rollout, key, by_item=False
        )
        return state._replace(model=model._replace(params=params), rules=rules), metrics

    def _local(self, shared: Model, held: _Held) -> Model:
        pulled = pull_if_due(held.pulled, shared.params, self._periods, held.rollouts)
        return shared._replace(params=shared.params | pulled)

    def _fresh_phases(self, model: Model, hyperparameters: Hyperparameters) -> list[Phase]:
        phases = self._agent.phases(model.statistics, hyperparameters)
        return [by_slopes_alone(x) for x in phases if not x.recalls]


def pull_if_due(held: Params, shared: Params, periods: dict[str, int], rollouts: Array) -> Params:
    """A worker's copies, with the shared weights for each group whose period has come round."""
    return {
        group: jax.lax.cond(
            rollouts % periods[group] == 0, lambda g=group: shared[g], lambda x=x: x
        )
        for group, x in held.items()
    }


def _plane(phase: Phase, params: Params, batch: Batch) -> _Plane:
    objective = phase.objective(params, batch)

    def parts(trained: Params) -> tuple[Losses, tuple[Losses, Metrics]]:
        total, (losses, diagnostics) = objective.total(trained)
        return losses if phase.fuses else {next(iter(losses)): total}, (losses, diagnostics)

    slopes, (losses, diagnostics) = jax.jacrev(parts, has_aux=True)(phase.trained(params))
    return _Plane(losses, diagnostics, slopes)


def _on(plane: _Plane, phase: Phase) -> Phase:
    """A phase that finds the plane's values and slopes wherever its parameters are."""

    def losses(params: Params, _: Batch) -> tuple[Losses, Metrics]:
        moves = [x - jax.lax.stop_gradient(x) for x in jax.tree.leaves(phase.trained(params))]
        tilted = {
            name: plane.losses[name] + sum(map(jnp.vdot, jax.tree.leaves(slope), moves))
            for name, slope in plane.slopes.items()
        }
        return plane.losses | tilted, plane.diagnostics

    return dataclasses.replace(phase, losses=losses, policy=None, workers=1, sums_over_time=False)
