"""Advantages and value targets for a `ValueHead` called "critic", whose output PopArt scales."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.learning.batch import Batch, Step
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, ReturnNormalizer
from upslope.maths import returns
from upslope.nets.critics import ValueHead

_EXPLAINED = "value/explained_variance"
_LEAST_WEIGHT = 0.05
"""The least weight of a rollout in the statistics of the returns, which grow with the policy."""
_LEAST_ADVANTAGE_STD = 0.25
"""In standard deviations of the returns. Once a task is solved, advantages are only the critic's
error, and a policy that follows them at full size loses the task."""
_HALF_TRUST_ROWS = 256
"""The rollout size at which half of the critic's mean error is corrected."""
_LEAST_SLOPE = 1e-4
"""Below this, advantages hardly depend on the critic's mean: gamma is 1 and nothing terminated."""


def evaluate_rollout(net: Net, batch: Batch) -> Batch:
    """Adds `raw_value` and `raw_next_value`, in the rewards' units, and `current_log_prob`."""

    def evaluate(net: Net, step: Step, next_step: Step) -> tuple[Array, Array, Array]:
        return net.policy(step).log_prob(step.action), net.value(step), net.value(next_step)

    log_prob, value, next_value = net.scan(evaluate, batch)
    return batch.add(
        raw_value=net.unscale_value(value),
        raw_next_value=net.unscale_value(next_value),
        current_log_prob=log_prob,
        log_prob=batch.fields.get("log_prob", log_prob),
    )


def value_targets(
    net: Net,
    batch: Batch,
    estimator: Callable[[Array], Any],
    *,
    normalize_advantages: bool = False,
    advantage_weights: Array | float = 1.0,
) -> tuple[Net, Batch]:
    """Adds `advantage`, and `value` and `value_target` in the units of the critic's output.

    With `scale_rewards`, the critic is rescaled to the returns by PopArt (van Hasselt et al. 2016).
    An advantage or a value target that came with a `Trajectory` is kept. With a
    `CostLimit`, each cost's advantage is taken off, times its multiplier.

    Args:
        net: Networks with a `ValueHead` called "critic".
        batch: A whole rollout.
        estimator: A linear map from TD errors [T, B] to advantages, such as GAE. It may instead
            give a pair: each value target less its value, and the advantages.
        normalize_advantages: Standardize the advantages over the rollout.
        advantage_weights: Factors on the advantages, applied after that.
    """
    critic = net.networks.groups.get("critic")
    if not (isinstance(critic, ValueHead) and isinstance(net.normalizer, ReturnNormalizer)):
        raise UpslopeError("value_targets needs an OnPolicy agent with critic=ValueHead(...).")
    if _EXPLAINED in batch.metrics:
        raise UpslopeError(
            "value_targets has already run on this batch. Call it in place of super().prepare."
        )

    def estimate(errors: Array) -> Any:
        result = estimator(errors)
        return result if isinstance(result, tuple) else (result, result)

    batch = batch if "raw_value" in batch else evaluate_rollout(net, batch)
    values, is_new = batch.raw_value, net.normalizer.returns.is_empty
    errors = returns.td_errors(batch.scaled_reward, batch.discount, values, batch.raw_next_value)
    (gaps, advantages), mean = estimate(errors), jnp.float32(0)
    if net.agent.scale_rewards:
        # A new critic starts at the constant that fits best. Bootstrapping up to a large one
        # would take hundreds of rollouts, whose advantages would show little but that climb.
        slopes, advantage_slopes = estimate(1 - batch.discount)  # Per unit of that constant.
        mean = jnp.where(is_new & (slopes.mean() > _LEAST_SLOPE), gaps.mean() / slopes.mean(), 0)
        gaps, advantages = gaps - mean * slopes, advantages - mean * advantage_slopes
    targets = batch.fields.get("value_target", gaps + values + mean)
    if net.agent.scale_rewards:
        rescale = jax.tree_util.Partial(_rescale, values, targets, batch.valid, is_new)
        model, values = rescale(net.model, 1.0)
        net = dataclasses.replace(net.with_model(model), rescale=rescale)
    for key, cost in batch.fields.get("costs", {}).items():
        cost_gaps, cost_advantages = estimate(cost["errors"])
        advantages -= cost["multiplier"] * cost_advantages
        earlier = batch.fields.get("cost_targets", {})
        batch = batch.add(cost_targets={**earlier, key: cost["value"] + cost_gaps})
    statistics = net.normalizer.returns
    advantages /= statistics.scale
    if normalize_advantages:
        least_std = _LEAST_ADVANTAGE_STD if net.agent.scale_rewards else 0.0
        advantages = returns.standardize(advantages, batch.valid, least_std)
    batch = batch.add(
        advantage=batch.fields.get("advantage", advantage_weights * advantages),
        value=statistics.normalize(values),
        value_target=statistics.normalize(targets),
    )
    explained = returns.explained_variance(batch.value, batch.value_target)
    return net, batch.with_metrics({_EXPLAINED: explained})


def _rescale(
    values: Array, targets: Array, valid: Array | None, was_new: Array, model: Model, share: float
) -> tuple[Model, Array]:
    """The model with the targets in its statistics, and its raw values afterwards.

    The rows are a `share` of an iteration's, and their values may be those of an older critic.
    """
    params, normalizer = model
    old, new = normalizer.returns, normalizer.returns.including(targets, share * _LEAST_WEIGHT)
    # A solved task's returns are all alike. A scale that followed them down would inflate the
    # output weights, and with them the critic's gradient at any layer that the actor shares.
    kept = old.samples.as_float() / new.samples.as_float()
    new = new._replace(variance=jnp.maximum(new.variance, kept * old.variance))
    # Gradient steps move values by fractions of their standard deviation, too slowly to follow a
    # large common mean. So the mean error is corrected directly, and a new critic's only once.
    trust = jnp.where(was_new, 0, targets.size / (targets.size / share + _HALF_TRUST_ROWS))
    shift = jnp.where(old.is_empty, 1, trust) * (targets - values).mean(where=valid)
    ratio = old.scale / new.scale

    def rescaled(groups: Params) -> Params:
        output = groups["critic"]["output"]
        bias = output["bias"] * ratio + new.normalize(old.mean + shift)
        output = {"weight": output["weight"] * ratio, "bias": bias}
        return {**groups, "critic": {**groups["critic"], "output": output}}

    params = rescaled(params)
    params |= {"target": rescaled(params["target"])} if "critic" in params.get("target", ()) else {}
    return Model(params, normalizer._replace(returns=new)), values + shift
