"""A phase: which parameters learn, from which named losses, by which rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Metrics, Params
from upslope.rules.descent import Descent
from upslope.rules.rule import Losses, Objective, Rule
from upslope.rules.trust_regions import TrustRegion


class Batch(NamedTuple):
    """Windows of consecutive transitions. Without memory a window is one row long."""

    rows: Any
    """Whatever the algorithm prepared, [T, B, ...]."""
    memory: Array
    """The recurrent state before each window, [B, ...]."""
    weight: Array | None = None
    """[T, B]: 0 for padding or a row to be ignored, and 1 for the rest. `None` is all ones."""
    key: Any = None
    """For a loss that draws noise."""

    @property
    def shape(self) -> tuple[int, ...]:
        """T and B."""
        return tuple(jax.tree.leaves(self.rows)[0].shape[:2])

    @property
    def weights(self) -> Array:
        """`weight`, with no `None`."""
        return jnp.ones(self.shape, jnp.float32) if self.weight is None else self.weight

    def table(self, items: dict[str, Array]) -> Array:
        """Quantities that have one value per row, or one for all rows, as [quantity, T, B]."""
        rows = [jnp.broadcast_to(x, self.shape) for x in items.values()]
        return jnp.array(rows, jnp.float32).reshape(len(items), *self.shape)

    def means(self, items: dict[str, Array]) -> dict[str, Array]:
        """The mean over real rows of each quantity, all in one product."""
        totals = jnp.tensordot(self.table(items), self.weights, precision="highest")
        return dict(zip(items, totals / jnp.maximum(self.weights.sum(), 1), strict=True))


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One way in which an algorithm changes its parameters."""

    name: str
    groups: tuple[str, ...]
    """The parameter groups it trains."""
    losses: Callable[[Params, Batch], tuple[Losses, Metrics]]
    """Named losses and diagnostics, each with one value per row."""
    rule: Rule
    policy: Callable[[Params, Batch], Any] | None = None
    """The distribution whose movement a trust region bounds, if the phase moves one."""
    when: Array | None = None
    """A flag that the phase runs only while true."""
    frames: Callable[[Params, Batch], dict[str, tuple[Array, Array]]] | None = None
    """If it trains a decoder: by name, real pictures [T, B, H, W, C] and the predicted ones."""

    # For the replay feed.
    period: int = 1
    """It runs at one update in so many."""
    after: Callable[[Params, Array], Params] | None = None
    """What follows its step, such as moving a target. It is given the number of the update."""

    # For the epoch feed.
    epochs: int = 1
    minibatch_size: int | None = None
    """`None` is the whole rollout."""
    subsample: int = 1
    """Each epoch uses one window in so many."""
    workers: int = 1
    """Above 1, the minibatches are so many workers' shares of the copies, in turn."""
    recalls: bool = False
    """Whether its batches come from a replay that is kept beside the rollouts."""
    sums_over_time: bool = False
    """Whether losses are sums over a rollout's steps, and means only over its copies."""
    after_epochs: Callable[[Params, Metrics], Params] | None = None
    """What follows its last step on a rollout. It is given the means of the metrics."""

    @property
    def fuses(self) -> bool:
        """Whether its rule takes the losses' gradients apart."""
        return bool(getattr(self.rule, "fuse", None))

    def for_rollout(self, steps: int) -> "Phase":
        """With losses whose mean over the rows of such a rollout is what the rule should see."""

        def scaled(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            losses, diagnostics = self.losses(params, batch)
            return {name: steps * items for name, items in losses.items()}, diagnostics

        return replace(self, losses=scaled) if self.sums_over_time else self

    def init(self, params: Params) -> Any:
        """The rule's state."""
        return self.rule.init(self.trained(params))

    def objective(self, params: Params, batch: Batch) -> Objective:
        """The mean losses on a batch, as functions of the groups that it trains."""

        def means(trained: Params) -> tuple[Losses, Metrics]:
            losses, diagnostics = self.losses({**params, **trained}, batch)
            if self.fuses:  # One product would tie their gradients together.
                losses = {name: batch.means({name: x})[name] for name, x in losses.items()}
                return losses, batch.means(diagnostics)
            return batch.means(losses), batch.means(diagnostics)

        def divergence(trained: Params) -> Array:
            assert self.policy
            old, new = self.policy(params, batch), self.policy({**params, **trained}, batch)
            return batch.means({"kl": old.kl(new)})["kl"]

        return Objective(means, divergence if self.policy else None)

    def step(
        self, params: Params, rule_state: Any, batch: Batch, key: Array
    ) -> tuple[Params, Any, Metrics]:
        """Apply the rule once."""
        trained, rule_state, report = self.rule.step(
            self.objective(params, batch), self.trained(params), rule_state, key
        )
        metrics = {
            **{f"loss/{name}": value for name, value in report.losses.items()},
            **report.diagnostics,
            **{f"{self.name}/{name}": value for name, value in report.metrics.items()},
        }
        return {**params, **trained}, rule_state, metrics

    def trained(self, params: Params) -> Params:
        """Its own groups."""
        return {group: params[group] for group in self.groups}


def by_slopes_alone(phase: Phase) -> Phase:
    """For a stale gradient, whose losses have one value everywhere: a rule may not search them."""

    def refuse(*_: Any) -> NoReturn:
        raise UpslopeError(
            "A trust region or a line search needs the losses themselves, and gradient workers "
            "send only their slopes. Use another rule, or one worker and no Ray."
        )

    if isinstance(rule := phase.rule, TrustRegion):
        refuse()
    if not isinstance(rule, Descent):
        return phase
    inner = optax.with_extra_args_support(rule.optimizer)
    optimizer = optax.GradientTransformationExtraArgs(
        inner.init, lambda *given, **extra: inner.update(*given, **{**extra, "value_fn": refuse})
    )
    return replace(phase, rule=replace(rule, optimizer=optimizer))


def only_if(due: Array | None, step: Callable[[Any], Any], carry: Any) -> Any:
    """The carry and the report of a step, or if it is not due, the same carry and zeros.

    A step that is skipped changes nothing, so its optimizer's clock stands still too.
    """
    if due is None:
        return step(carry)
    jitted = jax.jit(step)
    zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(carry)[1])
    return jax.lax.cond(due, jitted, lambda carry: (carry, zeros), carry)


def refuse_repeats(names: list[str]) -> None:
    """Losses and metrics are told apart by name alone."""
    for name in names:
        if names.count(name) > 1:
            raise UpslopeError(f"The name {name!r} is used twice. Give your loss another.")
