"""Temporary memory of a gradient under each mode of rematerialisation, by the compiler's count."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import upslope as up
from benchmarks.results import record
from upslope import remat
from upslope.core.prng import as_key
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep
from upslope.registry import build
from upslope.runners.base import Schedules

LENGTHS = (64, 256, 1_024)


def temporary_bytes(function: Callable[..., Any], *shapes: Any) -> int:
    """What a compiled function needs beside its inputs and outputs."""
    return int(jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes)


def scan_bytes(length: int, mode: Any) -> int:
    """`remat.scan` over h + 0.1 tanh(hW), with h of 128 by 64."""

    def loss(weight: jax.Array, state: jax.Array) -> jax.Array:
        def step(state: jax.Array, _: Any) -> tuple[jax.Array, None]:
            return state + 0.1 * jnp.tanh(state @ weight), None

        return remat.scan(step, state, jnp.arange(length), mode)[0].sum()

    return temporary_bytes(jax.grad(loss), jnp.zeros((64, 64)), jnp.zeros((128, 64)))


def chain_bytes(length: int, mode: Any) -> int:
    """`remat.chain` over as many such blocks, each with weights of its own."""

    def loss(weights: list[jax.Array], state: jax.Array) -> jax.Array:
        blocks = [lambda x, w=weight: x + 0.1 * jnp.tanh(x @ w) for weight in weights]
        return remat.chain(blocks, state, mode).sum()

    return temporary_bytes(jax.grad(loss), [jnp.zeros((16, 16))] * length, jnp.zeros((4_096, 16)))


def agent_bytes(length: int, mode: Any, **changes: Any) -> int:
    """A whole A2C update, with an LSTM of 512 units unrolled over 32 environments."""
    network = {"memory": "lstm", "memory_size": 512, "memory_steps": length, "remat": mode}
    settings = up.A2C(num_envs=32, rollout_steps=length, **network | changes)
    agent = build(settings, Spaces.of(spaces.Box(-1, 1, (2,)), spaces.Discrete(2)))
    hyperparameters, key = (
        Schedules.of(settings.schedules(), 1).at(np.float32(0)),
        as_key(np.zeros(2, np.uint32)),
    )

    def rows(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((length, 32, *shape), dtype)

    obs, mask, number, flag = rows("float32", 2), rows(bool, 2), rows("float32"), rows(bool)
    timestep, step_result = (
        TimeStep(obs, mask, flag, number),
        StepResult(number, flag, flag, obs, mask),
    )
    rollout = Rollout.of(
        (timestep, rows("int32"), {"log_prob": number}, step_result), agent.actor.init_carry(32)
    )
    state = jax.eval_shape(agent.init, key, hyperparameters)
    return temporary_bytes(agent.learn, state, None, rollout, hyperparameters, key)


def slope(sizes: Sequence[int]) -> float:
    """Of the logarithm of the memory against that of `LENGTHS`."""
    return float(np.polyfit(np.log(LENGTHS), np.log(sizes), 1)[0])


if __name__ == "__main__":
    for mode in (None, "products", "marked", "segments"):
        sizes = [agent_bytes(length, mode) for length in LENGTHS]
        record("remat", mode or "none", *(f"{x / 1e6:,.0f}" for x in sizes), f"{slope(sizes):.2f}")
