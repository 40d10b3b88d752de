"""Asynchronous gradient workers (Mnih et al. 2016) in processes of their own.

A worker differentiates each phase's losses at its local weights. The learner hands the phase's rule
a linear function with that value and gradient, so clipping, fusion, pruning and the optimizer work
as they always do.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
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
from upslope.learning.batch import Batch
from upslope.learning.minibatches import PhaseData, run_phases
from upslope.learning.net import Net
from upslope.learning.normalizers import Model
from upslope.learning.on_policy import OnPolicyLearner
from upslope.learning.phase import Epochs, LossOutput, Phase, Replay, gradient_only, split_state
from upslope.learning.replay_batches import from_actor
from upslope.rules.rule import Losses


class _WorkerState(NamedTuple):
    envs: Array
    pulled: Params
    rollouts: Array


class _Linearization(NamedTuple):
    losses: Losses
    diagnostics: Metrics
    grads: dict[str, Params]
    """Each loss's gradient if the rule fuses them; or else their sum's, under the first name."""


class _Push(NamedTuple):
    phases: dict[str, _Linearization]
    metrics: MetricMeans
    rescale: Any


class GradientSplit(ActorLearnerSplit):
    """Splits an on-policy learner into workers that send gradients, and one that applies them.

    Phases on replayed batches stay with the learner, which keeps the one replay buffer.
    """

    learner: OnPolicyLearner

    def __init__(self, learner: OnPolicyLearner, pull_periods: dict[str, int]) -> None:
        super().__init__(learner)
        self._periods = pull_periods

    def weights_for_actor(self, state: Any) -> Any:
        return state.model

    def init_worker(self, weights: Model, envs: Array) -> _WorkerState:
        return _WorkerState(envs, {x: weights.params[x] for x in self._periods}, jnp.uint32(0))

    def acting(self, weights: Model, state: _WorkerState, rank: Array) -> Any:
        return self.learner.actor.snapshot(self._local(weights, state))

    def report(
        self,
        weights: Model,
        state: _WorkerState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> ActorOutput:
        """Every phase's gradient at the worker's local weights."""
        local = self._local(weights, state)
        net, windows, metrics = self.learner.prepare_rollout(local, rollout, hyperparameters, key)
        own = local.params.keys() & {*net.networks.groups, "target"}
        own -= {"critic", "target"} if net.rescale else set()
        for name in (x for x in own if net.params[x] is not local.params[x]):
            raise UpslopeError(
                f"prepare changes {name!r}, and Ray's gradient workers send only gradients and the "
                "state that a loss returns. Return it from a loss, or use the mode sync."
            )
        phases, steps = self._phases(hyperparameters), len(rollout.reward)
        linearized = {
            phase.name: _linearize(phase.summed_over(steps), net, windows.replace(key=x))
            for phase, x in zip(phases, standard_keys(key, len(phases)), strict=True)
        }
        pulled = {name: local.params[name] for name in self._periods}
        state = _WorkerState(state.envs, pulled, state.rollouts + 1)
        push = _Push(linearized, metrics, net.rescale)
        return ActorOutput(state, from_actor(rollout, state.envs), push)

    def pushed(
        self,
        state: Any,
        rollout: Rollout,
        push: _Push,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> tuple[Any, MetricMeans]:
        """Add the rollout to the shared statistics, and take one step of each phase."""
        net = self.learner.actor.net(state.model, hyperparameters)
        net = self.learner.observe(net, rollout, key).net
        if push.rescale:
            share = rollout.reward.shape[1] / self.learner.rollout_shape[1]
            net = net.with_model(push.rescale(net.model, share)[0])
        no_rows = Batch(net.spaces.observation, {"reward": jnp.zeros((1, 1))}, jnp.zeros((1, 0)))
        phases = [
            PhaseData(_linear_phase(push.phases[phase.name], phase), no_rows, Epochs())
            for phase in self._phases(hyperparameters)
        ]
        params, rules, metrics = run_phases(
            net, state.rules, phases, push.metrics, rollout.reward.shape, key, by_item=False
        )
        return state._replace(model=Model(params, net.normalizer), rules=rules), metrics

    def _local(self, shared: Model, state: _WorkerState) -> Model:
        pulled = pull_if_due(state.pulled, shared.params, self._periods, state.rollouts)
        return shared._replace(params=shared.params | pulled)

    def _phases(self, hyperparameters: Hyperparameters) -> list[Phase]:
        phases = self.learner.phases(hyperparameters)
        return [gradient_only(x) for x in phases if not isinstance(x.batches, Replay)]


def pull_if_due(local: Params, shared: Params, periods: dict[str, int], rollouts: Array) -> Params:
    """A worker's weights, with the shared ones for each group whose period has come round."""
    return {
        name: jax.lax.cond(rollouts % periods[name] == 0, lambda x=name: shared[x], lambda x=x: x)
        for name, x in local.items()
    }


def _linearize(phase: Phase, net: Net, batch: Batch) -> _Linearization:
    objective = phase.objective(net, batch)

    def parts(trained: Params) -> tuple[Losses, tuple[Losses, Metrics]]:
        total, (losses, diagnostics) = objective.total(trained)
        return losses if phase.fuses else {next(iter(losses)): total}, (losses, diagnostics)

    grads, (losses, diagnostics) = jax.jacrev(parts, has_aux=True)(phase.trained(net.params))
    return _Linearization(losses, diagnostics, grads)


def _linear_phase(point: _Linearization, phase: Phase) -> Phase:
    """A phase that finds the worker's losses and gradients, wherever its weights are."""

    def loss(net: Net, _: Batch) -> LossOutput:
        moves = [x - jax.lax.stop_gradient(x) for x in jax.tree.leaves(phase.trained(net.params))]
        linear = {
            name: point.losses[name] + sum(map(jnp.vdot, jax.tree.leaves(grad), moves))
            for name, grad in point.grads.items()
        }
        metrics, state = split_state(point.diagnostics)
        state = {name: net.networks.bind(name, x) for name, x in state.items()}
        return LossOutput(point.losses | linear, metrics, state)

    return dataclasses.replace(phase, loss=loss, batches=None)
