"""An action space as one index or one vector, which is how a Q-function reads it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf, Tree
from upslope.core.spaces import Space
from upslope.maths.td import epsilon_greedy, greedy
from upslope.nets.features import Pick
from upslope.nets.layers import Layers, RowScorer

MOST_CHOICES = 4_096
"""The most combinations that are enumerated, for a space with several discrete entries."""


class _Part(NamedTuple):
    """Some leaves of a space, whose values are kept as a list."""

    leaves: Sequence[Leaf]

    def nest(self, values: Sequence[Any]) -> Tree:
        return list(values)


class DiscreteActions:
    """Every combination of a space's discrete entries, numbered from 0."""

    def __init__(self, space: Space | _Part, agent: str = "This agent", way_out: str = "") -> None:
        for leaf in space.leaves:
            if leaf.kind == "box":
                able = "SAC, TD3" if all(x.kind == "box" for x in space.leaves) else "SAC"
                raise UpslopeError(
                    f"{agent} needs discrete actions, but {leaf.name} is a Box. "
                    + (way_out or f"Use {able} or PPO.")
                )
        counts = _counts(space)
        self.size: int = math.prod(counts.tolist())
        if not self.can_list(space):
            names = ", ".join(leaf.name for leaf in space.leaves)
            raise UpslopeError(
                f"{agent} values every combination of the choices in {names}, and there are more "
                f"than {MOST_CHOICES:,}. {way_out or 'Use PPO, which learns each choice apart.'}"
            )
        self._space = space
        self._strides = (self.size // counts.cumprod()).astype(np.int32)
        self._table = (np.arange(self.size)[:, None] // self._strides % counts).astype(np.int32)
        self._flags = self._table + counts.cumsum() - counts

    @staticmethod
    def can_list(space: Space | _Part) -> bool:
        """Whether a discrete space has few enough combinations to enumerate."""
        counts = _counts(space).tolist()
        return bool(math.prod(counts) <= max(MOST_CHOICES, *counts))

    def positions(self, pick: Pick, atoms: int = 1) -> Any:
        """In a table [size * atoms], the entries [rows, k] in which an action picks each row."""
        sizes = [leaf.size for leaf in self._space.leaves]
        entry = sum(sizes[: [leaf.path for leaf in self._space.leaves].index(pick.action)])
        choices = self._table[:, entry].repeat(atoms)
        return np.stack([np.flatnonzero(choices == row) for row in range(pick.rows)])

    def scorer(self, layers: Layers, context: int, atoms: int = 1, start: int = 0) -> Any:
        """The `RowScorer` of a head whose outputs from `start` on are such a table, or `None`."""
        if layers.layout and len(layers.layout.picks) > 1:
            raise UpslopeError(
                "This agent values combinations of actions, and only one of them can pick a row "
                "of a set. Use PPO."
            )
        return RowScorer.of(layers, context, lambda pick: start + self.positions(pick, atoms))

    def legal(self, mask: Array) -> Array:
        """The mask [..., size]. An episode may end with nothing legal, which then allows all."""
        legal = mask if len(self._strides) == 1 else mask[..., self._flags].all(axis=-1)
        return legal | ~legal.any(axis=-1, keepdims=True)

    def epsilon_greedy(self, values: Array, mask: Array, key: Array | None, epsilon: Any) -> Tree:
        """An epsilon-greedy legal action, or with no key the best one."""
        legal = self.legal(mask)
        if key is None:
            return self.nest(greedy(values, legal))
        return self.nest(epsilon_greedy(key, values, legal, epsilon))

    def flat(self, action: Tree) -> Array:
        """Indices [...]."""
        entries = _joined(self._space, action)
        return (entries * jax.lax.broadcast_to_rank(self._strides, entries.ndim)).sum(axis=-1)

    def marginals(self, probabilities: Array) -> Array:
        """From the combinations' probabilities [..., size], each choice's, in the mask's order."""
        has_choice = np.zeros((self.size, _counts(self._space).sum()), np.float32)
        np.put_along_axis(has_choice, self._flags, 1, axis=1)
        return jnp.matmul(probabilities, has_choice, precision="highest")

    def nest(self, index: Array) -> Tree:
        """The inverse of `flat`."""
        entries = index[..., None] if len(self._strides) == 1 else jnp.asarray(self._table)[index]
        return _nested(self._space, entries)


class BoxActions:
    """The entries of bounded Box leaves in one vector, on the scale of -1 to 1."""

    def __init__(self, space: Space | _Part, agent: str = "This agent") -> None:
        for leaf in space.leaves:
            if leaf.kind != "box":
                is_mixed = any(x.kind == "box" for x in space.leaves)
                raise UpslopeError(
                    f"{agent} cannot take discrete and continuous actions together, and "
                    f"{leaf.name} is discrete. Use SAC or PPO."
                    if is_mixed
                    else f"{agent} needs continuous (Box) actions, but {leaf.name} is discrete. "
                    "Use DQN, SAC or PPO."
                )
            if not leaf.bounded.all():
                low, high = (bound[~leaf.bounded].flat[0] for bound in (leaf.low, leaf.high))
                raise UpslopeError(
                    f"{agent} needs finite action bounds, but {leaf.name} has low={low:g} and "
                    f"high={high:g}. Bound it in the Box, or use PPO."
                )
        self._space = space
        self._free = np.concatenate([leaf.free for leaf in space.leaves])
        self.size, self.free_size = len(self._free), int(self._free.sum())

    def free(self, like: Array) -> Array:
        """Flags shaped like a batch of vectors: false where the two bounds are equal."""
        return jnp.broadcast_to(self._free, like.shape)

    def inside(self, vector: Array) -> Array:
        """A vector clipped to the bounds, with 0 for entries that cannot move."""
        return jnp.where(self.free(vector), vector.clip(-1, 1), 0)

    def flat(self, action: Tree) -> Array:
        """Vectors [..., size]."""
        return self.inside(_joined(self._space, action))

    def nest(self, vector: Array) -> Tree:
        """The inverse of `flat`."""
        return _nested(self._space, vector)


class MixedActions:
    """A space with both kinds of leaf, as one vector for its `box` and one index for `choices`."""

    def __init__(self, space: Space, agent: str = "This agent") -> None:
        self._space = space
        self.box = BoxActions(_Part([x for x in space.leaves if x.kind == "box"]), agent)
        self.choices = DiscreteActions(_Part([x for x in space.leaves if x.kind != "box"]), agent)

    def join(self, box: Tree, choices: Tree) -> Tree:
        """The action whose two parts `box.nest` and `choices.nest` gave."""
        values = {True: iter(box), False: iter(choices)}
        return self._space.nest([next(values[x.kind == "box"]) for x in self._space.leaves])


Actions = BoxActions | DiscreteActions | MixedActions


def actions_of(space: Space, agent: str = "This agent") -> Actions:
    """`BoxActions`, `DiscreteActions` or `MixedActions`, whichever fits the space."""
    is_box = [leaf.kind == "box" for leaf in space.leaves]
    kind = BoxActions if all(is_box) else MixedActions if any(is_box) else DiscreteActions
    return kind(space, agent)


def action_parts(actions: Actions) -> tuple[BoxActions | None, DiscreteActions | None]:
    """The continuous part and the discrete part, with `None` for one that is absent."""
    if isinstance(actions, MixedActions):
        return actions.box, actions.choices
    return (actions, None) if isinstance(actions, BoxActions) else (None, actions)


def _counts(space: Space | _Part) -> Any:
    return np.concatenate([leaf.counts.ravel() for leaf in space.leaves])


def _joined(space: Space | _Part, action: Tree) -> Array:
    parts = [(leaf, leaf.pick(action)) for leaf in space.leaves]
    return jnp.concatenate(
        [x.reshape(*x.shape[: x.ndim - len(leaf.shape)], leaf.size) for leaf, x in parts], axis=-1
    )


def _nested(space: Space | _Part, entries: Array) -> Tree:
    ends = np.cumsum([leaf.size for leaf in space.leaves])
    return space.nest(
        [
            entries[..., end - leaf.size : end].reshape(entries.shape[:-1] + leaf.shape)
            for leaf, end in zip(space.leaves, ends, strict=True)
        ]
    )
