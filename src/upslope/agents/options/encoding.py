"""Encoding both ends of a rollout's transitions, for the agents with options or successors."""

import jax.numpy as jnp
from jax import Array

from upslope.agent import Batch, Net


def encode_transitions(net: Net, batch: Batch) -> Array:
    """The encoder's output [2, T, B, n] at each row of a rollout and at its next state."""
    return jnp.stack(net.scan(lambda net, *steps: [*map(net.features, steps)], batch))
