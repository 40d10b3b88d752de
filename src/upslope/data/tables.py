"""From a table with a row for each decision to episodes."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.core.leaf import Leaf
from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import key_of, unknown_key
from upslope.core.spaces import Space, Spaces
from upslope.data.cells import Cells
from upslope.data.rows import BOUND_TOLERANCE, PROBABILITY, Episodes, Rows, episodes_of, with_breaks
from upslope.data.table_files import read_table

_REGULAR_SHARE, _GAP, _WRAP = 0.9, 1.5, 3


@dataclass(frozen=True, kw_only=True)
class Columns(Config):
    """What a table's columns hold."""

    obs: Any = setting(None, "The observation: a list of names, or a dict of those by key.")
    action: Any = setting(None, "The action taken, in the same form.")
    reward: Any = setting(None, "The reward that followed.")
    episode: Any = setting(None, "One name or several, which tell episodes apart.")
    order: Any = setting(None, "The step, time or date within an episode.")
    ends: Literal["truncated", "terminated"] | None = setting(None, "How episodes end.")
    terminated: Any = setting(None, "A flag for the rows that end an episode for good.")
    truncated: Any = setting(None, "A flag for the rows at which one is cut short.")
    next_obs: Any = setting(None, "What followed, in the form of obs.")
    mask: Any = setting(None, "A flag for each choice: a list of names, or a dict by action key.")
    next_mask: Any = setting(None, "The same at next_obs.")
    info: Any = setting(None, "Further numbers, such as a cost: a list, or a dict by key.")
    probability: Any = setting(None, "The probability with which the action was chosen.")
    decimal: Literal[".", ","] | None = setting(None, "The decimal mark, if that is ambiguous.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.obs is None or self.action is None:
            raise UpslopeError(
                "A table needs the names of its columns, as in Dataset.read(path, env=..., "
                "obs=[...], action=..., reward=..., episode=..., ends=...), or a config's columns."
            )
        for name in ("reward", "order", "terminated", "truncated", "probability"):
            if not isinstance(value := getattr(self, name), str | int | None):
                raise UpslopeError(
                    f"{name} must be the name of one column, not {brief(value)}. Join several "
                    "into one first."
                )
        if (self.mask is not None and self.next_obs is not None) != (self.next_mask is not None):
            raise UpslopeError("next_mask goes with mask and next_obs. Give all three, or one.")
        if self.reward and not (self.ends or self.terminated or self.truncated):
            raise UpslopeError(
                'Say how episodes end: ends="truncated" if the process went on, as at the end of '
                'a day or a time limit, or ends="terminated" if no more rewards could follow. '
                "terminated= and truncated= name columns of flags instead."
            )


def read_episodes(source: Any, columns: Columns, observation: Any, action: Any) -> Episodes:
    """A table's episodes. With no `observation` space, each column is a real number."""
    observation = _unbounded(columns.obs) if observation is None else observation
    spaces = Spaces.of(observation, action, None)
    table = _OrderedTable(source, columns, spaces)
    terminated, truncated = table.flags(columns.terminated), table.flags(columns.truncated)
    terminated |= table.is_last & ~truncated & (columns.ends == "terminated")
    numbers = {field: table.joined([x], 1, field)[:, 0] for field, x in table.singles.items()}
    if columns.episode is not None:
        table.refuse_stray_flags(terminated | truncated, columns.terminated or columns.truncated)
    rows = Rows(
        table.observations(spaces.observation),
        table.tree("action", spaces.action),
        numbers.pop("reward", None),
        terminated,
        table.is_last | table.is_cut | terminated | truncated,
        None if columns.mask is None else table.mask(columns.mask, MaskLayout(spaces.action)),
        info={field.removeprefix("info/"): x for field, x in numbers.items()},
    )
    if (probabilities := rows.info.get(PROBABILITY)) is not None:
        for row in np.flatnonzero((probabilities <= 0) | (probabilities > 1)):
            place = table.where(f"info/{PROBABILITY}", None, 0, int(row))
            raise UpslopeError(f"{place}: a probability must be above 0 and at most 1.")
    if columns.next_obs is not None:
        next_mask = columns.next_mask and table.mask(columns.next_mask, MaskLayout(spaces.action))
        ends, rows = (
            rows.is_last,
            with_breaks(rows, table.tree("next_obs", spaces.observation), next_mask),
        )
        if (cuts := np.flatnonzero(rows.is_last & ~ends)).size:
            warnings.warn(
                f"{table.where('next_obs', spaces.observation.leaves[0], 0, cuts[0])}: next_obs is "
                f"not the next row's obs. Episodes are truncated at {cuts.size:,} such rows.",
                UpslopeWarning,
                stacklevel=3,
            )
    return episodes_of(spaces, rows, table.where)


class _OrderedTable:
    """A table's values by episode and time."""

    def __init__(self, source: Any, columns: Columns, spaces: Spaces) -> None:
        nested = {"obs": spaces.observation, "action": spaces.action}
        nested |= {} if columns.next_obs is None else {"next_obs": spaces.observation}
        self._names = {x: _by_leaf(x, getattr(columns, x), space) for x, space in nested.items()}
        info = columns.info
        info = {**(info if isinstance(info, Mapping) else {x: x for x in _names(info)})}
        info |= {} if columns.probability is None else {PROBABILITY: columns.probability}
        singles = {"reward": columns.reward, **{f"info/{key}": x for key, x in info.items()}}
        self.singles = {field: str(name) for field, name in singles.items() if name is not None}
        """The column of each field that is one number."""
        numeric = _names([columns.obs, columns.action, columns.next_obs, self.singles])
        flags = columns.mask, columns.next_mask, columns.terminated, columns.truncated
        others = _names([flags, columns.episode, columns.order])
        self._cells = Cells(read_table(source, numeric + others), numeric, columns.decimal)
        self._order, self.is_last, self.is_cut = _ordered(self._cells, columns)

    def joined(self, names: list[str], size: int, what: str, *, are_flags: bool = False) -> Any:
        read = self._cells.flags if are_flags else self._cells.numbers
        parts = [read(name)[self._order] for name in names]
        values = np.column_stack(parts) if parts else np.zeros((len(self._order), 0))
        if values.shape[1] != size:
            raise UpslopeError(
                f"{what} has {size} entries, and the columns {brief(names)} give "
                f"{values.shape[1]}. Name one column for each."
            )
        return values

    def tree(self, field: str, space: Space) -> Any:
        names, count = self._names[field], len(self._order)
        return space.map(lambda x: self.joined(names[x], x.size, x.name).reshape(count, *x.shape))

    def observations(self, space: Space) -> Any:
        """Raises for values far outside a Box: swapped columns, other units or a sentinel."""
        obs = self.tree("obs", space)
        for leaf in (x for x in space.leaves if x.kind == "box"):
            values = leaf.pick(obs).reshape(len(self._order), -1)
            low, high = (x.astype(np.float64).ravel() for x in (leaf.low, leaf.high))
            with np.errstate(invalid="ignore"):
                margin = BOUND_TOLERANCE * np.where(
                    leaf.bounded.ravel(), high - low, np.ptp(values, axis=0)
                )
                is_far = (values < low - margin) | (values > high + margin)
            for row, entry in np.argwhere(is_far)[:1]:
                raise UpslopeError(
                    f"{self.where('obs', leaf, entry, row)}: {values[row, entry]:g} is outside the "
                    f"bounds {low[entry]:g} to {high[entry]:g} of {leaf.name}. Correct the value, "
                    "the order of the columns, or the space."
                )
        return obs

    def refuse_stray_flags(self, ends: Any, name: Any) -> None:
        """Raise for an end flag on an episode's first row, or on two rows running."""
        is_stray = ends & ~self.is_last & np.roll(ends | self.is_last, 1)
        if is_stray.any():
            raise UpslopeError(
                f"{self._cells.table.place(self._order[is_stray.argmax()], str(name))}: flags cut "
                f"{is_stray.sum():,} single rows off the {self.is_last.sum():,} episodes. A flag "
                "belongs on an episode's last row. Is it inverted or repeated, or order missing? "
                "If the flags are right, they tell the episodes apart: give each its own number "
                "in episode, or leave episode out."
            )

    def flags(self, name: Any) -> Any:
        if name is None:
            return np.zeros(len(self._order), bool)
        return self.joined([str(name)], 1, "A flag", are_flags=True)[:, 0]

    def mask(self, given: Any, layout: MaskLayout) -> Any:
        if not layout.size:
            raise UpslopeError("The actions have no choices to mask. Leave mask out.")
        if not isinstance(given, Mapping):
            flat = self.joined(_names(given), layout.size, "The mask", are_flags=True)
            return layout.read(flat, (len(flat),))
        mask = np.ones((len(self._order), layout.size), bool)
        spans = {key_of(leaf.path): span for leaf, span in layout.slices.items()}
        for key, names in (x for x in _flattened(given) if x[1] is not None):
            if (span := spans.get(key)) is None:
                raise unknown_key(key, spans, "action")
            size = span.stop - span.start
            mask[:, span] = self.joined(_names(names), size, f"The mask of {key}", are_flags=True)
        return mask

    def where(self, field: str, leaf: Leaf | None, entry: int, row: int) -> str:
        own = self._names[field][leaf] if leaf else [self.singles[field]]
        return self._cells.table.place(self._order[row], own[min(entry, len(own) - 1)])


def _ordered(cells: Cells, columns: Columns) -> tuple[Any, Any, Any]:
    """The rows by episode and time. In that order, flags for episodes' ends and for gaps."""
    count, name = len(cells.table.frame), str(columns.order)
    keys = [cells.groups(x) for x in reversed(_names(columns.episode))]
    readings = [np.arange(count)] if columns.order is None else cells.times(name)
    order, *others = (np.lexsort([times, *keys]) for times in readings)
    for other in (x for x in others if (x != order).any()):
        row = order[(other != order).argmax()]
        raise UpslopeError(
            f"{cells.table.place(row, name)}: {cells.table.frame[name].iloc[row]} could have the "
            "year, the day or the month first, which decides the order. Write it as 2025-01-31."
        )
    same_episode = np.ones(count - 1, bool)
    for key in keys:
        same_episode &= np.diff(key[order]) == 0
    intervals = [np.diff(times[order]) for times in readings]
    for row in np.flatnonzero(same_episode & (intervals[0] == 0)):
        raise UpslopeError(
            f"{cells.table.place(order[row + 1], name)} repeats the time of another row of its "
            "episode. Remove one, or name the columns that tell them apart in episode."
        )
    if columns.order is None:
        return order, np.append(~same_episode, True), np.zeros(count, bool)
    _refuse_wrapping(cells, name, order, same_episode, intervals[0])
    is_gap = min((_gaps(x, same_episode) for x in intervals), key=np.count_nonzero)
    if is_gap.any():
        warnings.warn(
            f"{cells.table.place(order[is_gap.argmax() + 1], name)} follows a gap in time. "
            f"Episodes are truncated at each of the {is_gap.sum():,} gaps.",
            UpslopeWarning,
            stacklevel=4,
        )
    return order, np.append(~same_episode, True), np.append(is_gap, False)


def _refuse_wrapping(
    cells: Cells, name: str, order: Any, same_episode: Any, intervals: Any
) -> None:
    """Raise if sorting would only swap an episode's two halves, as a clock does at midnight."""
    if (kind := cells.time_kind(name)) == "date" or not same_episode.any():
        return
    episode, is_swap = np.cumsum(~same_episode), same_episode & (np.diff(order) < 0)
    swaps, steps = (np.bincount(episode, x)[episode] for x in (is_swap, same_episode))
    is_wrapped = is_swap & (swaps == 1) & (steps > 1)
    is_wrapped &= (kind == "clock") | (intervals > _WRAP * np.median(intervals[same_episode]))
    for row in order[np.flatnonzero(is_wrapped)[:1]]:
        raise UpslopeError(
            f"{cells.table.place(row, name)}: {cells.table.frame[name].iloc[row]} is written after "
            "greater values of its episode, as if the time had started again. Write whole dates, "
            "as in 2025-01-31 14:00, or leave order out if the rows are in order."
        )


def _gaps(intervals: Any, same_episode: Any) -> Any:
    """In a log with a regular interval, where rows are missing."""
    usual = np.median(intervals[same_episode]) if same_episode.any() else 0
    is_regular = abs(intervals[same_episode] - usual) <= 0.2 * usual
    return (
        same_episode
        & (intervals > _GAP * usual)
        & (is_regular.sum() >= _REGULAR_SHARE * same_episode.sum())
    )


def _names(given: Any) -> list[str]:
    """Every column's name in a nested value."""
    if isinstance(given, Mapping):
        return _names(list(given.values()))
    if isinstance(given, str) or not np.iterable(given):
        return [] if given is None else [str(given)]
    return [name for part in given for name in _names(part)]


def _flattened(given: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        for key, part in given.items():
            yield from _flattened(part, (*path, key))
    else:
        yield key_of(path), given


def _by_leaf(field: str, given: Any, space: Space) -> dict[Leaf, list[str]]:
    leaves = {key_of(leaf.path): leaf for leaf in space.leaves}
    if isinstance(space.gym, gym.spaces.Tuple) and isinstance(given, list | tuple):
        given = dict(enumerate(given))
    by_key = dict(_flattened(given))
    if "" in by_key and "" not in leaves:
        raise UpslopeError(
            f"The {space.name} is nested, so {field} must be a dict of column names with the keys "
            f"{', '.join(leaves)}."
        )
    for key in by_key.keys() - leaves.keys():
        raise unknown_key(key, leaves, space.name)
    for key in sorted(leaves.keys() - by_key.keys()):
        raise UpslopeError(f"{field} names no column for {leaves[key].name}.")
    return {leaf: _names(by_key[key]) for key, leaf in leaves.items()}


def _unbounded(names: Any) -> gym.Space[Any]:
    if isinstance(names, Mapping):
        return gym.spaces.Dict({key: _unbounded(x) for key, x in names.items()})
    return gym.spaces.Box(-np.inf, np.inf, (len(_names(names)),))
