"""Metrics of how much each option is used."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from upslope.agent import Batch, Mean


def usage_metrics(batch: Batch, termination: Array, count: int) -> dict[str, Any]:
    """Each option's share of a rollout, its mean `termination` probability, and its length."""
    last_option, last_age = (
        jnp.concatenate([batch.initial_state["option"][name][None], batch.fields[name][:-1]])
        for name in ("option", "age")
    )
    options, ended = jnp.arange(count)[:, None, None], (batch.age == 1) & (last_age > 0)
    runs, ends = batch.option[None] == options, ended[None] & (last_option[None] == options)
    sums = jnp.stack([runs, runs * termination[None], ends, ends * last_age[None]]).sum(axis=(2, 3))
    names = ["options", *(f"option_{i}" for i in range(count))]
    metrics: dict[str, Any] = {}
    for name, (steps, stops, uses, ages) in zip(names, [sums.sum(1), *sums.T], strict=True):
        metrics[f"{name}/usage"] = steps / termination.size
        metrics[f"{name}/termination_rate"] = Mean(stops / jnp.maximum(steps, 1), steps)
        metrics[f"{name}/length"] = Mean(ages / jnp.maximum(uses, 1), uses)
    return metrics
