"""The features of an agent that auxiliary losses shape."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from upslope.core.interfaces import Params
from upslope.core.spaces import Tree
from upslope.core.transitions import StepResult
from upslope.nets.encoder import Encoder, EncoderInput, InputNormalizer
from upslope.nets.layers import Layers


class Part(NamedTuple):
    """Some weights, and the phase that trains them."""

    phase: str
    paths: tuple[tuple[str, ...], ...]
    """Where they are among the parameters. All start with the same group."""

    @property
    def group(self) -> str:
        """The parameter group that holds them."""
        return self.paths[0][0]

    def flags(self, params: Params) -> Any:
        """For each array in `params`, whether it is one of them."""

        def is_inside(path: tuple[Any, ...], _: Array) -> bool:
            keys = tuple(getattr(key, "key", None) for key in path)
            return any(keys[: len(start)] == start for start in self.paths)

        return jax.tree.map_with_path(is_inside, params)


@dataclass(frozen=True, kw_only=True)
class Representation:
    """The encoder's output. If the encoder has no weights, that of a head's hidden layers."""

    encoder: Encoder
    layers: Layers
    in_encoder: Part
    in_head: Part
    value_losses: tuple[str, ...]
    """The names of the agent's own."""
    statistics: Callable[[Any], InputNormalizer]
    """From the algorithm's statistics to those that the encoder learns with."""

    @property
    def part(self) -> Part:
        """The weights that make the features."""
        return self.in_encoder if self.encoder.has_weights else self.in_head

    @property
    def size(self) -> int:
        """The number of features."""
        return self.encoder.size if self.encoder.has_weights else self.layers.size

    def read(
        self,
        params: Params,
        statistics: InputNormalizer,
        senses: EncoderInput,
        action: Tree,
        step_result: StepResult,
        memory: Array,
    ) -> tuple[Array, Array]:
        """The features [T, B, size] of each row, and of its true successor."""
        encoder = params[self.in_encoder.group], statistics
        start = memory.shape[-1] - self.encoder.memory_size  # A critic's own memory comes last.
        now, after = self.encoder.unroll(*encoder, senses, memory[..., start:])
        following = self.encoder.successor(senses, action, step_result)
        later = self.encoder.step(*encoder, following, after)[0]
        if self.encoder.has_weights:
            return now, later
        stacks = [functools.reduce(operator.getitem, path, params) for path in self.in_head.paths]
        layers: list[Any] = [layer for stack in stacks for layer in stack]
        return self.layers(layers, now), self.layers(layers, later)
