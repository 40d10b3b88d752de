"""A team: one learner, mapped over an axis of members that each have weights of their own.

Whatever does not depend on the member, such as the replay buffer or a shared batch, exists once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import ActorLearnerSplit, Hyperparameters, Inspect, MetricMeans, Params
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.acting import NetworkActor
from upslope.learning.addon import Addon
from upslope.learning.members import AXIS, all_members, member_key


@dataclass(frozen=True, eq=False)
class _TeamActor:
    """Each member acts in an equal run of the environments."""

    member: NetworkActor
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
        shares = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), (carry, timestep))
        results = jax.vmap(act, axis_name=AXIS)(snapshot.params, *shares)
        joined: tuple[Tree, Any, Any] = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)
        return joined


class Team:
    """An agent whose parameters and rule states have a first axis of members."""

    def __init__(self, learner: Any, size: int) -> None:
        self.learner, self.size = learner, size
        self.actor = _TeamActor(learner.actor, size)
        self.spaces: Spaces = learner.spaces
        self.rollout_shape: tuple[int, int] = learner.rollout_shape
        self.notes: tuple[str, ...] = learner.notes
        self.info_keys: tuple[str, ...] = learner.info_keys
        self.batch_sizes: Callable[[Hyperparameters], dict[str, int]] = learner.batch_sizes
        self.init_replay: Callable[[], Any] = learner.init_replay
        self.forget: Callable[[Any, int], Any] = learner.forget
        self.snapshot: Callable[[Any], Any] = learner.snapshot

    def with_addons(self, addons: Sequence[Addon]) -> "Team":
        """The same team, with the add-ons on every member."""
        for addon in (x for x in addons if x.refuses_teams):
            raise UpslopeError(f"A team cannot take {type(addon).__name__}: {addon.refuses_teams}.")
        return Team(self.learner.with_addons(addons), self.size)

    def actor_learner_split(self) -> ActorLearnerSplit:
        """Ray's workers only act, and the learner does the rest."""
        return ActorLearnerSplit(self)

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> Any:
        """Independent weights for each member, or those of one `snapshot` for all."""

        def init() -> tuple[Any, Any]:
            return _partition(self.learner.init(member_key(key), hyperparameters, snapshot))

        return _combine(*jax.vmap(init, 0, (0, None), AXIS, self.size)())

    def policies(self, state: Any) -> list[Any]:
        """Each member's snapshot."""
        snapshot = self.snapshot(state)
        return [
            snapshot._replace(params=jax.tree.map(lambda x, i=i: x[i], snapshot.params))
            for i in range(self.size)
        ]

    def critics(self, state: Any) -> list[Params]:
        """Each member's critics."""
        (stacked,) = self.learner.critics(state)
        return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self.size)]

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
                f"This team keeps num_envs={self.rollout_shape[1]} replay streams, each for one "
                f"member, and the batch has {streams}. Give it as many."
            )
        own, common = _partition(state)

        def learn(own: Any) -> tuple[Any, Any]:
            after, stored, metrics = self.learner.learn(
                _combine(own, common), replay, rollout, hyperparameters, key, by_item=by_item
            )
            metrics = {**metrics, "team/distance": self._distance(after, rollout)}
            own, shared = _partition(after)
            return (own, metrics), (shared, stored)

        try:
            (own, metrics), (common, replay) = jax.vmap(learn, 0, (0, None), AXIS)(own)
        except ValueError as error:  # Something that the members share has come to differ.
            if "out_axes" not in str(error):
                raise
            raise UpslopeError(
                "A team shares its reward statistics, so a Reward may not read a member's networks."
            ) from error
        return _combine(own, common), replay, jax.tree.map(lambda x: x.mean(axis=0), metrics)

    def examine(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        """What `inspect` makes of the first member."""
        own, common = _partition(state)

        def examine(own: Any) -> Any:
            return self.learner.examine(
                _combine(own, common), replay, rollout, hyperparameters, key, inspect
            )

        return jax.tree.map(lambda x: x[0], jax.vmap(examine, axis_name=AXIS)(own))

    def _distance(self, state: Any, rollout: Rollout) -> Array:
        """The mean squared distance to each teammate's policy, where the rollout began."""
        timestep = jax.tree.map(lambda x: x[0], rollout.timestep)
        net = self.actor.member.acting_net(self.snapshot(state))
        step, _ = self.actor.member.encode(net, rollout.carry, timestep)
        summary = net.on_encoded(step).policy().summary()
        gaps = jnp.square(all_members(summary) - summary[None]).mean(axis=(1, 2))
        return gaps.sum() / max(1, self.size - 1)


def _partition(state: Any) -> tuple[Any, Any]:
    """Each member's own part of a state (weights and rule states), and the common rest."""
    return (state.model.params, state.rules), _combine((None, None), state)


def _combine(own: Any, common: Any) -> Any:
    """The inverse of `_partition`."""
    return common._replace(model=common.model._replace(params=own[0]), rules=own[1])
