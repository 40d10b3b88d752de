"""Pruning as a rule: it trains dense weights, kept in its state, and returns masked ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError, one_of
from upslope.rules.descent import as_rule
from upslope.rules.rule import Objective, Report, Rule, require_objective, require_range
from upslope.rules.scope import Scope, leaves_in_scope, path_name
from upslope.rules.surgery import Cut, Surgery
from upslope.rules.trust_regions import TrustRegion

Cuts = dict[str, Cut]
"""Each layer's pruning state, by the name of its weights."""


def pruned(
    rule: Any,
    *,
    sparsity: float | None = None,
    threshold: float | None = None,
    deviations: float | None = None,
    splice: bool = True,
    allocation: Literal["erk", "uniform"] = "erk",
    start_updates: int = 0,
    ramp_updates: int = 1_000,
    stop_updates: int = 8_000,
    period_updates: int = 50,
    refresh_decay: float = 1e-3,
    refresh_power: float = 1.0,
    scope: Scope = None,
) -> "Pruned":
    """Prune the arrays of two or more axes while `rule` trains them. Give one of the first three.

    Args:
        rule: Any rule but a trust region, or an optax transformation.
        sparsity: The final share of those weights to mask.
        threshold: Mask weights and biases of up to 0.9 times this size, and splice above 1.1 times.
        deviations: Set each layer's threshold this many standard deviations above the mean
            magnitude of its weights when pruning starts.
        splice: Let masked weights go on learning, and come back. With `sparsity`, `False` is
            gradual magnitude pruning.
        allocation: With `sparsity`, "erk" spares small layers and "uniform" treats all alike.
        start_updates: Steps before the first mask.
        ramp_updates: With `sparsity`, the steps from then until it is reached, along a cubic.
        stop_updates: The step after which masks never change.
        period_updates: With `sparsity`, the most steps between refreshes of the masks.
        refresh_decay: A layer's mask is refreshed at its i-th step with probability
            (1 + refresh_decay * i) ** -refresh_power. Gradual pruning has only its period.
        refresh_power: See `refresh_decay`.
        scope: The parameters to prune: keys of the parameter dict, or a function from the
            parameters to a tree of flags. `None` is all of them.
    """
    require_one_mode(sparsity, threshold, deviations)
    require_range("sparsity", sparsity or 0, lambda x: 0 <= x < 1, "from 0 to below 1")
    require_range("deviations", deviations or 0, lambda x: abs(x) < float("inf"), "finite")
    sizes = {"threshold": threshold, "refresh_decay": refresh_decay, "refresh_power": refresh_power}
    for name, size in sizes.items():
        require_range(name, size or 0, lambda x: x >= 0, "at least 0")
    times = {"start": start_updates, "ramp": ramp_updates, "stop": stop_updates}
    for name, count in times.items():
        require_range(f"{name}_updates", count, _is_count, "a whole number from 0 to 2**31")
    require_range("period_updates", period_updates, lambda x: _is_count(x) and x > 0, "1, 2, 3...")
    if start_updates + (1 if sparsity is None else ramp_updates) > stop_updates:
        raise UpslopeError(
            f"Masks would stop changing at stop_updates={stop_updates:,}, before pruning is "
            "complete. Raise it, or lower start_updates or ramp_updates."
        )
    surgery = Surgery(
        sparsity=sparsity,
        threshold=threshold,
        deviations=deviations,
        splice=bool(splice),
        allocation=one_of("allocation", allocation, ("erk", "uniform")),
        period=period_updates,
        refresh_decay=refresh_decay,
        refresh_power=refresh_power,
        **times,
    )
    return Pruned(as_rule(rule), surgery, scope)


def require_one_mode(sparsity: Any, threshold: Any, deviations: Any) -> None:
    """Raise unless exactly one way to choose the masked weights is given."""
    modes = {"sparsity": sparsity, "threshold": threshold, "deviations": deviations}
    if len(given := [name for name, value in modes.items() if value is not None]) != 1:
        found = f" It has {' and '.join(given)}: set {given[0]}=none." if given else ""
        raise UpslopeError(
            "Pruning needs exactly one of sparsity, threshold and deviations, as in "
            f"sparsity=0.9.{found}"
        )


class PrunedState(NamedTuple):
    """The inner rule's state, and the masks."""

    inner: Any
    cuts: Cuts
    updates: Array


