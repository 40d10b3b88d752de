"""Gradient descent with any optax transformation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from upslope.core.errors import UpslopeError, brief, one_of
from upslope.core.interfaces import Metrics
from upslope.rules.fusion import Fuse, unit
from upslope.rules.rule import Objective, Report, Rule, require_objective, require_range
from upslope.rules.scope import Names, Scope, leaves_in_scope, listed, path_name

_MAX_FLATTENED = 50_000
"""Up to this many numbers, one long vector beats a kernel per array. Beyond, copying costs more."""


def descend(
    optimizer: optax.GradientTransformation,
    *,
    max_norm: float | Array | None = None,
    per_tensor: bool = False,
    per_group: bool = False,
    fuse: Fuse | None = None,
    against: Names | None = None,
    scope: Scope = None,
) -> "Descent":
    """Differentiate the sum of the losses, clip the gradient, and apply `optimizer`.

    Args:
        optimizer: Any optax transformation.
        max_norm: Scale the gradient down to this global norm. `None` does not clip.
        per_tensor: Clip each array to `max_norm` alone, which changes the gradient's direction.
        per_group: Clip each top-level part of the parameters to `max_norm` alone.
        fuse: Combine two gradients with this, such as `bisector`, and not by adding them.
        against: The losses that give the second gradient; the rest give the task's. If one loss
            is named "task", it may be left out, and then means all the others.
        scope: The parameters to fuse over, which should be those that both gradients reach: keys
            of the parameter dict, or a function from the parameters to a tree of flags. The rest
            get the plain sum. `None` is all of them.
    """
    if not _is_optax(optimizer):
        raise UpslopeError(
            f"descend needs an optax transformation, like optax.adam(3e-4), not {brief(optimizer)}."
        )
    if max_norm is not None:
        require_range("max_norm", max_norm, lambda x: x > 0, "above 0, or None for no clip")
    elif per_tensor or per_group:
        how = "per_tensor" if per_tensor else "per_group"
        raise UpslopeError(f"{how} says how to clip, so it needs max_norm.")
    if per_tensor and per_group:
        raise UpslopeError("per_tensor and per_group are two ways to clip. Choose one.")
    if not callable(fuse) and (fuse, against, scope) != (None, None, None):
        raise UpslopeError("To fuse gradients, give fuse a function such as bisector or pcgrad.")
    if not callable(scope):
        listed(scope)
    return Descent(optimizer, max_norm, per_tensor, per_group, fuse, against, scope)


def adam(
    learning_rate: Any,
    max_norm: Any = None,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    per_group: bool = False,
    scale: Mapping[str, float] | None = None,
) -> "Descent":
    """`descend` with Adam, as the built-in agents use it.

    Args:
        learning_rate: A number, which may be traced.
        max_norm: The gradient clipping norm. `None` does not clip.
        b1: The decay of the gradient's mean.
        b2: The decay of its square.
        eps: Added to the denominator.
        per_group: Clip each top-level part of the parameters alone.
        scale: Factors on the learning rate of single arrays, as in `{"actor/log_std": 0.4}`.
    """
    optimizer = inner = flat_if_small(optax.adam(learning_rate, b1, b2, eps))
    if factors := scale:

        def scaled(path: Any, step: Array) -> Array:
            name = path_name(path)
            return factors[name] * step if name in factors else step

        def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            steps, state = inner.update(gradient, state, params)
            return jax.tree.map_with_path(scaled, steps), state

        optimizer = optax.GradientTransformation(inner.init, update)
    return descend(optimizer, max_norm=max_norm, per_group=per_group and max_norm is not None)


def as_rule(rule: Any) -> Rule:
    """A rule as it is, and a plain optax transformation as `descend` of it."""
    if _is_optax(rule):
        return descend(rule)
    if isinstance(rule, type) or not (hasattr(rule, "init") and hasattr(rule, "step")):
        raise UpslopeError(
            f"{brief(rule)} is not a rule. Give an optax transformation such as optax.adam(3e-4), "
            "the result of descend or trust_region, or your own object with init and step."
        )
    checked: Rule = rule
    return checked


@dataclass(frozen=True)
class Descent:
    """What `descend` returns. `gradient` and `apply` may run apart, as with stale gradients."""

    optimizer: optax.GradientTransformation
    max_norm: float | Array | None
    per_tensor: bool
    per_group: bool
    fuse: Fuse | None
    against: Names | None
    scope: Scope

    def init(self, params: Any) -> Any:
        """The optimizer's state."""
        return self.optimizer.init(params)

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array | None = None
    ) -> tuple[Any, Any, Report]:
        """`gradient`, then `apply`."""
        gradient, report = self.gradient(objective, params)
        params, state = self.apply(
            gradient,
            params,
            state,
            # For line searches and for schedules that watch the loss. Others ignore them.
            value=sum(report.losses.values()),
            grad=gradient,
            value_fn=lambda params: objective.total(params)[0],
        )
        return params, state, report

    def gradient(self, objective: Objective, params: Any) -> tuple[Any, Report]:
        """The fused and clipped gradient."""
        require_objective(objective)
        if self.fuse:
            gradient, report = self._fused(self.fuse, objective, params)
        else:
            gradient, (losses, diagnostics) = jax.grad(objective.total, has_aux=True)(params)
            report = Report(losses, diagnostics, {})
        gradient, metrics = self._clipped(gradient)
        return gradient, report._replace(metrics={**report.metrics, **metrics})

    def apply(self, gradient: Any, params: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
        """New parameters and state. `extra` goes to an optimizer that takes more arguments."""
        updates, state = optax.with_extra_args_support(self.optimizer).update(
            gradient, state, params, **extra
        )
        return optax.apply_updates(params, updates), state

    def _clipped(self, gradient: Any) -> tuple[Any, Metrics]:
        def is_part(node: Any) -> bool:
            return not self.per_tensor and not (self.per_group and node is gradient)

        parts, structure = jax.tree.flatten(gradient, is_part)
        norms, limit = jnp.stack([_norm(part) for part in parts]), self.max_norm
        factors = jnp.ones_like(norms) if limit is None else jnp.minimum(limit / norms, 1)
        parts = [
            jax.tree.map(lambda x, by=shrink: (x * by).astype(x.dtype), part)
            for part, shrink in zip(parts, factors, strict=True)
        ]
        return jax.tree.unflatten(structure, parts), {
            "grad_norm": jnp.linalg.norm(norms),
            "clipped_grad_norm": jnp.linalg.norm(norms * factors),
            "clipped_share": (factors < 1).any().astype(jnp.float32),
        }

    def _fused(self, fuse: Fuse, objective: Objective, params: Any) -> tuple[Any, Report]:
        def sides(params: Any) -> tuple[list[Array], Any]:
            losses, diagnostics = objective.total(params)[1]
            second = self._second_losses(list(losses))
            task = [loss for name, loss in losses.items() if name not in second]
            totals = sum(task), sum(losses[name] for name in second)
            return [jnp.asarray(x, float) for x in totals], (losses, diagnostics)

        totals, jvp, (losses, diagnostics) = jax.linearize(sides, params, has_aux=True)

        def gradient_of(side: int) -> list[Array]:
            # A pullback of both sides, given 0 for one, would carry zeros through its networks.
            pull_back = jax.linear_transpose(lambda tangent: jvp(tangent)[side], params)
            return jax.tree.leaves(pull_back(jnp.ones_like(totals[side])))

        task, other = gradient_of(0), gradient_of(1)
        if not (inside := leaves_in_scope(self.scope, params)):
            raise UpslopeError(f"The scope {brief(self.scope)} holds no parameters to fuse over.")
        task_vector, unravel = ravel_pytree({i: task[i] for i in inside})
        other_vector, _ = ravel_pytree({i: other[i] for i in inside})
        fused = unravel(jnp.asarray(fuse(task_vector, other_vector), task_vector.dtype))
        leaves = [fused[i] if i in fused else task[i] + other[i] for i in range(len(task))]
        task_direction, task_norm = unit(task_vector)
        other_direction, other_norm = unit(other_vector)
        metrics = {
            "cosine": jnp.vdot(task_direction, other_direction),
            "task_grad_norm": task_norm,
            "other_grad_norm": other_norm,
        }
        gradient = jax.tree.unflatten(jax.tree.structure(params), leaves)
        return gradient, Report(losses, diagnostics, metrics)

    def _second_losses(self, names: list[str]) -> list[str]:
        """The losses of the second gradient. They go by name, since JAX sorts a dict's keys."""
        second = listed(self.against)
        if self.against is None and "task" in names:
            second = [name for name in names if name != "task"]
        for name in second:
            one_of("loss", name, names)
        if not 0 < len(second) < len(names):
            raise UpslopeError(
                "Fusion needs losses on both sides. Name some, but not all, of these in against=: "
                f"{', '.join(names)}."
            )
        return second


def flat_if_small(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """An optimizer that treats each number alike, run on whichever layout is quicker."""

    def chosen(tree: Any) -> optax.GradientTransformation:
        return optax.flatten(optimizer) if _is_small(tree) else optimizer

    return optax.GradientTransformation(
        lambda params: chosen(params).init(params),
        lambda gradient, state, params=None: chosen(gradient).update(gradient, state, params),
    )


def _is_small(tree: Any) -> bool:
    return sum(map(jnp.size, jax.tree.leaves(tree))) <= _MAX_FLATTENED


def _norm(tree: Any) -> Array:
    arrays = [ravel_pytree(tree)[0]] if _is_small(tree) else jax.tree.leaves(tree)
    norms = [unit(x.ravel())[1] for x in arrays if x.size] or [jnp.zeros((), jnp.float32)]
    return norms[0] if len(norms) == 1 else unit(jnp.stack(norms))[1]


def _is_optax(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)
