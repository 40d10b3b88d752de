"""On-policy agents, and their learner: each rollout is used for some epochs and then dropped."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import (
    ActorLearnerSplit,
    BuiltAgent,
    Hyperparameters,
    Inspect,
    MetricMeans,
)
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.acting import tracing_errors
from upslope.learning.agent import Agent
from upslope.learning.base_learner import BaseLearner
from upslope.learning.batch import Batch
from upslope.learning.minibatches import (
    PhaseData,
    Split,
    cut_windows,
    minibatches,
    one_minibatch,
    run_phases,
)
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, ReturnNormalizer
from upslope.learning.phase import Epochs, Phase, Replay

_PREPARE_STREAM = 2**21


@dataclass(frozen=True, kw_only=True)
class OnPolicy(Agent):
    """The base of an agent that learns from each rollout while it is fresh.

    `prepare` is given the whole rollout, [rollout_steps, num_envs].
    """

    normalizer: ClassVar[Any] = ReturnNormalizer

    def build(self, spaces: Spaces) -> BuiltAgent:
        return OnPolicyLearner(self, spaces)


class OnPolicyState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    """The state of each phase's rule."""


class OnPolicyLearner(BaseLearner):
    """Updates the statistics, prepares the rollout, and runs each phase over its minibatches."""

    workers = 1

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        steps, num_envs = self.rollout_shape
        count, length = Split.evenly(steps, self.agent.window_steps)
        sizes = {"environments": num_envs}
        for phase in self.phases(hyperparameters):
            if not isinstance(phase.batches, Replay):
                what = f"{'windows' if length > 1 else 'rows'} per minibatch of phase {phase.name}"
                epochs = phase.batches or Epochs()
                sizes[what] = minibatches(epochs, self.workers, length, count * num_envs)[1].size
        return sizes

    def actor_learner_split(self) -> ActorLearnerSplit:
        return ActorLearnerSplit(self)

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        return OnPolicyState(*self.init_model(key, hyperparameters, snapshot))

    def init_replay(self) -> Any:
        return None

    def forget(self, replay: Any, transitions: int) -> Any:
        return replay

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
        with tracing_errors(self.agent):
            net, windows, metrics = self.prepare_rollout(state.model, rollout, hyperparameters, key)
            phases = self.phase_data(net, windows, replay, key)
            params, rules, metrics = run_phases(
                net, state.rules, phases, metrics, rollout.reward.shape, key, by_item=by_item
            )
        return OnPolicyState(Model(params, net.normalizer), rules), replay, metrics

    def examine(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        if rollout is None:
            return inspect(self.actor.net(state.model, hyperparameters), [])
        net, windows, _ = self.prepare_rollout(state.model, rollout, hyperparameters, key)
        pairs = [
            (data.phase.summed_over(len(rollout.reward)), one_minibatch(data, key))
            for data in self.phase_data(net, windows, replay, key)
        ]
        return inspect(net, pairs)

    def prepare_rollout(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, key: Array
    ) -> tuple[Net, Batch, MetricMeans]:
        """The networks that the phases start from, their windows, and `prepare`'s metrics."""
        net, _, reward, bonus, _, metrics = self.observe(
            self.actor.net(model, hyperparameters), rollout, key
        )
        batch = self.rollout_batch(rollout).add(
            scaled_reward=net.normalizer.scale_reward(net.agent, reward, bonus),
            discount=jnp.where(rollout.terminated, 0, net.agent.gamma),
        )
        key = jax.random.fold_in(key, _PREPARE_STREAM)
        prepared, batch = self.prepare(net, batch, key)
        return prepared, cut_windows(net, batch, self.agent.window_steps), batch.metrics | metrics

    def phase_data(
        self, net: Net, windows: Batch | None, replay: Any, key: Array
    ) -> list[PhaseData]:
        """Each phase with its data: the rollout's `windows`, if given, or a replayed sample."""
        found = []
        for phase in self.phases(net.hyperparameters):
            if isinstance(phase.batches, Replay):
                found.append(self.replayed(phase, net, replay, key))
            elif windows is not None:
                found.append(PhaseData(phase, windows, phase.batches or Epochs(), self.workers))
        return found

    def replayed(self, phase: Phase, net: Net, replay: Any, key: Array) -> PhaseData:
        raise UpslopeError(
            f"The phase {phase.name!r} asks for Replay batches, and an OnPolicy agent has no "
            "replay buffer. Give it Epochs, or derive the agent from OffPolicy."
        )
