"""Gradient descent with any optax transformation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from upslope.core.protocols import Metrics
from upslope.rules.rule import Losses, Objective, Report


@dataclass(frozen=True)
class Descend:
    """Sum the losses, differentiate once, clip by global norm and apply `optimizer`."""

    optimizer: optax.GradientTransformation
    max_norm: ArrayLike | None = None

    def init(self, params: Any) -> Any:
        """The optimizer's state."""
        return self.optimizer.init(params)

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array
    ) -> tuple[Any, Any, Report]:
        """One update."""
        del key

        def total(params: Any) -> tuple[Array, tuple[Losses, Metrics]]:
            losses, diagnostics = objective.losses(params)
            return sum(losses.values(), jnp.float32(0)), (losses, diagnostics)

        gradient, (losses, diagnostics) = jax.grad(total, has_aux=True)(params)
        norm = jnp.linalg.norm(ravel_pytree(gradient)[0])
        shrink = jnp.float32(1) if self.max_norm is None else jnp.minimum(1, self.max_norm / norm)
        updates, state = self.optimizer.update(optax.tree.scale(shrink, gradient), state, params)
        metrics = {
            "grad_norm": norm,
            "clipped_grad_norm": shrink * norm,
            "clipped_share": (shrink < 1).astype(jnp.float32),
        }
        return optax.apply_updates(params, updates), state, Report(losses, diagnostics, metrics)
