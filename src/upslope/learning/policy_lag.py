"""An on-policy learner whose actors are some updates behind it (Espeholt et al. 2018)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import LAG, ActorLearnerSplit, Hyperparameters, MetricMeans
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.agent import Agent
from upslope.learning.normalizers import Model
from upslope.learning.on_policy import OnPolicyLearner


class PolicyLagState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    acting: Any
    """The snapshot that the actors have."""
    queue: Any
    """The snapshots that will act next, on a first axis. The last is the learner's own."""
    lag: Array
    """How many updates the actors are behind. A run starts with none."""


class PolicyLagLearner(OnPolicyLearner):
    """In one process, each rollout is made by the weights of `lag` rollouts before."""

    def __init__(self, agent: Agent, spaces: Spaces, lag: int) -> None:
        super().__init__(agent, spaces)
        self.lag = lag

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        model, rules = super().init(key, hyperparameters, snapshot)
        acting = self.actor.snapshot(model)
        queue = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.lag, *jnp.shape(x))), acting)
        return PolicyLagState(model, rules, acting, queue, jnp.int32(0))

    def snapshot(self, state: PolicyLagState) -> Any:
        return state.acting

    def actor_learner_split(self) -> ActorLearnerSplit:
        return _NewestWeights(self)

    def learn(
        self,
        state: PolicyLagState,
        replay: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[PolicyLagState, Any, MetricMeans]:
        (model, rules), _, metrics = super().learn(
            state, replay, rollout, hyperparameters, key, by_item=by_item
        )
        newest = self.actor.snapshot(model)
        queue = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new[None]]), state.queue, newest
        )
        acting, queue = jax.tree.map(lambda x: x[0], queue), jax.tree.map(lambda x: x[1:], queue)
        after = PolicyLagState(model, rules, acting, queue, jnp.minimum(state.lag + 1, self.lag))
        return after, replay, {**metrics, LAG: state.lag}


class _NewestWeights(ActorLearnerSplit):
    """Sends Ray's actors the newest weights, since real actors bring their own lag."""

    def weights_for_actor(self, state: PolicyLagState) -> Any:
        return self.learner.policies(state)[0]
