"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.addons.goal_functions import GoalFunctions
from upslope.addons.named import NamedAddon
from upslope.config.fields import setting
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import MetricMeans, Params
from upslope.core.leaf import Leaf
from upslope.core.observation_keys import GOALS
from upslope.core.spaces import Space, has_goals
from upslope.core.transitions import Rollout
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.off_policy import OffPolicy
from upslope.replay.ring import Ring, Slots, Window

(ACHIEVED,), (DESIRED,) = GOALS
REACH = 1_024
"""The most steps between a transition and the goal that it is given."""
_MISMATCH = "hindsight/reward_mismatch"


@dataclass(frozen=True)
class Hindsight(NamedAddon):
    """Replay transitions as if a goal that their episode achieved had been the desired one."""

    name: ClassVar[str] = "hindsight"
    example: ClassVar[str] = "strategy=future"
    stage: ClassVar[int] = 5
    refuses_teams: ClassVar[str | None] = "its members draw their batches in a way of their own"
    refuses_games: ClassVar[str | None] = "the other agents would have acted differently too"
    refuses_offline: ClassVar[str | None] = (
        "it must see how the environment ends episodes at a goal"
    )
    _functions: ClassVar[GoalFunctions | None] = None

    strategy: Literal["future", "final", "episode"] = setting(
        "future", "Where goals come from: later steps (future), the last (final) or any (episode)."
    )
    goals: int = setting(4, "Relabelled transitions for each real one.", least=0, most=10_000)
    _: KW_ONLY
    compute_reward: Callable[..., Any] | None = setting(None, "In place of the environment's.")
    compute_terminated: Callable[..., Any] | None = setting(None, "In place of the environment's.")

    def with_functions(self, functions: GoalFunctions) -> Self:
        """A copy that relabels with these."""
        bound = copy.copy(self)
        vars(bound)["_functions"] = functions
        return bound

    def init(self, net: Net, key: Array) -> Params:
        """Its group holds the best reward of a step that terminated, and of one that went on."""
        if not isinstance(net.agent, OffPolicy):
            raise UpslopeError(
                f"Hindsight relabels a replay buffer, and {net.agent.name} has none. Use DQN, SAC "
                "or TD3."
            )
        if net.agent.prioritized:
            raise UpslopeError(
                "Hindsight cannot take prioritized replay: a priority holds for one goal only. "
                "Set prioritized=False."
            )
        goal_leaf(net.spaces.observation)
        if not self._functions:
            raise UpslopeError("With no environment to ask, give Hindsight(compute_reward=...).")
        return {"hindsight": jnp.full(2, -jnp.inf, jnp.float32)}

    def track(self, net: Net, batch: Batch, rollout: Rollout) -> tuple[Params, MetricMeans]:
        """Compare real rewards with `compute_reward`, and see whether successes end episodes."""
        achieved = jnp.stack([rollout.next_obs[ACHIEVED]] * 2)
        desired = jnp.stack([rollout.obs[DESIRED], rollout.next_obs[DESIRED]])
        rewards = self._call_goal_functions(net, achieved, desired)[0]
        agrees = jnp.isclose(rewards, batch.reward[None], 1e-3, 1e-5).any(axis=0)
        kinds = jnp.stack([batch.terminated, ~batch.ended])
        best = jnp.where(kinds, batch.reward[None], -jnp.inf).max(axis=(1, 2))
        metrics: MetricMeans = {_MISMATCH: (~agrees).mean(dtype=jnp.float32)}
        return {"hindsight": jnp.maximum(net.params["hindsight"], best)}, metrics

    def relabel(
        self, net: Net, ring: Ring, slots: Slots, indices: Array, window: Window, key: Array
    ) -> Window:
        """The first `goals / (goals + 1)` of each batch get a new goal."""
        if not (count := indices.shape[-1] * self.goals // (self.goals + 1)):
            return window
        indices = indices[..., :count]
        later = ring.episode_steps(slots, indices, 1, REACH)
        earlier = ring.episode_steps(slots, indices, -1, REACH) if self.strategy == "episode" else 0
        steps = jax.random.randint(key, indices.shape, -earlier, later + 1, jnp.int32)
        places = ring.shifted(indices, 1 + (later if self.strategy == "final" else steps))
        goal, axis = ring.at(slots, places).inputs.obs[ACHIEVED], indices.ndim
        old = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, 0, count, axis=axis), window)
        old = jax.tree.map(lambda x: jnp.moveaxis(x, axis - 1, 0), old)
        new = self.with_goal(net, old, goal, ring.before)
        return Window(
            *jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_slice_in_dim(
                    x, jnp.moveaxis(y, 0, axis - 1), 0, axis
                ),
                window,
                new,
            )
        )

    def with_goal(self, net: Net, window: Window, goal: Array, start: int) -> Window:
        """Windows [time, ...] under other goals [...]. Their transitions begin at `start`.

        An ending that the old goal caused becomes a truncation, and any other is kept.
        """
        slots, obs = window.slots, window.slots.inputs.obs
        goals = jnp.broadcast_to(goal, obs[DESIRED].shape)
        arrival, reached = self._rewards_and_terminations(net, obs[ACHIEVED], goals)
        had_reached = self._rewards_and_terminations(net, obs[ACHIEVED][1:], obs[DESIRED][:-1])[1]

        def leaving(arrivals: Array) -> Array:
            """What a slot's action led to. Nothing reads that of the last slot."""
            return jnp.concatenate([arrivals, arrivals[-1:]])

        terminated = leaving(reached[1:]) | (slots.terminated & ~leaving(had_reached))
        inputs = slots.inputs._replace(
            obs={**obs, DESIRED: goals}, last_reward=jnp.where(slots.inputs.first, 0, arrival)
        )
        slots = slots._replace(
            inputs=inputs,
            reward=leaving(arrival[1:]),
            terminated=terminated,
            truncated=slots.truncated | (slots.terminated & ~terminated),
        )
        has_ended = (terminated & window.acted)[start:-1]
        return Window(slots, window.acted.at[start + 1 :].min(~has_ended))

    def final_warnings(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        if (share := max(row.get(_MISMATCH, 0) for row in rows)) > 1e-6:
            yield (
                f"compute_reward differed from the step's own reward in up to {share:.1%} of the "
                "steps, so Hindsight taught another task. Make the reward a function of the two "
                "goals alone, and add anything else with up.Reward."
            )

    def _rewards_and_terminations(
        self, net: Net, achieved: Array, desired: Array
    ) -> tuple[Array, Array]:
        """Without `compute_terminated`, a reward that only terminal steps have paid terminates."""
        assert self._functions
        rewards, terminated = self._call_goal_functions(net, achieved, desired)
        if self._functions.terminated:
            return rewards, terminated
        ending, going_on = net.params["hindsight"]
        least = going_on + 1e-5 * abs(jnp.nan_to_num(going_on, neginf=0))  # Past any rounding.
        return rewards, (rewards > least) & (ending > least)

    def _call_goal_functions(
        self, net: Net, achieved: Array, desired: Array
    ) -> tuple[Array, Array]:
        assert self._functions
        return self._functions(goal_leaf(net.spaces.observation), achieved, desired)


def goal_leaf(space: Space) -> Leaf:
    """The achieved goal's leaf. The desired goal is stored in the same way."""
    if not has_goals(space):
        raise UpslopeError(
            f"Hindsight needs a Dict observation with {ACHIEVED} and {DESIRED}, as two arrays of "
            f"the same kind and shape. The observation space is {space.gym}."
        )
    return next(leaf for leaf in space.leaves if leaf.path == GOALS[0])
