"""A policy as a function from named arrays to named arrays, which is all that ONNX knows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf
from upslope.core.masks import MASK_KEYS, MaskLayout
from upslope.core.spaces import Space
from upslope.envs import atari
from upslope.inference.policy import Policy, parts_of
from upslope.registry import build


class TensorSpec(NamedTuple):
    """One row of an input or an output, in the environment's dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    leaf: Leaf | None = None


class Signature:
    """A policy's named inputs and outputs, and the function between them.

    The hidden state is one row of floats, whose first is 0 at the start of an episode.
    """

    def __init__(self, policy: Policy, *, mask: bool | None) -> None:
        trained = parts_of(policy)
        self._metadata, self._spaces = trained.metadata, trained.raw_spaces
        # The model takes offsets off by itself, in more bits than JAX has.
        space = trained.agent.spaces.observation.changed(lambda _: {"offset": None})
        agent = build(trained.settings, self._spaces._replace(observation=space))
        metadata = trained.metadata._replace(saw_masks=False)
        self._policy = Policy(trained._replace(agent=agent, metadata=metadata))
        actor: Any = agent.actor
        self._kept = actor.greedy_carry
        self._masks = MaskLayout(self._spaces.action)
        self.inputs = _named("obs", self._spaces.observation)
        self.outputs = _named("action", self._spaces.action)
        if self._metadata.preprocessing == atari.NAME:
            self.inputs["obs"] = TensorSpec(
                tuple(self._metadata.screen or atari.SCREEN), np.dtype(np.uint8)
            )
        in_obs = any(is_mask(leaf) for leaf in self._spaces.observation.leaves)
        if self._masks.size and (self._metadata.saw_masks and not in_obs if mask is None else mask):
            self.inputs["mask"] = TensorSpec((self._masks.size,), np.dtype(bool))
        if trained.settings.values()["see_last_reward"]:
            self.inputs["reward"] = TensorSpec((), np.dtype(np.float32))
        size = sum(x.size for x in jax.tree.leaves(self._kept(policy.init_carry(1))))
        if size or "reward" in self.inputs:  # A first step's reward is ignored.
            state = TensorSpec((1 + size,), np.dtype(np.float32))
            self.inputs["state"], self.outputs["next_state"] = state, state

    def __call__(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """Greedy actions for a batch."""
        size = len(next(iter(given.values())))
        carry, first = self._policy.init_carry(size), jnp.ones(size, bool)
        if "state" in given:
            kept, first = _unpacked(given["state"], self._kept(carry)), given["state"][:, 0] == 0
            carry = kept._replace(state=carry.state | kept.state, noise_key=carry.noise_key)
        space = self._spaces.observation
        obs = space.nest([given[name_of("obs", leaf)] for leaf in space.leaves])
        action, carry = self._policy.step(
            carry, obs, first, mask=given.get("mask"), reward=given.get("reward")
        )
        results = {name_of("action", x): x.pick(action) for x in self._spaces.action.leaves}
        return results | (
            {"next_state": _packed(self._kept(carry), size)} if "state" in given else {}
        )


def name_of(root: str, leaf: Leaf) -> str:
    """As in obs, obs.position or action.0."""
    return ".".join(map(str, (root, *leaf.path)))


def is_mask(leaf: Leaf) -> bool:
    """Whether a part of the observation is the action mask."""
    return bool(leaf.path) and leaf.path[0] in MASK_KEYS


def _named(root: str, space: Space) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for leaf in space.leaves:
        if (name := name_of(root, leaf)) in specs:
            raise UpslopeError(
                f"Two parts of the {space.name} would be {name}. Rename {leaf.name}."
            )
        is_wide = leaf.offset is not None and leaf.dtype.kind == "f"
        specs[name] = TensorSpec(leaf.shape, np.dtype(np.float64) if is_wide else leaf.dtype, leaf)
    return specs


def _packed(carry: Any, size: int) -> Array:
    parts = [x.reshape(size, x.size // size) for x in jax.tree.leaves(carry)]
    return jnp.concatenate([jnp.ones((size, 1)), *parts], axis=1, dtype=jnp.float32)


def _unpacked(state: Array, blank: Any) -> Any:
    likes, structure = jax.tree.flatten(blank)
    parts, start = [], 1
    for like in likes:
        part = state[:, start : (start := start + like.size // len(state))]
        parts.append(part.reshape(like.shape).astype(like.dtype))
    return jax.tree.unflatten(structure, parts)
