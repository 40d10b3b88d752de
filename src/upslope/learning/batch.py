"""The data that an agent's methods are given: a batch of transitions, or a single step."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import MetricMeans
from upslope.core.leaf import Tree
from upslope.core.spaces import Space
from upslope.nets.encoder import Encoder, EncoderInput, InputNormalizer

BUILT_IN_FIELDS = {"obs", "action", "reward", "terminated", "truncated", "next_obs", "mask"}
BUILT_IN_FIELDS |= {"next_mask", "info", "inputs", "next_input_obs", "weight", "scaled_reward"}
BUILT_IN_FIELDS |= {"discount", "n_step_return", "importance", "is_logged"}


class MissingFieldError(UpslopeError, AttributeError):
    """A batch has no field, or an agent no network, of the name asked for."""


class _Info(dict[str, Array]):
    def __missing__(self, key: str) -> Array:
        raise UpslopeError(
            f"batch.info holds only the keys that are asked for. Give the add-on info=[{key!r}], "
            "or list the key in the agent's info_keys."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """Observations [B, ...] or [T, B, ...], each with the hidden state from just before it."""

    space: Space = field(metadata={"static": True})
    inputs: EncoderInput
    mask: Array
    """The legal actions, as one flat row."""
    memory: Array
    encoded: dict[str, Array] = field(default_factory=dict)
    """The output of each encoder that has already been run."""
    state: dict[str, Any] = field(default_factory=dict)
    """In `act`, the agent's own state, which is reset at the start of each episode."""
    action: Tree = None
    fields: dict[str, Any] = field(default_factory=dict)
    """In a loss, the batch's fields at these rows. They are read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in (fields := vars(self).get("fields", {})):
            raise MissingFieldError(f"The step has no field {name!r}.")
        return fields[name]

    @property
    def obs(self) -> Tree:
        """The raw observations."""
        return _shifted(self.space, self.inputs.obs, 1)

    @property
    def first(self) -> Array:
        """Whether an episode starts here."""
        return self.inputs.first

    def encode(self, encoder: Encoder, statistics: InputNormalizer) -> Array:
        return encoder.step(statistics, self.inputs, encoder.own_memory(self.memory))[0]


class Bootstrap(NamedTuple):
    """The states, up to n steps on, from which the targets of a replayed batch bootstrap."""

    inputs: EncoderInput
    """Those states; or with an RNN, the whole sequence from the start of the burn-in."""
    mask: Array
    memory: Array
    times: Array
    """Where each state is in the sequence, [T, B]."""

    def encode(self, encoder: Encoder, statistics: InputNormalizer) -> Array:
        features = encoder.unroll(statistics, self.inputs, encoder.own_memory(self.memory))[0]
        return jnp.asarray(at_times(features, self.times) if self.memory.shape[-1] else features)


class NextStep(NamedTuple):
    """The true next observation of each row of a batch, which is never a reset."""

    batch: "Batch"

    @property
    def mask(self) -> Array:
        return jnp.asarray(self.batch.next_mask)

    def encode(self, encoder: Encoder, statistics: InputNormalizer) -> Array:
        return self.batch.encode_with_next(encoder, statistics)[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Transitions [T, B, ...], with named fields that are read as attributes.

    In a loss, T is 1 without an RNN. Every batch has `obs`, `action`, `reward`, `terminated`,
    `truncated`, `next_obs`, `mask`, `next_mask`, `info`, `scaled_reward` and `discount`, whatever
    `act` recorded, and whatever `prepare` added.
    """

    space: Space = field(metadata={"static": True})
    fields: dict[str, Any]
    memory: Array
    """The hidden state before the first row, [B, ...]."""
    row_weight: Array | None = None
    """`weight`, or `None` if that is 1 everywhere."""
    key: Any = None
    """In a loss, a fresh random key."""
    bootstrap: Bootstrap | None = None
    initial_state: Any = None
    """In an on-policy `prepare`, the agent's own state before the first row."""
    metrics: MetricMeans = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("fields", {})
        if name not in fields:
            known = sorted({*fields, "obs", "next_obs", "weight"} - {"inputs", "next_input_obs"})
            raise MissingFieldError(f"The batch has no field {name!r}. It has: {', '.join(known)}.")
        return fields[name]

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def add(self, **fields: Any) -> "Batch":
        """A copy with more fields, or with other values for some, `obs` and `weight` included."""
        weight = fields.pop("weight", self.row_weight)
        if "obs" in fields:
            fields["inputs"] = self.inputs._replace(obs=_shifted(self.space, fields.pop("obs"), -1))
        if self.bootstrap is not None and fields.keys() & {"next_obs", "next_mask"}:
            raise UpslopeError(
                "The next_obs and next_mask of a replayed batch cannot be replaced, since "
                "batch.next, which is up to return_steps on, would not follow them."
            )
        if "next_obs" in fields:
            fields["next_input_obs"] = _shifted(self.space, fields.pop("next_obs"), -1)
        for name in (x for x in fields if hasattr(Batch, x) or x in vars(self)):
            raise UpslopeError(f"Batch.{name} is built in. Give your field another name.")
        weight = None if weight is None else jnp.asarray(weight, jnp.float32)
        return self.replace(fields={**self.fields, **fields}, row_weight=weight)

    def with_metrics(self, metrics: Mapping[str, Any]) -> "Batch":
        """A copy that reports these metrics, each as its mean, when `prepare` returns it."""
        return self.replace(metrics={**self.metrics, **metrics})

    def replace(self, **attributes: Any) -> "Batch":
        return dataclasses.replace(self, **attributes)

    @property
    def shape(self) -> tuple[int, ...]:
        """T and B."""
        return tuple(self.reward.shape)

    @property
    def obs(self) -> Tree:
        """The raw observations."""
        return _shifted(self.space, self.inputs.obs, 1)

    @property
    def next_obs(self) -> Tree:
        """Their true successors, never a reset."""
        return _shifted(self.space, self.next_input_obs, 1)

    @property
    def info(self) -> Mapping[str, Array]:
        """The entries of each step's `info` that were asked for."""
        return _Info(self.fields["info"])

    @property
    def ended(self) -> Array:
        """Whether the episode terminated or was truncated at each row."""
        return jnp.asarray(self.terminated | self.truncated)

    @property
    def weight(self) -> Array:
        """0 for a row that only pads the batch or is to be ignored, and 1 for the rest."""
        return jnp.ones(self.shape, jnp.float32) if self.row_weight is None else self.row_weight

    @property
    def valid(self) -> Array | None:
        """The rows that count, for the `where` of a mean. `None` is all of them."""
        return None if self.row_weight is None else self.row_weight > 0

    @property
    def next(self) -> Bootstrap | NextStep:
        """The states that `discount` applies to: one step on, or with replay `return_steps`."""
        return NextStep(self) if self.bootstrap is None else self.bootstrap

    @property
    def next_step(self) -> NextStep:
        """The states one step on, whatever `return_steps` is."""
        return NextStep(self)

    def encode(self, encoder: Encoder, statistics: InputNormalizer) -> Array:
        return encoder.unroll(statistics, self.inputs, encoder.own_memory(self.memory))[0]

    def encode_with_next(
        self, encoder: Encoder, statistics: InputNormalizer
    ) -> tuple[Array, Array]:
        """The features of each row and of its next observation, from one unroll."""
        features, memory = encoder.unroll(statistics, self.inputs, encoder.own_memory(self.memory))
        return features, encoder.step(statistics, self.next_inputs(encoder), memory)[0]

    def next_inputs(self, encoder: Encoder) -> EncoderInput:
        return encoder.next_inputs(self.inputs, self.action, self.reward, self.next_input_obs)

    def map_columns(self, function: Callable[[Any, int], Any]) -> "Batch":
        """Apply `function(tree, axis)` to every part that has an axis of size B."""
        fields, weight = function((self.fields, self.row_weight), 1)
        return Batch(self.space, fields, function(self.memory, 0), weight, self.key)

    def table(self, values: Mapping[str, Any]) -> Array:
        """Quantities with one value per row, or one for all rows, as [quantity, T, B]."""
        for name, x in values.items():
            if jnp.shape(x) not in ((), self.shape):
                raise UpslopeError(
                    f"{name!r} has shape {jnp.shape(x)}. A loss or a metric must be a scalar, or "
                    f"have one value per row, {self.shape}: sum or average its other axes."
                )
        rows = [jnp.broadcast_to(x, self.shape) for x in values.values()]
        return jnp.array(rows, jnp.float32).reshape(len(values), *self.shape)

    def means(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """The weighted mean of each quantity, all in one product."""
        totals = jnp.tensordot(self.table(values), self.weight, precision="highest")
        return dict(zip(values, totals / jnp.maximum(self.weight.sum(), 1), strict=True))


Rows = Batch | Step | Bootstrap | NextStep
"""Whatever networks can be evaluated on."""


def at_times(tree: Any, times: Array) -> Any:
    """From sequences [S, B, ...], the rows at `times` [T, B]."""

    def take(x: Array) -> Array:
        return jnp.take_along_axis(x, times.reshape(times.shape + (1,) * (x.ndim - 2)), 0, "clip")

    return jax.tree.map(take, tree)


def transition_fields(inputs: EncoderInput, mask: Any, action: Tree, result: Any) -> dict[str, Any]:
    """The fields that come from the environment. `result` has those of a `StepResult`."""
    return {
        "inputs": inputs,
        "mask": mask,
        "action": action,
        "reward": result.reward,
        "terminated": result.terminated,
        "truncated": result.truncated,
        "next_input_obs": result.next_obs,
        "next_mask": result.next_mask,
        "info": result.info or {},
    }


def _shifted(space: Space, obs: Tree, sign: int) -> Tree:
    return space.map(lambda leaf, x: leaf.shifted(x, sign), obs)
