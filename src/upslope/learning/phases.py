"""A phase: which parameters learn, from which named losses, by which rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Metrics, Params
from upslope.rules.rule import Losses, Objective, Rule


class Batch(NamedTuple):
    """Windows of consecutive transitions. Without memory a window is one row long."""

    rows: Any
    """Whatever the algorithm prepared, [T, B, ...]."""
    memory: Array
    """The recurrent state before each window, [B, ...]."""
    weight: Array | None = None
    """[T, B]: 0 for padding and 1 for the rest. `None` when nothing is padding."""

    def means(self, items: dict[str, Array]) -> dict[str, Array]:
        """The mean over real rows of each quantity [T, B], all in one product."""
        shape = jax.tree.leaves(self.rows)[0].shape[:2]
        weight = jnp.ones(shape, jnp.float32) if self.weight is None else self.weight
        table = jnp.array([jnp.broadcast_to(x, shape).ravel() for x in items.values()], jnp.float32)
        means = jnp.matmul(table.reshape(-1, weight.size), weight.ravel(), precision="highest")
        return dict(zip(items, means / weight.sum(), strict=True))


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One way in which an algorithm changes its parameters."""

    name: str
    groups: tuple[str, ...]
    """The parameter groups it trains."""
    losses: Callable[[Params, Batch], tuple[Losses, Metrics]]
    """Named losses and diagnostics, each with one value per row."""
    rule: Rule
    epochs: int
    minibatch_size: int

    def init(self, params: Params) -> Any:
        """The rule's state."""
        return self.rule.init(self._trained(params))

    def step(
        self, params: Params, rule_state: Any, batch: Batch, key: Array
    ) -> tuple[Params, Any, Metrics]:
        """Apply the rule once."""

        def means(trained: Params) -> tuple[Losses, Metrics]:
            losses, diagnostics = self.losses({**params, **trained}, batch)
            return batch.means(losses), batch.means(diagnostics)

        trained, rule_state, report = self.rule.step(
            Objective(means), self._trained(params), rule_state, key
        )
        metrics = {
            **{f"loss/{name}": value for name, value in report.losses.items()},
            **report.diagnostics,
            **{f"{self.name}/{name}": value for name, value in report.metrics.items()},
        }
        return {**params, **trained}, rule_state, metrics

    def _trained(self, params: Params) -> Params:
        return {group: params[group] for group in self.groups}