@dataclass(frozen=True)
class Pruned:
    """What `pruned` returns."""

    rule: Rule
    surgery: Surgery
    scope: Scope = None

    def __post_init__(self) -> None:
        if isinstance(self.rule, Pruned):
            raise UpslopeError("This rule is already pruned. Prune it in one place only.")
        if isinstance(self.rule, TrustRegion):
            raise UpslopeError(
                "A trust region cannot be pruned: a change of mask would move the policy past its "
                "bound. Prune what another rule trains (on TRPO, groups='critic'), or change it."
            )

    @property
    def fuse(self) -> Any:
        """The inner rule's fusion, if it has one."""
        return getattr(self.rule, "fuse", None)

    def init(self, params: Any) -> PrunedState:
        """Masks of all ones."""
        if not (cuts := first_cuts(self.surgery, params, self.scope)):
            raise UpslopeError("There is nothing to prune: no parameter has two or more axes.")
        return PrunedState(self.rule.init(params), cuts, jnp.int32(0))

    def step(
        self, objective: Objective, params: Any, state: PrunedState, key: Array | None = None
    ) -> tuple[Any, PrunedState, Report]:
        """One step of the inner rule, and then any refresh of the masks that is due."""
        updates = state.updates + (state.updates < 2**31 - 1)
        params, (inner, cuts), report = self.step_at(
            updates, objective, params, (state.inner, state.cuts), key
        )
        return params, PrunedState(inner, cuts, updates), report

    def step_at(
        self, time: Array, objective: Objective, params: Any, state: tuple[Any, Cuts], key: Any
    ) -> tuple[Any, tuple[Any, Cuts], Report]:
        """A step at the caller's `time`. The masks of layers outside `params` pass through."""
        require_objective(objective)
        (inner, cuts), names = state, by_name(params)
        own = {name: cut for name, cut in cuts.items() if name in names}

        def used(dense: Any) -> Any:
            """The masked weights. For splicing, their gradient goes to every dense one."""
            if not self.surgery.splice:
                return masked(dense, own)
            constant = jax.lax.stop_gradient
            return _changed(dense, own, lambda x, kept, _: x - constant(jnp.where(kept, 0, x)))

        before = _changed(params, own, lambda x, kept, dense: jnp.where(kept, x, dense))
        divergence = objective.divergence
        through_masks = Objective(
            lambda dense: objective.losses(used(dense)),
            divergence and (lambda dense: divergence(used(dense))),
        )
        dense, inner, report = self.rule.step(through_masks, before, inner, key)
        old, new = by_name(before), by_name(dense)
        for index, (name, cut) in enumerate(own.items()):
            parts = _parts(name, cut)
            own[name] = self.surgery.refreshed(
                cut._replace(dense=[new[x] for x in parts]),
                [old[x] for x in parts],
                time,
                _layer_key(key, cut, index),
            )
        report = report._replace(metrics={**report.metrics, **_metrics(own)})
        return masked(dense, own), (inner, {**cuts, **own}), report


def first_cuts(surgery: Surgery, params: Any, scope: Scope = None) -> Cuts:
    """Masks of all ones, for the layers in scope."""
    arrays = by_name(params)
    names = list(arrays)
    inside = [names[i] for i in leaves_in_scope(scope, params)]
    layers = {name: [arrays[name]] for name in inside if jnp.ndim(arrays[name]) > 1}
    biases = [_bias_of(name) if _bias_of(name) != name else "" for name in layers]
    for name, bias in zip(list(layers), biases, strict=True):
        if surgery.sparsity is None and bias in inside and biases.count(bias) == 1:
            layers[name].append(arrays[bias])
    # A convolution's bias may have several axes, and is then no layer of its own.
    taken = {bias for parts, bias in zip(layers.values(), biases, strict=True) if parts[1:]}
    return surgery.init({name: parts for name, parts in layers.items() if name not in taken})


def masked_names(state: Any) -> list[str]:
    """The names of the arrays that have a mask anywhere in a state."""
    found = jax.tree.leaves_with_path(state, lambda node: isinstance(node, Cut))
    cuts = {path[-1].key: cut for path, cut in found if isinstance(cut, Cut)}
    return [part for name, cut in cuts.items() for part in _parts(name, cut)]


def masked(params: Any, cuts: Cuts) -> Any:
    """The parameters, or a copy of some of them, with zeros where the masks are."""
    return _changed(params, cuts, lambda x, kept, _: jnp.where(kept, x, 0))


def by_name(params: Any) -> dict[str, Any]:
    """Each array, under its place in the pytree."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}


def _bias_of(weights: str) -> str:
    """The array called "bias" beside these weights."""
    return weights[: 1 + max(weights.rfind("/"), weights.rfind("."))] + "bias"


def _parts(name: str, cut: Cut) -> list[str]:
    return [name, _bias_of(name)][: len(cut.kept)]


def _changed(params: Any, cuts: Cuts, change: Callable[[Array, Array, Array], Array]) -> Any:
    """The parameters, with `change(array, its mask, its dense copy)` for those that have a mask."""
    states = {
        part: state
        for name, cut in cuts.items()
        for part, *state in zip(_parts(name, cut), cut.kept, cut.dense, strict=True)
    }
    return jax.tree.map_with_path(
        lambda path, x: change(x, *states[path_name(path)]) if path_name(path) in states else x,
        params,
    )


def _layer_key(key: Array | None, cut: Cut, index: int) -> Array:
    """A layer's key. With the step count in it, refreshes vary under no key or a fixed one."""
    key = jax.random.key(0) if key is None else key
    return jax.random.fold_in(jax.random.fold_in(key, cut.steps), index)


def _metrics(cuts: Mapping[str, Cut]) -> dict[str, Array]:
    arrays = [kept for cut in cuts.values() for kept in cut.kept]
    size = float(max(1, sum(x.size for x in arrays)))
    return {
        "sparsity": jnp.array([cut.masked for cut in cuts.values()], jnp.float32).sum() / size,
        "splices": jnp.array([cut.splices for cut in cuts.values()], jnp.float32).sum(),
        "masked_arrays": jnp.float32(len(arrays)),
    }


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**31
