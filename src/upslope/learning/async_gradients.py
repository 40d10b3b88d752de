"""Asynchronous gradient workers (Mnih et al. 2016) in one process, with a deterministic lag.

Each worker has an equal share of the environments. All pull the shared weights together, act with
their local copy, and take gradients at it. Those are then applied in turn, through one optimizer
state per phase, so the last worker's is as stale as there are workers before it. Phases still run
in order, so a group that two of them train is pulled again for the second.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import setting
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import (
    ActorLearnerSplit,
    BuiltAgent,
    Hyperparameters,
    MetricMeans,
    Mode,
    Params,
)
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.acting import tracing_errors
from upslope.learning.batch import Batch
from upslope.learning.minibatches import PhaseData, run_phases
from upslope.learning.net import Net
from upslope.learning.normalizers import Model
from upslope.learning.on_policy import OnPolicy, OnPolicyLearner
from upslope.learning.phase import LossOutput, Phase, gradient_only
from upslope.learning.remote_gradients import GradientSplit, pull_if_due


@dataclass(frozen=True, kw_only=True)
class AsyncOnPolicy(OnPolicy):
    """An on-policy agent whose workers each send the gradient of their own environments."""

    worker_mode: ClassVar[Mode] = "gradients"

    gradient_workers: int = setting(
        1, "Without Ray, workers whose gradients are applied in turn.", least=1, most=1_000
    )

    def for_lagging_workers(self) -> Self:
        """A copy whose `gradient_workers` divides `num_envs`, so the run can resume without Ray."""
        return self.changed(gradient_workers=math.gcd(self.gradient_workers, self.num_envs or 0))

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        workers = self.gradient_workers
        num_envs = self.num_envs or num_envs or -(-self.default_num_envs // workers) * workers
        if num_envs % workers:
            raise UpslopeError(
                f"gradient_workers={workers} cannot share num_envs={num_envs} equally. Make "
                "num_envs a multiple of it."
            )
        return super().resolved(
            num_envs, frame_stack=frame_stack, observation_bytes=observation_bytes
        )

    def build(self, spaces: Spaces) -> BuiltAgent:
        return AsyncGradientLearner(self, spaces, self.gradient_workers)


class AsyncGradientState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    pulled: Params
    """The workers' copy of each group that is not pulled after every rollout."""
    rollouts: Array
    """The number of rollouts learned from, modulo 2**32. Only periods read it."""


class AsyncGradientLearner(OnPolicyLearner):
    """A learner with simulated A3C workers: each phase takes one step per worker and rollout.

    `pull_periods` gives the rollouts between the pulls of a group, where that is not 1.
    """

    def __init__(
        self,
        agent: OnPolicy,
        spaces: Spaces,
        workers: int = 1,
        pull_periods: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(agent, spaces)
        self.workers = workers
        self._periods = {name: x for name, x in (pull_periods or {}).items() if x > 1}
        self.is_remote = False
        """Whether Ray's workers send the gradients, so that only replayed phases are left."""

    def actor_learner_split(self) -> ActorLearnerSplit:
        remote = copy.copy(self)
        remote.is_remote = True
        return GradientSplit(remote, self._periods)

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        model, rules = super().init(key, hyperparameters, snapshot)
        pulled = {name: model.params[name] for name in self._periods}
        return AsyncGradientState(model, rules, pulled, jnp.uint32(0))

    def snapshot(self, state: AsyncGradientState) -> Any:
        return self.actor.snapshot(_local(state))

    def learn(
        self,
        state: AsyncGradientState,
        replay: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[AsyncGradientState, Any, MetricMeans]:
        """Apply every worker's gradients, then pull the groups that are due."""
        metrics: MetricMeans = {}
        net, windows = self.actor.net(_local(state), hyperparameters), None
        with tracing_errors(self.agent):
            if not self.is_remote:
                net, windows, metrics = self.prepare_rollout(
                    net.model, rollout, hyperparameters, key
                )
            phases = self.phase_data(net, windows, replay, key)
            shared = net.with_params(net.params | {x: state.model.params[x] for x in state.pulled})
            stale, shape = functools.partial(_stale, state.pulled), rollout.reward.shape
            params, rules, metrics = run_phases(
                shared, state.rules, phases, metrics, shape, key, by_item=by_item, adapt=stale
            )
        count = state.rollouts + 1
        pulled = pull_if_due(state.pulled, params, self._periods, count)
        return (
            AsyncGradientState(Model(params, net.normalizer), rules, pulled, count),
            replay,
            metrics,
        )


def _local(state: AsyncGradientState) -> Model:
    return state.model._replace(params=state.model.params | state.pulled)


def _stale(pulled: Params, data: PhaseData, start: Params) -> Phase:
    """The phase with its gradient taken at the workers' stale weights, not the shared ones."""
    phase, local = data.phase, start | pulled
    if not data.is_rollout or (data.workers == 1 and not pulled):
        return phase

    def loss(net: Net, batch: Batch) -> LossOutput:
        old, shared = phase.trained(local), phase.trained(net.params)
        tied = jax.tree.map(lambda old, x: old + (x - jax.lax.stop_gradient(x)), old, shared)
        return phase.evaluate(net.with_params(local | tied), batch)

    return dataclasses.replace(gradient_only(phase), loss=loss)
