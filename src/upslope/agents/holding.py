"""Exploration that lasts: each copy makes its draws from one key for several steps.

In a Box that holds the noise, among choices the Gumbel perturbation, and under epsilon-greedy the
random action (Dabney et al. 2021). Each draw keeps its distribution, but is no longer independent
of the state, which the same key helped to reach.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agents.settings import AgentSettings
from upslope.config.fields import setting
from upslope.core.prng import as_key
from upslope.nets.encoder import Carry

Drawn = TypeVar("Drawn")


@dataclass(frozen=True, kw_only=True)
class HoldSettings(AgentSettings):
    """Of an agent whose only draw at a step is its action."""

    noise_hold_steps: int = setting(
        1, "How long a copy keeps its exploration noise, on average.", least=1, most=100_000
    )


@dataclass(frozen=True)
class Hold:
    """A key is dropped at an episode's start, and otherwise with the chance 1 / `steps`."""

    steps: int

    def init(self, carry: Carry) -> Carry:
        """With room for each copy's key, if keys last."""
        blank = np.zeros((len(carry.memory), 2), np.uint32)
        return carry._replace(held=blank if self.steps > 1 else None)

    def draw(
        self,
        sample: Callable[[Any, Array], Drawn],
        inputs: Any,
        held: Array | None,
        first: Array,
        key: Array,
    ) -> tuple[Drawn, Array | None]:
        """`sample` for a batch of inputs [B, ...], and the raw keys to keep."""
        if held is None:
            return sample(inputs, key), None
        drop_key, fresh_key = jax.random.split(key)
        by_chance = jax.random.uniform(drop_key, first.shape, jnp.float32) < 1 / self.steps
        drops = first | by_chance | ~held.any(axis=1)
        held = jnp.where(drops[:, None], jax.random.bits(fresh_key, held.shape, jnp.uint32), held)
        return jax.vmap(sample)(inputs, as_key(held)), held

    def idle(self, held: Array | None, first: Array) -> Array | None:
        """The keys to keep after a step that draws nothing. Zeros stand for no key."""
        return None if held is None else jnp.where(first[:, None], 0, held)
