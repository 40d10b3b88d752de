"""Action masks, read from any accepted form into one: a flat row of booleans.

The row has one flag per choice: leaves in order, then entries, then choices. Box leaves have none.
An environment that gives no mask gets a row of all true, so there is no second, unmasked path.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError, brief
from upslope.core.leaf import Leaf
from upslope.core.spaces import Space

MASK_KEYS = ("action_mask", "action_masks")


class MaskLayout:
    """Where each choice of an action space sits in the flat mask."""

    def __init__(self, action: Space) -> None:
        self.action = action
        self.slices: dict[Leaf, slice] = {}
        self.size = 0
        self.was_given = False
        """Whether `read` has met a mask."""
        counts: list[int] = []
        for leaf in action.leaves:
            if leaf.kind != "box":
                self.slices[leaf] = slice(self.size, self.size + int(leaf.counts.sum()))
                self.size = self.slices[leaf].stop
                counts.extend(leaf.counts.ravel().tolist())
        self._ends = np.cumsum(counts, dtype=np.int32)

    def read(self, mask: Any, lead: tuple[int, ...] = (), xp: ModuleType = np) -> Any:
        """The flat form [*lead, size] of a mask; `None` and `True` allow everything."""
        self.was_given |= mask is not None
        if mask is None or mask is True or not self.size:
            return xp.ones((*lead, self.size), bool)
        is_batch = bool(lead) and isinstance(mask, list)
        if self.action.leaves[0].path and _is_nested(mask) and not is_batch:
            parts = {leaf: _find(leaf, mask) for leaf in self.slices}
        else:  # A flat mask lists the leaves as declared, like `gymnasium.spaces.flatten`.
            flat = _flags(mask, self.action.name, self.size, lead, xp)
            if len(self.slices) == 1:
                return flat
            parts, start = {}, 0
            for leaf in filter(self.slices.__contains__, self.action.declared_leaves):
                parts[leaf] = flat[..., start : (start := start + int(leaf.counts.sum()))]
        rows = [
            _flags(parts[leaf], leaf.name, span.stop - span.start, lead, xp)
            for leaf, span in self.slices.items()
        ]
        return xp.concatenate(rows, axis=-1)

    def nested(self, flat: Any) -> Any:
        """A flat mask with a part for each leaf, which `read` takes whatever their order."""
        return self.action.map(lambda x: flat[self.slices[x]] if x in self.slices else None)

    def drawn(
        self, preference: Any, uniform: Callable[[tuple[int, ...]], Any], xp: ModuleType = np
    ) -> Any:
        """Random internal actions [B, ...], among the choices of greatest `preference` [B, size].

        Preferences are whole numbers, and `uniform(shape)` draws from 0 to 1.
        """

        def draw(leaf: Leaf) -> Any:
            if leaf.kind == "box":
                return 2 * uniform((len(preference), *leaf.shape)) - 1
            scores = preference[:, self.slices[leaf]]
            entries = xp.split(scores + uniform(scores.shape), leaf.counts.cumsum()[:-1], axis=1)
            return xp.stack([x.argmax(1) for x in entries], 1).reshape(len(scores), *leaf.shape)

        return self.action.map(draw)

    def nothing_legal(self, mask: Any, xp: ModuleType = np) -> Any:
        """For each entry of the action [..., entries], whether the mask rules out every choice."""
        if len(self._ends) == 1:
            return ~mask.any(axis=-1, keepdims=True)
        legal_so_far = xp.cumsum(mask, axis=-1)[..., self._ends - 1]
        return xp.diff(legal_so_far, axis=-1, prepend=0) == 0

    def rules_out(self, mask: Any, action: Any) -> Any:
        """Whether a NumPy mask [..., size] forbids any part of an internal action."""
        legal = np.ones(mask.shape[:-1], bool)
        for leaf, span in self.slices.items():
            starts = span.start + leaf.counts.cumsum() - leaf.counts.ravel()
            chosen = starts + leaf.pick(action).reshape(*legal.shape, leaf.size)
            legal &= np.take_along_axis(mask, chosen, axis=-1).all(axis=-1)
        return ~legal


def mask_in(*holders: Any) -> Any:
    """The "action_mask" entry of the first info or observation that has one, or `None`."""
    for holder in holders:
        if isinstance(holder, dict) and holder:
            for key in MASK_KEYS:
                if holder.get(key) is not None:
                    return holder[key]
    return None


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, list | tuple):
        return any(
            part is None or isinstance(part, Mapping | list | tuple) or np.ndim(part)
            for part in mask
        )
    return isinstance(mask, Mapping)


def _find(leaf: Leaf, mask: Any) -> Any:
    """A leaf's part of a nested mask. A `None` stands for everything below it."""
    try:
        for key in leaf.path:
            mask = None if mask is None else mask[key]
        return mask
    except (LookupError, TypeError):
        raise UpslopeError(
            f"The action mask has no entry for {leaf.name}. Give one, or None to allow everything."
        ) from None


def _flags(mask: Any, name: str, size: int, lead: tuple[int, ...], xp: ModuleType) -> Any:
    if mask is None:
        return xp.ones((*lead, size), bool)
    if type(mask) is np.ndarray and xp is np and mask.dtype == bool and mask.shape == (*lead, size):
        return mask.copy()
    try:
        flat = _ravel(mask, lead, xp)
    except (TypeError, ValueError):
        raise UpslopeError(f"The mask for {name} is not an array: {brief(mask)}.") from None
    if flat.shape[-1] != size:
        raise UpslopeError(
            f"The mask for {name} has {flat.shape[-1]} flags, but there are {size} choices. "
            "Give one flag per choice (a MultiBinary entry has two: off, on)."
        )
    flags = flat != 0
    if xp is np and flat.dtype != bool and (flags != flat).any():
        raise UpslopeError(f"The mask for {name} must hold only 0 and 1, but is {brief(mask)}.")
    # Compiled code cannot raise here, so it empties such a mask, which is an error later.
    return flags if xp is np else flags & (flags == flat).all(axis=-1, keepdims=True)


def _ravel(mask: Any, lead: tuple[int, ...], xp: ModuleType) -> Any:
    """In a batch, a list is the batch axis, and only a tuple holds one array per entry."""
    if isinstance(mask, tuple if lead else list | tuple) and _is_nested(mask):
        return xp.concatenate([_ravel(part, lead, xp) for part in mask], axis=-1)
    if (flags := xp.asarray(mask)).shape[: len(lead)] != lead:
        raise UpslopeError(f"The mask has shape {flags.shape}, but must start with {lead}.")
    return flags.reshape(*lead, -1)
