"""Policies, checkpoints and learners of format 1, as format 2 holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from upslope.core.counter import Counter
from upslope.io.saved_names import named_arrays
from upslope.maths.normalizer import LINEAR_RANGE, Normalizer
from upslope.maths.reward_range import RECURRENCES, RewardRange
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.encoder import InputNormalizer
from upslope.nets.preprocessing import InputStatistics, Seen
from upslope.runners.collect_scan import EnvState


class _InMemory(NamedTuple):
    array: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def whole(self) -> Any:
        return self.array


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 read an observation with four axes as a vector, and its weights still need that."""
    for node in header["spaces"]["observation"]:
        if len(node.get("shape", ())) == 4:
            node["flat"] = True
    return header


def upgraded_arrays(arrays: Mapping[str, Any], template: Any) -> dict[str, Any]:
    """The arrays, with new ones for the parts of `template` that have changed."""
    arrays = dict(arrays)
    for name, part in named_arrays(
        template, "", lambda x: isinstance(x, InputNormalizer | EnvState)
    ).items():
        if isinstance(part, EnvState):
            made = {f"{name}/returns_error": np.zeros(part.returns.shape, np.float32)}
        elif isinstance(part, InputNormalizer):
            old = [key for key in arrays if key.startswith(f"{name}/")]
            values = {key.removeprefix(f"{name}/"): arrays.pop(key).whole() for key in old}
            made = named_arrays(jax.device_get(_statistics(values, part)), f"{name}/")
        else:
            continue
        arrays |= {key: _InMemory(x, x.shape, x.dtype) for key, x in made.items()}
    return arrays


def _statistics(old: Mapping[str, Any], like: InputNormalizer) -> InputNormalizer:
    """Choices count as having varied, and rewards as having recurred."""
    if np.ndim(old["rewards/mean"]):  # IMPALA keeps a stack of them.
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), like)
        stacked: InputNormalizer = jax.vmap(lambda values: _statistics(values, one))(old)
        return stacked
    samples = Counter(old["rewards/samples/high"], old["rewards/samples/low"])
    rewards = RunningMeanStd(samples, old["rewards/mean"], old["rewards/variance"])
    boxes = [_normalizer(old, f"observations/{i}") for i in range(len(like.observations.boxes))]
    choices = [
        Seen(jnp.zeros(x.low.shape, jnp.int32), jnp.ones(x.low.shape, jnp.int32))
        for x in like.observations.choices
    ]
    reach = jnp.hypot(rewards.mean, jnp.sqrt(rewards.variance))
    largest = jnp.full(RECURRENCES, reach * ~rewards.is_empty, jnp.float32)
    last_reward = like.last_reward and _normalizer(old, "rewards")
    return InputNormalizer(
        InputStatistics(boxes, choices), last_reward, rewards, RewardRange(largest)
    )


def _normalizer(old: Mapping[str, Any], name: str) -> Normalizer:
    """Until training goes on, it has the scale and the limit that the weights were trained with."""
    mean, std = old[f"{name}/mean"], jnp.sqrt(old[f"{name}/variance"])
    scale = jnp.maximum(std, 1e-6 * abs(mean) + 1e-10)
    limit = jnp.where(std > 0, jnp.float32(LINEAR_RANGE), 0)
    return Normalizer.of_moments(mean, jnp.where(std > 0, scale, 0))._replace(
        mean=mean, scale=scale, limit=limit
    )
