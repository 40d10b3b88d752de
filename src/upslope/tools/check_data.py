"""Looking through a data set for what would spoil learning from it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from upslope.core.leaf import Leaf
from upslope.core.observation_keys import key_of
from upslope.data.dataset import Dataset, contents_of, time_limit_warning

_BINS, _MOST_SHOWN = 20, 12
_LEAST_COVERAGE, _FEW_TRANSITIONS = 0.5, 1_000


def action_coverage(data: Dataset) -> dict[str, float]:
    """By action key, the share of its choices, or of 20 equal parts of its range, in the log.

    It is the mean over entries. A choice that is never legal does not count, nor does an unbounded
    entry.
    """
    spaces, steps, _ = contents_of(data)
    legal, start, found = steps.mask[steps.acted].any(axis=0), 0, dict[str, float]()
    for leaf in spaces.action.leaves:
        values = leaf.pick(steps.action)[steps.acted].reshape(len(data), leaf.size).T
        if leaf.kind == "box":
            shares = _box_coverage(leaf, values)
        else:
            own = legal[start : (start := start + int(leaf.counts.sum()))]
            counts = map(np.sum, np.split(own, leaf.counts.cumsum()[:-1]))
            shares = [len(np.unique(x)) / n for x, n in zip(values, counts, strict=True)]
        found |= {key_of(("action", *leaf.path)): float(np.mean(shares))} if shares else {}
    return found


def _box_coverage(leaf: Leaf, values: Any) -> list[float]:
    is_ranged = leaf.bounded.ravel() & leaf.free
    counts = (np.histogram(x.clip(-1, 1), _BINS, (-1, 1))[0] for x in values[is_ranged])
    return [np.count_nonzero(x) / _BINS for x in counts]


def data_warnings(data: Dataset, coverage: dict[str, float]) -> Iterator[tuple[str, str]]:
    """The kind and the message of each finding."""
    _, steps, has_rewards = contents_of(data)
    if message := time_limit_warning(data):
        yield "time-limit", message
    lengths = data.lengths
    is_cut = contents_of(data).sums(steps.truncated) > 0
    is_at_limit = lengths == lengths.max()
    is_early = is_cut & ~is_at_limit
    if has_rewards and not steps.terminated.any() and is_early.mean() > 0.5 and len(lengths) > 2:
        yield (
            "endings",
            (
                f"Every episode is truncated, at lengths from {lengths.min():,} to "
                f"{lengths.max():,}, which do not look like a time limit. If some ended for good, "
                "as by a failure, read them as terminated, or their endings will seem harmless."
            ),
        )
    for key in (x for x in coverage if coverage[x] <= _LEAST_COVERAGE):
        yield (
            "coverage",
            (
                f"The log covers {coverage[key]:.0%} of {key}. It says nothing of the rest, so a "
                "policy that is learned from it alone keeps to that part."
            ),
        )
    if has_rewards and np.ptp(steps.reward[steps.acted]) == 0 and not steps.terminated.any():
        yield "reward", "All rewards are equal and nothing terminates, so no action is better."
    if len(data) < _FEW_TRANSITIONS:
        yield "size", f"{len(data):,} transitions are few to learn from. Log more if you can."


def summary_of(data: Dataset, coverage: dict[str, float]) -> Iterator[str]:
    lengths, returns = data.lengths, data.returns
    terminated = int(contents_of(data).steps.terminated.sum())
    yield (
        f"Episodes: {len(lengths):,}, of {lengths.min():,} to {lengths.max():,} transitions, "
        f"{len(data):,} in all. {terminated:,} terminate, and the rest are truncated"
    )
    yield (
        "Returns: no rewards were read"
        if returns is None
        else f"Returns: {returns.mean():.5g} on average, "
        f"from {returns.min():.5g} to {returns.max():.5g}"
    )
    spaces, steps, _ = contents_of(data)
    for leaf in (x for x in spaces.observation.declared_leaves if 0 < x.size <= _MOST_SHOWN):
        values = leaf.pick(steps.obs).reshape(-1, leaf.size).T
        ranges = (f"{x.min():.5g} to {x.max():.5g}" for x in values)
        yield f"Range of {leaf.name}: {', '.join(ranges)}"
    yield from (f"Coverage of {key}: {share:.0%}" for key, share in coverage.items())
