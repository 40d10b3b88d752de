"""The collector for JAX environments: a rollout as one `scan`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.flaws import Inspector, flaw_error
from upslope.core.labelled import Labelled
from upslope.core.protocols import Player
from upslope.core.rollout import Rollout, View
from upslope.core.sharding import spread
from upslope.core.spaces import Spaces
from upslope.envs.compiled import CompiledEnv
from upslope.runners.runner import Keys


class World(NamedTuple):
    """What lasts from one rollout to the next."""

    env: Any
    view: View
    carry: Any
    returns: Array
    """Of the open episodes."""
    lengths: Array
    returns_error: Array
    """What rounding has left out of `returns`."""


def start_world(agent: Player, env: CompiledEnv, key: Array) -> World:
    """Freshly reset environments and empty memory."""
    num_envs = agent.rollout_shape[1]
    zeros = jnp.zeros(num_envs, jnp.float32)
    return World(*env.reset(key, num_envs), agent.actor.init_carry(num_envs), *[zeros] * 3)


def collect(
    agent: Player, env: CompiledEnv, snapshot: Any, world: World, keys: Keys
) -> tuple[World, Rollout, dict[str, Array]]:
    """A rollout, and values [T, B] that describe an episode wherever one ended."""

    def step(world: World, t: Array) -> tuple[World, Any]:
        action, carry, extras = agent.actor.act(
            snapshot, world.carry, world.view, jax.random.fold_in(keys.act, t), explore=True
        )
        state, outcome, view, numbers = env.step(
            jax.random.fold_in(keys.env, t), world.env, env.spaces.action.to_env(action, jnp)
        )
        returns, error = _two_sum(world.returns, outcome.reward)
        returns, error = _two_sum(returns, error + world.returns_error)
        lengths = world.lengths + 1
        episodes = {"episode/return": returns, "episode/length": lengths}
        episodes.update({f"info/{name}": value for name, value in numbers.items()})
        sums = (jnp.where(view.first, 0, x) for x in (returns, lengths, error))
        row = world.view, action, extras, outcome
        return spread(World(state, view, carry, *sums), 0), (row, episodes)

    after, (rows, episodes) = jax.lax.scan(step, world, jnp.arange(agent.rollout_shape[0]))
    return after, Rollout.of(rows, world.carry), episodes


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth). The barrier keeps XLA from cancelling terms."""
    total = jax.lax.optimization_barrier(a + b)
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def measures_of(episodes: dict[str, Array], rollout: Rollout) -> Labelled:
    """The count, the mean and the variance of each value, over the episodes that ended."""
    values = jnp.stack([x.ravel() for x in episodes.values()])
    counted = (rollout.terminated | rollout.truncated).ravel()[None] & jnp.isfinite(values)
    count = counted.sum(axis=1).astype(jnp.float32)
    mean = jnp.where(counted, values, 0).sum(axis=1) / jnp.maximum(count, 1)
    variance = jnp.where(counted, (values - mean[:, None]) ** 2, 0).sum(1) / jnp.maximum(count, 1)
    return Labelled(tuple(episodes), jnp.stack([count, mean, variance], axis=1))


def flaws_in(spaces: Spaces, rollout: Rollout) -> Labelled:
    """For each possible flaw, its first position in the flattened rollout, or T * B for none."""
    inspector = Inspector(spaces, jnp)
    before, after = inspector.in_view(rollout.view), inspector.in_outcome(rollout.outcome)
    labels = [(flaw, 0) for flaw in before] + [(flaw, 1) for flaw in after]
    rows = rollout.reward.size
    flags = jnp.stack([x.reshape(rows, -1).any(1) for x in (*before.values(), *after.values())])
    return Labelled(tuple(labels), jnp.where(flags, jnp.arange(rows)[None], rows).min(axis=1))


def refuse_flaws(
    flaws: Labelled, shape: tuple[int, int], steps_before: int, first_copy: int = 0
) -> None:
    """Raise for the earliest of `flaws_in` a rollout of this shape."""
    steps, num_envs = shape
    found = [
        (int(position) // num_envs, delay, int(position) % num_envs, flaw)
        for (flaw, delay), position in zip(flaws.labels, np.asarray(flaws.values), strict=True)
        if position < steps * num_envs
    ]
    if found:
        row, delay, copy, flaw = min(found, key=lambda fault: fault[:2])
        raise flaw_error(flaw, first_copy + copy, steps_before + row + delay)
