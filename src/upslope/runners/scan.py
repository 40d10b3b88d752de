"""The collector for JAX environments: a rollout as one `scan`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Agent
from upslope.core.rollout import Rollout, View
from upslope.core.sharding import spread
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


def start_world(agent: Agent, env: CompiledEnv, key: Array) -> World:
    """Freshly reset environments and empty memory."""
    num_envs = agent.rollout_shape[1]
    zeros = jnp.zeros(num_envs, jnp.float32)
    return World(*env.reset(key, num_envs), agent.actor.init_carry(num_envs), zeros, zeros)


def collect(
    agent: Agent, env: CompiledEnv, snapshot: Any, world: World, keys: Keys
) -> tuple[World, Rollout, dict[str, Array]]:
    """A rollout, and values [T, B] that describe an episode wherever one ended."""

    def step(world: World, t: Array) -> tuple[World, Any]:
        action, carry, extras = agent.actor.act(
            snapshot, world.carry, world.view, jax.random.fold_in(keys.act, t), explore=True
        )
        state, outcome, view, numbers = env.step(
            jax.random.fold_in(keys.env, t), world.env, env.spaces.action.to_env(action, jnp)
        )
        returns, lengths = world.returns + outcome.reward, world.lengths + 1
        episodes = {"episode/return": returns, "episode/length": lengths}
        episodes.update({f"info/{name}": value for name, value in numbers.items()})
        returns, lengths = jnp.where(view.first, 0, returns), jnp.where(view.first, 0, lengths)
        row = world.view, action, extras, outcome
        return spread(World(state, view, carry, returns, lengths), 0), (row, episodes)

    after, (rows, episodes) = jax.lax.scan(step, world, jnp.arange(agent.rollout_shape[0]))
    return after, Rollout.of(rows, world.carry), episodes
