"""A count that keeps rising past 2**32 without JAX's 64-bit mode."""

from typing import Any, NamedTuple

import numpy as np


class Counter(NamedTuple):
    """A 64-bit count, as two uint32 words."""

    high: Any
    low: Any

    @classmethod
    def of(cls, count: int) -> "Counter":
        return cls(np.uint32(count >> 32), np.uint32(count & 0xFFFFFFFF))

    def plus(self, amount: int) -> "Counter":
        """Add less than 2**32, carrying into the high word."""
        low = self.low + np.uint32(amount)
        return Counter(self.high + (low < self.low).astype(np.uint32), low)

    def as_float(self) -> Any:
        """The count in float32, for ratios."""
        return self.high.astype(np.float32) * np.float32(2**32) + self.low.astype(np.float32)

    def __int__(self) -> int:
        return int(self.high) << 32 | int(self.low)
