"""From one row for each decision, whatever the source, to checked episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf, Tree
from upslope.core.machine import usable_bytes
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Spaces
from upslope.core.transitions import LoggedSteps

PROBABILITY = "probability"
"""The key in `info` of the probability with which each logged action was chosen."""
_COPIES = 6
"""Copies of the data in memory: parsed, sorted, as episodes, as a run reads them, and in replay."""
BOUND_TOLERANCE = 0.01
"""The share of a Box's range by which a logged value may pass its bound."""
_LARGEST = float(np.finfo(np.float32).max)
_PRECISE_LEVEL, _ROUNDING = 2**16, 1e-6

Where = Callable[[str, Leaf | None, int, int], str]
"""Names a place in the source, from a field of `Rows`, its leaf, an entry of that, and a row."""


class Rows(NamedTuple):
    """Values [N, ...] in the environment's units. Each episode's rows are together and in order."""

    obs: Tree
    action: Tree
    reward: Any
    """`None` if there are none."""
    terminated: NDArray[np.bool_]
    is_last: NDArray[np.bool_]
    mask: Any = None
    """Flat. `None` takes the observation's, if it has one."""
    final_obs: Tree = None
    """For each episode, what followed its last row."""
    final_mask: Any = None
    info: dict[str, Any] = {}  # noqa: RUF012


class Episodes(NamedTuple):
    """The contents of a `Dataset`. Observations are in the environment's units."""

    spaces: Spaces
    steps: LoggedSteps
    has_rewards: bool

    def sums(self, values: Any) -> NDArray[np.float64]:
        """Each episode's sum of `values`, which have one number for each of the steps."""
        return np.asarray(np.bincount(self.steps.first.cumsum() - 1, values), np.float64)


def require_memory(size: float, source: object) -> None:
    """Raise if data of `size` bytes could not be loaded and learned from."""
    if _COPIES * size > (memory := usable_bytes()):
        raise UpslopeError(
            f"{source} would need about {_COPIES * size / 1e9:,.1f} GB, and there are "
            f"{memory / 1e9:,.1f} GB of memory. Give fewer episodes, or fewer columns."
        )


def with_breaks(rows: Rows, next_obs: Tree, next_mask: Any = None) -> Rows:
    """Rows with their successors. An episode is cut where the next row starts somewhere else."""
    is_last = rows.is_last.copy()
    for now, after in zip(*map(jax.tree.leaves, (rows.obs, next_obs)), strict=True):
        is_float = "f" in (now.dtype.kind, after.dtype.kind)
        joins = np.isclose(now[1:], after[:-1], _ROUNDING, 0) if is_float else now[1:] == after[:-1]
        is_last[:-1] |= ~joins.all(axis=tuple(range(1, now.ndim)))
    final_obs, final_mask = jax.tree.map(lambda x: x[is_last], (next_obs, next_mask))
    return rows._replace(is_last=is_last, final_obs=final_obs, final_mask=final_mask)


def episodes_of(spaces: Spaces, rows: Rows, where: Where) -> Episodes:
    """Check rows, and lay them out as the replay buffer does.

    With no final observation, the last row of a truncated episode starts no transition.
    """
    layout, count = MaskLayout(spaces.action), len(rows.is_last)
    everywhere, ends = np.arange(count), np.flatnonzero(rows.is_last)

    def observations(field: str, obs: Tree, places: Any) -> Tree:
        check = _Check(where, field, places)
        return spaces.observation.map(lambda x, y: _narrowed(x, check.values(x, y)), obs)

    def masks(mask: Any, obs: Tree, size: int) -> Any:
        return layout.read(mask_in(obs), (size,)) if mask is None else mask

    obs, check = observations("obs", rows.obs, everywhere), _Check(where, "action", everywhere)
    action, mask = spaces.action.map(check.action, rows.action), masks(rows.mask, obs, count)
    check.legal(layout, mask, action)
    has_rewards = rows.reward is not None
    reward = _Check(where, "reward", everywhere).numbers(
        rows.reward if has_rewards else 0 * everywhere
    )
    info = {x: _Check(where, f"info/{x}", everywhere).numbers(y) for x, y in rows.info.items()}

    has_final = rows.is_last & (rows.terminated | (rows.final_obs is not None))
    source = np.repeat(everywhere, 1 + has_final)
    is_added = np.diff(source, prepend=-1) == 0
    acted = ~(is_added | (rows.is_last & ~has_final)[source])
    if not acted.any():
        raise UpslopeError(
            "The data hold no transition: each episode is one row, which is truncated and has no "
            "next observation. If each row is a whole episode, say that it ends as terminated."
        )
    obs, mask, action, info = jax.tree.map(lambda x: x[source], (obs, mask, action, info))
    info = {key: np.where(is_added, 0, x) for key, x in info.items()}
    if rows.final_obs is not None:
        final = observations("next_obs", rows.final_obs, ends)
        obs = jax.tree.map(lambda x, y: _replaced(x, is_added, y), obs, final)
        mask[is_added] = masks(rows.final_mask, final, len(ends))
    ended = acted & ~np.roll(acted, -1)
    terminated = ended & rows.terminated[source]
    steps = LoggedSteps(
        *(obs, mask, np.roll(~acted, 1), acted, action),
        *(np.where(is_added, 0, reward[source]), terminated, ended & ~terminated, info, {}),
    )
    return Episodes(spaces, steps, has_rewards)


