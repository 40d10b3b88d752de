"""A team: one feed, mapped over an axis of members who each have weights of their own.

An algorithm is written for one member, and reaches its teammates through the functions here.
Whatever does not depend on the member, such as replay or a shared batch, exists once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import (
    Actor,
    ActorLearnerSplit,
    Hyperparameters,
    Inspect,
    MetricMeans,
    Params,
)
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.algorithm import Addon

AXIS = "upslope_member"


def member_index() -> Array:
    """Which member this is, from 0."""
    return jax.lax.axis_index(AXIS)


def team_size() -> int:
    """How many members there are."""
    return jax.lax.axis_size(AXIS)


def member_key(key: Array) -> Array:
    """This member's own key. The first has `key` itself, so that a team of one is its agent."""
    index = member_index()
    first, other = map(jax.random.key_data, (key, jax.random.fold_in(key, 2**29 + index)))
    words = jnp.where(index == 0, first, other)
    own: Array = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
    return own


def from_all(tree: Any) -> Any:
    """Every member's value, on a new first axis."""
    return jax.lax.all_gather(tree, AXIS)


def own_columns(tree: Any, axis: int = 1) -> Any:
    """The part of an axis of environments in which this member acts."""

    def part(x: Array) -> Array:
        width = x.shape[axis] // team_size()
        return jax.lax.dynamic_slice_in_dim(x, member_index() * width, width, axis)

    return jax.tree.map(part, tree)


def all_columns(tree: Any) -> Any:
    """The inverse of `own_columns`, for rows [T, B, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), from_all(tree))


class Member(Actor, Protocol):
    """What a team asks of its algorithm, beyond what the feed does."""

    def intent(self, snapshot: Any, carry: Any, timestep: TimeStep) -> Array:
        """Numbers [B, n] that say what the policy would do."""


@dataclass(frozen=True, eq=False)
class _Actors:
    """Each member acts in an equal run of the environments."""

    member: Member
    size: int

    def init_carry(self, num_envs: int) -> Any:
        return self.member.init_carry(num_envs)

    def act(
        self, snapshot: Any, carry: Any, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        def act(params: Params, carry: Any, timestep: TimeStep) -> tuple[Tree, Any, Any]:
            own = snapshot._replace(params=params)
            return self.member.act(own, carry, timestep, member_key(key), explore=explore)

        shape = self.size, len(timestep.first) // self.size
        actor_learner_split = jax.tree.map(
            lambda x: x.reshape(shape + x.shape[1:]), (carry, timestep)
        )
        results = jax.vmap(act, axis_name=AXIS)(snapshot.params, *actor_learner_split)
        joined: tuple[Tree, Any, Any] = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)
        return joined


class Team:
    """An agent whose parameters and rule states have a first axis of members."""

    def __init__(self, feed: Any, size: int) -> None:
        self.feed, self.size = feed, size
        self.actor = _Actors(feed.actor, size)
        self.spaces: Spaces = feed.spaces
        self.rollout_shape: tuple[int, int] = feed.rollout_shape
        self.notes: tuple[str, ...] = feed.notes
        self.batch_sizes: Callable[[Hyperparameters], dict[str, int]] = feed.batch_sizes
        self.init_replay: Callable[[], Any] = feed.init_replay
        self.forget: Callable[[Any, int], Any] = feed.forget
        self.snapshot: Callable[[Any], Any] = feed.snapshot

    def with_addons(self, addons: Sequence[Addon]) -> "Team":
        """The same team, with the add-ons on every member."""
        return Team(self.feed.with_addons(addons), self.size)

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Workers only act."""
        return ActorLearnerSplit(self)

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> Any:
        """Independent weights for each member, or those of one `snapshot` for all."""

        def init() -> tuple[Any, Any]:
            return _apart(self.feed.init(member_key(key), hyperparameters, snapshot))

        return _together(*jax.vmap(init, 0, (0, None), AXIS, self.size)())

    def policies(self, state: Any) -> list[Any]:
        """Each member's snapshot."""
        snapshot = self.snapshot(state)
        return [
            snapshot._replace(params=jax.tree.map(lambda x, i=i: x[i], snapshot.params))
            for i in range(self.size)
        ]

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
        """Every member learns from the team's rollout. Metrics are means over the members."""
        if (streams := rollout.reward.shape[1]) % self.size:
            raise UpslopeError(
                f"A team of {self.size} needs as many streams from each member, and this batch "
                f"has {streams} in all. Give it a multiple of {self.size}."
            )
        if replay is not None and streams != self.rollout_shape[1]:
            raise UpslopeError(
                f"This team keeps num_envs={self.rollout_shape[1]} streams in replay, each for one "
                f"member, and the batch has {streams}. Give it as many."
            )
        own, common = _apart(state)

        def learn(own: Any) -> tuple[Any, Any]:
            after, stored, metrics = self.feed.learn(
                _together(own, common), replay, rollout, hyperparameters, key, by_item=by_item
            )
            metrics = {**metrics, "team/distance": self._distance(after, rollout)}
            own, shared = _apart(after)
            return (own, metrics), (shared, stored)

        (own, metrics), (common, replay) = jax.vmap(learn, 0, (0, None), AXIS)(own)
        return _together(own, common), replay, jax.tree.map(lambda x: x.mean(axis=0), metrics)

    def examine(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        look: Inspect,
    ) -> Any:
        """What `look` makes of the first member."""
        own, common = _apart(state)

        def examine(own: Any) -> Any:
            return self.feed.examine(
                _together(own, common), replay, rollout, hyperparameters, key, look
            )

        return jax.tree.map(lambda x: x[0], jax.vmap(examine, axis_name=AXIS)(own))

    def _distance(self, state: Any, rollout: Rollout) -> Array:
        """The mean squared gap to each teammate's intent, where the rollout began."""
        timestep = jax.tree.map(lambda x: x[0], rollout.timestep)
        intent = self.actor.member.intent(self.snapshot(state), rollout.carry, timestep)
        gaps = jnp.square(from_all(intent) - intent[None]).mean(axis=(1, 2))
        return gaps.sum() / max(1, self.size - 1)


def _apart(state: Any) -> tuple[Any, Any]:
    """What each member has to itself, and the rest."""
    return (state.model.params, state.rules), _together((None, None), state)


def _together(own: Any, common: Any) -> Any:
    return common._replace(model=common.model._replace(params=own[0]), rules=own[1])
