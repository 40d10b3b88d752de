"""The features of an agent that auxiliary losses train."""

import functools
import operator
from typing import Any

import jax
from jax import Array

from upslope.core.interfaces import Params
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.nets.layers import Head, Layers
from upslope.nets.networks import Networks


class Representation:
    """The encoder's output. If the encoder has no weights, that of a head's hidden layers."""

    def __init__(self, networks: Networks) -> None:
        self._encoder_name, *head_name = networks.representation
        self.encoder = networks.groups[self._encoder_name]
        head = networks.groups[head_name[0]] if head_name else None
        self._layers: Layers | None = None
        self._paths: list[tuple[str, ...]] = [(self._encoder_name,)]
        self.has_weights = bool(jax.tree.leaves(self.encoder.params))
        if not self.has_weights and isinstance(head, Head) and head.hidden_paths:
            self._layers, self.has_weights = head.layers, bool(head.layers.widths)
            self._paths = [(head_name[0], *path) for path in head.hidden_paths]
        self.group = self._paths[0][0]
        """The parameter group that holds the weights which make the features."""
        self.size: int = (self._layers or self.encoder).size

    def flags(self, params: Params) -> Any:
        """For each array in `params`, whether it is one of those weights."""

        def is_inside(path: tuple[Any, ...], _: Array) -> bool:
            keys = tuple(getattr(key, "key", None) for key in path)
            return any(keys[: len(start)] == start for start in self._paths)

        return jax.tree.map_with_path(is_inside, params)

    def features(self, net: Net, batch: Batch) -> tuple[Array, Array]:
        """The features [T, B, size] of each row, and of its true next observation."""
        current, following = batch.encode_with_next(
            net[self._encoder_name], net.normalizer.network_inputs
        )
        if not self._layers:
            return current, following
        stacks = [functools.reduce(operator.getitem, path, net.params) for path in self._paths]
        layers: list[Any] = [layer for stack in stacks for layer in stack]
        current, following = map(self._layers.own_inputs, (current, following))
        return self._layers(layers, current), self._layers(layers, following)