class _Check(NamedTuple):
    """Validates one field of `Rows`. `places` are the rows that its values came from."""

    where: Where
    field: str
    places: NDArray[np.int64]

    def numbers(self, values: Any) -> NDArray[np.float32]:
        values = np.asarray(values, np.float64)
        self._refuse(None, values, ~(abs(values) <= _LARGEST), "is not a finite number")
        return np.asarray(values, np.float32)

    def values(self, leaf: Leaf, values: Any) -> Any:
        leaf.check_shape(np.shape(values), (len(self.places),))
        values = np.reshape(values, (len(self.places), *leaf.shape))
        if values.dtype.kind == "f":
            is_invalid = ~np.isfinite(values) | (abs(values) > np.float64(_LARGEST))
            self._refuse(leaf, values, is_invalid, "is not a finite number")
        if leaf.kind != "box":
            is_invalid = (values < leaf.low) | (values > leaf.high) | (values % 1 != 0)
            self._refuse(leaf, values, is_invalid, "is not one of the choices {low:g} to {high:g}")
        elif leaf.dtype == np.uint8 != values.dtype:
            is_invalid = (values < 0) | (values > 255) | (values % 1 != 0)
            self._refuse(leaf, values, is_invalid, "is not a whole number from 0 to 255")
        elif leaf.dtype.kind in "iu" and values.dtype.kind == "f":
            self._refuse(leaf, values, values % 1 != 0, "is not a whole number, as its Box needs")
        return values

    def action(self, leaf: Leaf, values: Any) -> Any:
        values = self.values(leaf, values)
        if leaf.kind == "box":
            margin = 2 * BOUND_TOLERANCE * leaf.unit[1] + 1e-6 * abs(leaf.unit[0])
            is_invalid = (values < leaf.low - margin) | (values > leaf.high + margin)
            self._refuse(leaf, values, is_invalid, "is outside the bounds {low:g} to {high:g}")
            values = values.clip(leaf.low, leaf.high)
        return leaf.from_env(values, (len(values),))

    def legal(self, layout: MaskLayout, mask: Any, action: Tree) -> None:
        for leaf, span in layout.slices.items():
            chosen = leaf.pick(action).reshape(len(mask), leaf.size)
            starts = span.start + leaf.counts.cumsum() - leaf.counts.ravel()
            is_masked = ~np.take_along_axis(mask, starts + chosen, axis=1)
            self._refuse(leaf, chosen + leaf.low.ravel(), is_masked, "is ruled out by its mask")

    def _refuse(self, leaf: Leaf | None, values: Any, is_invalid: Any, flaw: str) -> None:
        if is_invalid.any():
            row, entry = np.argwhere(is_invalid.reshape(len(values), -1))[0].tolist()
            bounds = {"low": leaf.low.flat[entry], "high": leaf.high.flat[entry]} if leaf else {}
            place = self.where(self.field, leaf, entry, int(self.places[row]))
            value = np.ravel(values[row])[entry]
            raise UpslopeError(f"{place}: {value:g} {flaw.format(**bounds)}.")


def _narrowed(leaf: Leaf, values: Any) -> Any:
    """Observations as a run stores them, but in float64 if they may need an offset."""
    if leaf.kind != "box" or leaf.dtype == np.uint8:
        return values.astype(leaf.stored, copy=False)
    is_wide = leaf.dtype.itemsize > 4 or abs(values).max(initial=0) > np.float64(_PRECISE_LEVEL)
    return values.astype(np.float64 if is_wide else np.float32, copy=False)


def _replaced(values: Any, rows: Any, new: Any) -> Any:
    values = values.astype(np.result_type(values, new), copy=False)
    values[rows] = new
    return values
