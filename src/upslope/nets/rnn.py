"""Recurrent cells."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.nets.layers import dense, init_dense


@dataclass(frozen=True)
class RNN:
    """A GRU (Cho et al. 2014) or an LSTM whose state is one array: h, or h followed by c."""

    kind: Literal["gru", "lstm"]
    inputs: int
    size: int

    @property
    def state_size(self) -> int:
        """The length of the state."""
        return self.size if self.kind == "gru" else 2 * self.size

    def init(self, key: Array) -> Params:
        """Weights for the gates, from the "input" and from the "state"."""
        gates = 3 if self.kind == "gru" else 4
        input_key, state_key = jax.random.split(key)
        from_input = init_dense(input_key, self.inputs, gates * self.size, gain=gates**0.5)
        if self.kind == "gru":
            # Its keeping gate also shuts new input out, so it starts higher than an LSTM's.
            from_input["bias"] = from_input["bias"].at[self.size : 2 * self.size].set(1)
        from_state = init_dense(state_key, self.size, gates * self.size, gain=1)
        return {"input": from_input, "state": from_state}

    def step(self, params: Params, state: Array, x: Array, first: Array) -> Array:
        """The state [..., state_size] after reading x [..., inputs]."""
        return self._recur(params, state, dense(params["input"], x), first)

    def unroll(self, params: Params, state: Array, xs: Array, firsts: Array) -> Array:
        """The state after each of xs [T, ..., inputs]."""

        def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            state = self._recur(params, state, *row)
            return state, state

        return jax.lax.scan(step, state, (dense(params["input"], xs), firsts))[1]

    def output(self, state: Array) -> Array:
        """What the rest of the network reads [..., size]."""
        return state[..., : self.size]

    def _recur(self, params: Params, state: Array, drive: Array, first: Array) -> Array:
        """One step. The only place where memory is cleared, for acting and learning alike."""
        state = jnp.where(first[..., None], 0, state)
        feedback = dense(params["state"], self.output(state))
        # The 1 added to each keeping gate makes a new cell remember by default.
        if self.kind == "gru":
            reset, keep, new = jnp.split(drive, 3, axis=-1)
            fed_reset, fed_keep, fed_new = jnp.split(feedback, 3, axis=-1)
            keep = jax.nn.sigmoid(keep + fed_keep + 1)
            new = jnp.tanh(new + jax.nn.sigmoid(reset + fed_reset) * fed_new)
            return keep * state + (1 - keep) * new
        write, keep, new, read = jnp.split(drive + feedback, 4, axis=-1)
        cell = jax.nn.sigmoid(keep + 1) * state[..., self.size :]
        cell += jax.nn.sigmoid(write) * jnp.tanh(new)
        return jnp.concatenate([jax.nn.sigmoid(read) * jnp.tanh(cell), cell], axis=-1)
