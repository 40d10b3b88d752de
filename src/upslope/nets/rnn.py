"""Recurrent neural network (RNN) cells."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.interfaces import Params
from upslope.nets.layers import dense, init_dense


@dataclass(frozen=True)
class RNN:
    """A GRU (Cho et al. 2014) or an LSTM whose hidden state is one array: h, or h followed by c."""

    kind: Literal["gru", "lstm"]
    inputs: int
    size: int

    @property
    def state_size(self) -> int:
        return self.size if self.kind == "gru" else 2 * self.size

    def init(self, key: Array) -> Params:
        """Weights for the gates, from the "input" and from the "state"."""
        gates = 3 if self.kind == "gru" else 4
        input_key, state_key = jax.random.split(key)
        from_input = init_dense(input_key, self.inputs, gates * self.size, gain=gates**0.5)
        if self.kind == "gru":
            # Its update gate also shuts new input out, so it starts above an LSTM's forget gate.
            from_input["bias"] = from_input["bias"].at[self.size : 2 * self.size].set(1)
        from_state = init_dense(state_key, self.size, gates * self.size, gain=1)
        return {"input": from_input, "state": from_state}

    def step(self, params: Params, state: Array, x: Array, first: Array) -> Array:
        """The hidden state [..., state_size] after reading x [..., inputs]."""
        return self._recur(params, state, dense(params["input"], x), first)

    def unroll(self, params: Params, state: Array, xs: Array, firsts: Array) -> Array:
        """The hidden state after each of xs [T, ..., inputs]."""

        def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            state = self._recur(params, state, *row)
            return state, state

        return jax.lax.scan(step, state, (dense(params["input"], xs), firsts))[1]

    def output(self, state: Array) -> Array:
        """What the rest of the network reads [..., size]."""
        return state[..., : self.size]

    def _recur(self, params: Params, state: Array, from_input: Array, first: Array) -> Array:
        """One step. The only place where the hidden state is reset, in acting and learning."""
        state = jnp.where(first[..., None], 0, state)
        from_state = dense(params["state"], self.output(state))
        # The 1 added to the update or forget gate makes a new cell remember by default.
        if self.kind == "gru":
            reset, update, new = jnp.split(from_input, 3, axis=-1)
            state_reset, state_update, state_new = jnp.split(from_state, 3, axis=-1)
            update = jax.nn.sigmoid(update + state_update + 1)
            new = jnp.tanh(new + jax.nn.sigmoid(reset + state_reset) * state_new)
            return update * state + (1 - update) * new
        input_gate, forget_gate, new, output_gate = jnp.split(from_input + from_state, 4, axis=-1)
        cell = jax.nn.sigmoid(forget_gate + 1) * state[..., self.size :]
        cell += jax.nn.sigmoid(input_gate) * jnp.tanh(new)
        return jnp.concatenate([jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell], axis=-1)
