"""The epoch feed for actors who are some updates behind the learner (Espeholt et al. 2018)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import LAG, ActorLearnerSplit, Hyperparameters, MetricMeans
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model
from upslope.learning.epochs import EpochAgent


class State(NamedTuple):
    """The learner's model and rule states, and the policies on their way to the actors."""

    model: Model
    rules: dict[str, Any]
    acting: Any
    sent: Any
    """The snapshots that will act next, on a first axis. The last is the learner's own."""
    lag: Array
    """How many updates the one that acts is behind. A run starts with none."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LaggingAgent(EpochAgent):
    """In one process, each rollout is made by the weights of `lag` rollouts before."""

    lag: int

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> State:
        """A fresh state, which acts like `snapshot` if one is given."""
        model, rules = super().init(key, hyperparameters, snapshot)
        acting = self.actor.snapshot(model)
        sent = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.lag, *jnp.shape(x))), acting)
        return State(model, rules, acting, sent, jnp.int32(0))

    def snapshot(self, state: State) -> Any:
        """What the actors have."""
        return state.acting

    def policies(self, state: State) -> list[Any]:
        """The learner's."""
        return [self.actor.snapshot(state.model)]

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Real actors bring their own lag, so they are sent the newest weights."""
        return _Actors(self)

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
        """Run every phase, and send the new weights after those before."""
        (model, rules), _, metrics = super().learn(
            state, replay, rollout, hyperparameters, key, by_item=by_item
        )
        sent = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new[None]]),
            state.sent,
            self.actor.snapshot(model),
        )
        acting, sent = jax.tree.map(lambda x: x[0], sent), jax.tree.map(lambda x: x[1:], sent)
        after = State(model, rules, acting, sent, jnp.minimum(state.lag + 1, self.lag))
        return after, replay, {**metrics, LAG: state.lag}


class _Actors(ActorLearnerSplit):
    def weights_for_actor(self, state: State) -> Any:
        return self.learner.policies(state)[0]
