"""The natural-gradient step within a bound on the divergence (Schulman et al. 2015)."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from upslope.core.errors import UpslopeError
from upslope.rules.rule import Objective, Report, require_objective, require_range

_RESIDUAL_TOLERANCE = 1e-6


def trust_region(
    max_kl: float | Array = 0.01,
    *,
    damping: float | Array = 0.1,
    cg_steps: int = 15,
    shrink: float | Array = 0.8,
    tries: int = 15,
) -> "TrustRegion":
    """Take the longest natural-gradient step that lowers the loss within `max_kl`, or no step.

    Args:
        max_kl: The bound on the objective's divergence.
        damping: Times the identity, added to the divergence's Hessian.
        cg_steps: The most conjugate gradient iterations.
        shrink: The backtracking factor of the line search.
        tries: The most steps that the line search tries.
    """
    require_range("max_kl", max_kl, lambda x: x > 0, "above 0")
    require_range("damping", damping, lambda x: x >= 0, "at least 0")
    require_range("shrink", shrink, lambda x: 0 < x < 1, "between 0 and 1")
    for name, count in (("cg_steps", cg_steps), ("tries", tries)):
        require_range(name, count, lambda x: isinstance(x, Integral) and int(x) > 0, "1, 2, 3...")
    return TrustRegion(max_kl, damping, cg_steps, shrink, tries)


class _Trial(NamedTuple):
    tries: Array
    accepted: Array
    point: Array
    loss: Array
    kl: Array


@dataclass(frozen=True)
class TrustRegion:
    """What `trust_region` returns. It has no state."""

    max_kl: float | Array
    damping: float | Array
    cg_steps: int
    shrink: float | Array
    tries: int

    def init(self, params: Any) -> tuple[()]:
        """An empty state."""
        return ()

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array | None = None
    ) -> tuple[Any, Any, Report]:
        """One step. If none is acceptable, the parameters come back bit for bit."""
        require_objective(objective)
        if (divergence := objective.divergence) is None:
            raise UpslopeError(
                "trust_region needs an objective with a divergence. Of an agent's phases, only "
                "those that train the actor have one."
            )
        start, unravel = ravel_pytree(params)

        def loss_at(point: Array) -> tuple[Array, Any]:
            return objective.total(unravel(point))

        def kl_at(point: Array) -> Array:
            return jnp.asarray(divergence(unravel(point)), start.dtype)

        (loss, (losses, diagnostics)), gradient = jax.value_and_grad(loss_at, has_aux=True)(start)
        _, hessian_product = jax.linearize(jax.grad(kl_at), start)

        def fisher_product(vector: Array) -> Array:
            return jnp.asarray(hessian_product(vector) + self.damping * vector, start.dtype)

        direction, residual = conjugate_gradients(fisher_product, gradient, self.cg_steps)
        curvature = jnp.vdot(direction, fisher_product(direction))
        longest = jnp.sqrt(2 * self.max_kl / (curvature + 1e-8)) * direction

        def try_next(last: _Trial) -> _Trial:
            point = (start - self.shrink**last.tries * longest).astype(start.dtype)
            new_loss, kl = loss_at(point)[0], kl_at(point)
            finite = jnp.isfinite(point).all() & jnp.isfinite(new_loss) & jnp.isfinite(kl)
            better = (new_loss < loss) & (point != start).any()
            return _Trial(
                last.tries + 1, finite & better & (kl <= self.max_kl), point, new_loss, kl
            )

        trial = jax.lax.while_loop(
            lambda last: ~last.accepted & (last.tries < self.tries),
            try_next,
            _Trial(jnp.int32(0), jnp.bool(False), start, loss, jnp.zeros((), start.dtype)),
        )
        predicted_gain = jnp.vdot(gradient, start - trial.point)
        metrics = {
            "kl": jnp.where(trial.accepted, trial.kl, 0),
            "accepted": trial.accepted.astype(jnp.float32),
            "tries": trial.tries.astype(jnp.float32),
            "gain_ratio": jnp.where(trial.accepted, (loss - trial.loss) / predicted_gain, 0),
            "cg_residual": residual,
            "grad_norm": jnp.linalg.norm(gradient),
        }
        params = jax.tree.map(
            lambda new, old: jnp.where(trial.accepted, new, old), unravel(trial.point), params
        )
        return params, state, Report(losses, diagnostics, metrics)


def conjugate_gradients(
    matvec: Callable[[Array], Array], target: Array, max_steps: int
) -> tuple[Array, Array]:
    """Solve `matvec(x) = target` for a positive definite map; also the relative residual.

    It stops at a small residual, or at a direction whose curvature is not positive.
    """
    size = jnp.vdot(target, target)

    def unconverged(loop: tuple[Array, ...]) -> Array:
        made, curved, _, residual, _ = loop
        large = jnp.vdot(residual, residual) > _RESIDUAL_TOLERANCE**2 * size
        return (made < max_steps) & curved & large

    def improve(loop: tuple[Array, ...]) -> tuple[Array, ...]:
        made, _, x, residual, direction = loop
        product = matvec(direction)
        curvature, squared = jnp.vdot(direction, product), jnp.vdot(residual, residual)
        curved = curvature > 0
        x = jnp.where(curved, x + squared / curvature * direction, x)
        residual = jnp.where(curved, residual - squared / curvature * product, residual)
        direction = residual + jnp.vdot(residual, residual) / squared * direction
        return made + 1, curved, x, residual, direction

    start: tuple[Array, ...] = jnp.int32(0), jnp.bool(True), jnp.zeros_like(target), target, target
    _, _, x, residual, _ = jax.lax.while_loop(unconverged, improve, start)
    return x, jnp.sqrt(jnp.vdot(residual, residual) / jnp.where(size == 0, 1, size))
