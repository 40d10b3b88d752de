"""Named numbers in one array. Each array that leaves a loop or a program has a cost of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NamedArray:
    """An array whose labels are known once the program is traced."""

    labels: tuple[Any, ...] = field(metadata={"static": True})
    values: Any

    @classmethod
    def of(cls, named: Mapping[Any, Any]) -> "NamedArray":
        """Values of one shape, stacked in float32."""
        return cls(tuple(named), jnp.array(list(named.values()), jnp.float32))

    def as_dict(self) -> dict[Any, Any]:
        """The inverse of `of`."""
        return dict(zip(self.labels, self.values, strict=True))
