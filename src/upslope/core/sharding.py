"""Which arrays are split over devices. On one device, these functions do nothing.

A program is written for the whole batch, and the compiler divides it. So a loss is the mean over
every shard, and its gradient is the true one before any rule clips or fuses it.
"""

from typing import Any

import jax
from jax.sharding import PartitionSpec

AXIS = "upslope_batch"


def shard(tree: Any, axis: int) -> Any:
    """Give each device an equal part of `axis`."""
    return _constrained(tree, PartitionSpec(*[None] * axis, AXIS))


def replicate(tree: Any) -> Any:
    """Give each device a whole copy."""
    return _constrained(tree, PartitionSpec())


def _constrained(tree: Any, spec: PartitionSpec) -> Any:
    if AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, spec) if x.size else x, tree)
