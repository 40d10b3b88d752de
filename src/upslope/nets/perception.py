"""The part of the encoder before the RNN, for the leaves that all heads read or only critics do."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MASK_KEYS
from upslope.core.observation_keys import is_under, key_of, nodes, unknown_key
from upslope.nets.extractors import CustomExtractor, FeatureExtractor
from upslope.nets.features import Pick
from upslope.nets.preprocessing import Inputs
from upslope.nets.set_encoder import SetEncoder
from upslope.nets.set_rows import flag_leaves


class Perception:
    """Features of some leaves: each set's by its own encoder, and the rest by an extractor."""

    def __init__(self, config: Any, inputs: Inputs, leaves: Sequence[Leaf], encoder: Any) -> None:
        flags = flag_leaves(inputs.space, list(inputs.sets.values()))
        plain = [leaf for leaf in leaves if leaf not in inputs.sets and leaf not in flags]
        self._leaves = inputs.space.leaves
        self._extractor = (
            CustomExtractor(inputs, plain, encoder, config.remat)
            if encoder
            else FeatureExtractor(inputs, plain, config.remat, config.layer_norm)
        )
        sets = [inputs.sets[leaf] for leaf in leaves if leaf in inputs.sets]
        self._sets = [SetEncoder(x, config.activation, config.layer_norm) for x in sets]
        self.size: int = self._extractor.size + sum(x.size for x in self._sets)
        self.picks = tuple(
            Pick(x.action.path, x.leaf.shape[0], x.settings.size) for x in sets if x.action
        )

    @classmethod
    def pair(cls, config: Any, inputs: Inputs) -> tuple["Perception", "Perception"]:
        """One for the leaves that every head reads, and one for the `critic_only` leaves."""
        known = [key_of(path) for path, _ in nodes(inputs.space.gym)]
        for key in (x for x in config.critic_only if x not in known):
            if key in config.ignore:
                raise UpslopeError(f"{key!r} is in both ignore and critic_only. Keep it in one.")
            raise unknown_key(key, known)
        critic_only = [x for x in inputs.space.leaves if is_under(x.path, config.critic_only)]
        common = [x for x in inputs.space.leaves if x not in critic_only]
        _check(config, inputs, critic_only, common)
        return cls(config, inputs, common, config.encoder), cls(config, inputs, critic_only, None)

    def init(self, key: Array) -> Params:
        sets = [x.init(jax.random.fold_in(key, 2**20 + i)) for i, x in enumerate(self._sets)]
        return {"perception": self._extractor.init(key), "sets": sets}

    def __call__(
        self, params: Params, values: Sequence[Array], obs: Tree
    ) -> tuple[list[Array], list[Array]]:
        """From every normalized leaf, the parts of the features, and each pick's rows, flat."""
        by_leaf = dict(zip(self._leaves, values, strict=True))
        parts, picked = self._extractor(params["perception"], by_leaf), []
        for encoder, own in zip(self._sets, params["sets"], strict=True):
            pooled, rows = encoder(own, by_leaf[encoder.rows.leaf], encoder.rows.real(obs))
            parts.append(pooled)
            picked += [jax.lax.collapse(rows, -2)] if encoder.rows.action else []
        return parts, picked


def _check(
    config: Any, inputs: Inputs, critic_only: Sequence[Leaf], common: Sequence[Leaf]
) -> None:
    if not common:
        raise UpslopeError("critic_only names the whole observation. Leave the policy a part.")
    for leaf in (x for x in critic_only if is_under(x.path, MASK_KEYS)):
        raise UpslopeError(f"The policy acts under {leaf.name}, so that cannot be critic_only.")
    for rows in inputs.sets.values():
        if inputs.frames > 1:
            raise UpslopeError(
                f"The rows of {rows.leaf.name} have no order, so frame_stack cannot match them "
                "from step to step. Use memory."
            )
        if rows.action and config.see_last_action:
            raise UpslopeError(
                f"The rows of {rows.leaf.name} have no order, so the last action's number means "
                "nothing. Leave see_last_action out, and mark the row in the observation."
            )
        if (rows.action and rows.leaf in critic_only) or (
            rows.valid in critic_only and rows.leaf in common
        ):
            raise UpslopeError(
                f"The policy reads {rows.leaf.name} and its flags, so they cannot be critic_only."
            )
