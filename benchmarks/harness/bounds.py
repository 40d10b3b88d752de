"""The check behind a benchmark's exit code."""

import statistics
from collections.abc import Sequence

from benchmarks.results import median_and_range


def judge(title: str, ratios: Sequence[float], target: float, *, at_most: bool = False) -> bool:
    """Print a ratio beside its target, and say whether its median meets that."""
    median = statistics.median(ratios)
    met = median <= target if at_most else median >= target
    bound = f"{'at most' if at_most else 'at least'} {target:.2f}"
    print(f"  {title}: {median_and_range(ratios, 2)}; target {bound}: {'met' if met else 'MISSED'}")
    return met
