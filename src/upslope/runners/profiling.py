"""Where a compiled program's time goes.

No clock can be read inside the program. So the environment and the actor are each timed alone,
once, and learning is charged with the rest.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit_loops
from upslope.core.interfaces import BuiltAgent
from upslope.core.prng import as_key
from upslope.envs.jax_vector import JaxVectorEnv
from upslope.runners.base import RunState

_MIN_SECONDS = 0.003  # Well above the cost of a call.


class Profiler:
    """Times a rollout's worth of environment steps, and of actions."""

    def __init__(self, agent: BuiltAgent, env: JaxVectorEnv) -> None:
        self._agent, self._env = agent, env
        self._program = jit_loops(self._alone)
        self._seconds_per_rollout: dict[str, float] = {}

    def measure(self, state: RunState) -> None:
        """Take the timings, while nothing else is running."""
        if not self._seconds_per_rollout:
            self._time(state)  # It compiles.
            self._seconds_per_rollout = {
                part: self._seconds_per_step(state, part) * self._agent.rollout_shape[0]
                for part in ("env", "act")
            }

    def split(self, seconds: float, rollouts: float) -> dict[str, float]:
        """Divide the seconds in which one device collected `rollouts` and learned from them."""
        parts = {name: each * rollouts for name, each in self._seconds_per_rollout.items()}
        collecting = sum(parts.values())
        shrink = seconds / collecting if collecting > seconds else 1
        parts = {name: part * shrink for name, part in parts.items()}
        return {**parts, "learn": max(seconds - collecting, 0)}

    def _seconds_per_step(self, state: RunState, part: str) -> float:
        for steps in (1 << power for power in range(0, 17, 2)):
            seconds = min(self._time(state, **{part: steps}) for _ in range(2))
            if seconds >= _MIN_SECONDS:
                break
        return seconds / steps

    def _time(self, state: RunState, env: int = 0, act: int = 0) -> float:
        started = time.perf_counter()
        jax.block_until_ready(self._program(state, np.int32(env), np.int32(act)))
        return time.perf_counter() - started

    def _alone(self, state: RunState, env_steps: Array, act_steps: Array) -> Any:
        key, env_state = as_key(state.root_key), state.env_state
        snapshot = self._agent.snapshot(state.agent)
        space = self._env.spaces.action
        idle = space.map(lambda leaf: jnp.zeros((len(env_state.returns), *leaf.shape), jnp.int32))

        def step(t: Array, loop: Any) -> Any:
            state, _, timestep, _ = self._env.step(
                jax.random.fold_in(key, t), loop[0], space.to_env(idle, jnp)
            )
            return state, timestep

        def act(t: Array, loop: Any) -> Any:
            # An input that changes keeps the compiler from lifting the network out of the loop.
            obs = jax.tree.map(lambda x: x + (t & 1).astype(x.dtype), env_state.timestep.obs)
            action, carry, _ = self._agent.actor.act(
                snapshot,
                loop[1],
                env_state.timestep._replace(obs=obs),
                jax.random.fold_in(key, t),
                explore=True,
            )
            return loop[0] + sum(x.sum() for x in jax.tree.leaves(action)), carry

        return (
            jax.lax.fori_loop(0, env_steps, step, (env_state.env, env_state.timestep)),
            jax.lax.fori_loop(0, act_steps, act, (jnp.float32(0), env_state.carry)),
        )
