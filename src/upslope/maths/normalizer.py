"""Running standardization of observations, with a scale that outliers do not set."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LINEAR_RANGE = 10.0
"""Standard scores (z-scores) beyond this grow logarithmically."""
_LARGEST_SCORE = 100.0
_OUTLIER_DISTANCE = 10.0
_OUTLIER_SHARE = 0.05
"""Values that are more common than this are no outliers, unless they are one sentinel."""
_SENTINEL_DISTANCE = 100.0
_INFLATION, _MAX_OUTLIERS = 30.0, 100
_QUANTILE_ROWS = 64
_NUMBERS_AT_ONCE = 2**20
_RELATIVE_ROUNDING = 1e-7
_FARTHEST = 1e18  # Its square still fits in float32.


class Group(NamedTuple):
    """The weighted moments of a subset of the samples, for each entry."""

    share: Array
    mean: Array
    variance: Array
    deviation: Array
    """The mean absolute deviation, which merging only approximates."""

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Group":
        """The moments of weighted values [n, ...]. A value of weight 0 may be anything."""
        share = weights.sum(axis=0)
        weights = weights / jnp.maximum(share, 1e-30)[None]
        # Sums about one of the values are accurate far from 0, and exact for a constant.
        origin = jnp.where(share > 0, jnp.where(weights > 0, values, -jnp.inf).max(axis=0), 0)
        gaps = jnp.where(weights > 0, values - origin[None], 0)
        shift = (weights * gaps).sum(axis=0)
        gaps = abs(gaps - shift[None])
        return cls(share, origin + shift, (weights * gaps * gaps).sum(0), (weights * gaps).sum(0))

    def merged(self, other: "Group") -> "Group":
        """The moments of the union of two groups (Chan et al. 1979)."""
        share = self.share + other.share
        part = other.share / jnp.maximum(share, 1e-30)
        shift = jnp.where(part > 0, other.mean - self.mean, 0)
        mean = jnp.where(self.share > 0, self.mean + part * shift, other.mean)
        other_variance = other.variance + (1 - part) * shift * shift
        ours = jnp.maximum(self.deviation, part * abs(shift))
        theirs = jnp.maximum(other.deviation, (1 - part) * abs(shift))
        variance = self.variance + part * (other_variance - self.variance)
        return Group(share, mean, variance, ours + part * (theirs - ours))

    @property
    def size(self) -> Array:
        """A typical distance from the mean. Unlike the standard deviation, sparseness keeps it."""
        return jnp.maximum(self.variance / jnp.maximum(self.deviation, 1e-30), self.variance**0.5)

    @property
    def frequency(self) -> Array:
        """The share of the samples that set the size, if those are rare."""
        return self.deviation / jnp.maximum(4 * self.size, 1e-30)

    def times(self, weight: Array) -> "Group":
        """The same moments, with `share` multiplied by `weight`."""
        return self._replace(share=weight * self.share)

    def is_constant(self, rounding: ArrayLike) -> Array:
        """Whether the samples differ by no more than rounding would."""
        return self.size <= _RELATIVE_ROUNDING * abs(self.mean) + rounding


class Normalizer(NamedTuple):
    """The mean and the scale of each entry, over all samples so far but the outliers.

    The scale is the standard deviation, or for a sparse entry about a quarter of its rare values.
    The least and the greatest value are held apart and judged again at every update, since
    nothing tells an outlier that comes first. Any other sample is judged on arrival. If outliers
    get in all the same, the bulk of the later samples shows it, and takes the place of all.
    """

    mean: Array
    scale: Array
    limit: Array
    """The largest score. It is 0 for an entry that has never varied."""
    summary: Array
    """[14, ...]: the size; the `Group` between the extremes; their two values; their two shares;
    the bulk's `Group`; and the share that has missed the bulk."""

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Normalizer":
        """A normalizer that leaves small values unchanged until the first samples arrive."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros, zeros + 1, zeros + _LARGEST_SCORE, jnp.stack([zeros] * 14))

    @classmethod
    def of_moments(cls, mean: Array, std: Array) -> "Normalizer":
        """The normalizer that Gaussian samples with these moments would give."""
        zeros = jnp.zeros_like(mean)
        inner, ends = Group(zeros + 1, mean, std * std, 0.8 * std), jnp.stack([mean, mean])
        return cls.empty(mean.shape)._summarized(inner, ends, 0 * ends, 0)  # noqa: SLF001

    def including(self, batch: Array, before: Array, rounding: ArrayLike = 1e-15) -> "Normalizer":
        """Add samples [..., *shape] to a count of `before` earlier ones.

        A difference below `rounding` does not count as variation.
        """
        lead = batch.shape[: batch.ndim - self.mean.ndim]
        rows = jax.lax.collapse(batch.astype(jnp.float32)[None], 0, len(lead) + 1)
        rows = rows.clip(-_FARTHEST, _FARTHEST)
        most = max(1, min(rows.size // _NUMBERS_AT_ONCE, len(rows) // _QUANTILE_ROWS))
        count = next(n for n in range(most, 0, -1) if len(rows) % n == 0)
        parts = rows.reshape(count, -1, *rows.shape[1:])

        def add(i: Array, current: Normalizer) -> Normalizer:
            return Normalizer._including(
                current, parts[i], before + jnp.float32(i) * parts.shape[1], rounding
            )

        # The barrier keeps even one part in a loop, whose small kernels XLA runs more cheaply.
        merged: Normalizer = jax.lax.fori_loop(0, jax.lax.optimization_barrier(count), add, self)
        return merged

    def _including(self, rows: Array, before: Array, rounding: ArrayLike) -> "Normalizer":
        fresh = len(rows) / (before + len(rows))
        mean, summary = jax.lax.cond(
            self._is_heavy_tailed.any(),
            lambda: self._with_bulk(rows, fresh, rounding),
            lambda: (self.mean, self.summary),
        )
        return Normalizer._merged(self._replace(mean=mean, summary=summary), rows, before, rounding)

    @property
    def _is_heavy_tailed(self) -> Array:
        return self.scale <= self.summary[0] / 2

    def _with_bulk(self, rows: Array, fresh: Array, rounding: ArrayLike) -> tuple[Array, Array]:
        """The mean and the summary, with rows added to the bulk: those far nearer than the size.

        It takes over once it holds half of all samples, and varies more often than it is missed.
        Only a few outliers may have set the size, so an entry whose variance learning has lowered
        keeps its scale.
        """
        size, inner, ends, shares = self._parts
        bulk, missed = Group(*self.summary[9:13]), self.summary[13]
        center, radius = jnp.where(bulk.share > 0, bulk.mean, rows[0]), size / _INFLATION
        takes_over = (bulk.share > 0.5) & ~bulk.is_constant(rounding) & self._is_heavy_tailed
        takes_over &= missed <= bulk.share * jnp.minimum(bulk.frequency, _OUTLIER_SHARE)
        takes_over &= inner.share * inner.frequency * len(rows) <= _MAX_OUTLIERS * fresh
        covered = shares * (abs(ends - center[None]) <= radius[None])
        whole = bulk._replace(share=inner.share + covered.sum(axis=0))
        refitted = jnp.stack([bulk.size, *whole, *ends, *(shares - covered)])
        head = jnp.where(takes_over[None], refitted, self.summary[:9])

        is_inside = abs(rows - center[None]) <= radius[None]
        grown = bulk.times(1 - fresh).merged(Group.of(rows, is_inside * fresh / len(rows)))
        missed = (1 - fresh) * missed + fresh * (~is_inside).mean(axis=0)
        goes_on = (missed <= grown.share) & ~takes_over
        tail = jnp.where(goes_on[None], jnp.stack([*grown, missed]), 0)
        return jnp.where(takes_over, bulk.mean, self.mean), jnp.concatenate([head, tail])

    @property
    def _parts(self) -> tuple[Array, Group, Array, Array]:
        return self.summary[0], Group(*self.summary[1:5]), self.summary[5:7], self.summary[7:9]

    def _merged(self, rows: Array, before: Array, rounding: ArrayLike) -> "Normalizer":
        fresh = len(rows) / (before + len(rows))
        size, inner, ends, shares = self._parts
        inner = inner.times(1 - fresh)
        values = jnp.concatenate([rows, jnp.where(before > 0, ends, rows[:1])])
        weights = jnp.concatenate([jnp.full_like(rows, fresh / len(rows)), (1 - fresh) * shares])
        low, high = values.min(axis=0), values.max(axis=0)
        is_low, is_inner = values == low[None], (values > low[None]) & (values < high[None])
        shares = jnp.stack([(weights * x).sum(axis=0) for x in (is_low, ~is_low & ~is_inner)])
        is_near = abs(values - self.mean[None]) <= _OUTLIER_DISTANCE * size[None]
        left_out = 1 - inner.share - shares.sum(0) - (weights * (is_inner & is_near)).sum(0)
        # With no size yet, or once too much lies far out, the batch itself says what is usual.
        is_open = (size == 0) | (left_out > _OUTLIER_SHARE)
        is_near = jax.lax.cond(
            (is_open[None] & is_inner & ~is_near).any(),
            lambda: is_near | (is_open[None] & _is_usual(values, rows)),
            lambda: is_near,
        )
        inner = inner.merged(Group.of(values, weights * (is_inner & is_near)))
        return self._summarized(inner, jnp.stack([low, high]), shares, rounding)

    def _summarized(
        self, inner: Group, ends: Array, shares: Array, rounding: ArrayLike
    ) -> "Normalizer":
        """An extreme counts if it is common and no sentinel, or near the rest.

        Where the rest is constant, the nearer extreme says what is near.
        """

        def with_ends(counted: Array) -> Group:
            zeros = jnp.zeros_like(inner.mean)
            low, high = (Group(shares[i] * counted[i], ends[i], zeros, zeros) for i in range(2))
            return inner.merged(low).merged(high)

        # An extreme that has counted gets twice the margin, or the scale would oscillate.
        margin = 1 + (abs(ends - self.mean[None]) <= _OUTLIER_DISTANCE * self.summary[:1])
        is_far = abs(ends - inner.mean[None]) > margin * _SENTINEL_DISTANCE * inner.size[None]
        is_common = (shares > _OUTLIER_SHARE) & ~(
            is_far & (2 * margin * shares < inner.share[None])
        )
        core = with_ends(is_common)
        gaps = abs(ends - core.mean[None])
        differs = gaps > 4 * (_RELATIVE_ROUNDING * abs(core.mean) + rounding)[None]
        nearer = jnp.minimum(*jnp.where(differs, gaps, jnp.inf))
        reach = _OUTLIER_DISTANCE * jnp.where(core.is_constant(rounding), nearer, core.size)
        whole = with_ends(is_common | (gaps <= reach[None]))
        is_constant = whole.is_constant(rounding)
        bulk = jnp.where(self._is_heavy_tailed[None], self.summary[9:], 0)
        return Normalizer(
            whole.mean,
            jnp.where(is_constant, 1, jnp.maximum(whole.variance**0.5, whole.size / 2)),
            jnp.where(is_constant, 0, jnp.float32(_LARGEST_SCORE)),
            jnp.stack([whole.size, *inner, *ends, *shares, *bulk]),
        )

    def __call__(self, values: Array) -> Array:
        """Standard scores [..., *shape], compressed in the tails so that none swamps a layer."""
        mean, factor, limit = (
            jax.lax.broadcast_to_rank(x, values.ndim)
            for x in (self.mean, 1 / self.scale, self.limit)
        )
        return compressed((values.astype(jnp.float32) - mean) * factor, limit)


def compressed(scores: Array, limit: ArrayLike = _LARGEST_SCORE) -> Array:
    """Standard scores that grow logarithmically beyond the linear range, up to a limit."""
    tail = jnp.log(jnp.maximum(abs(scores) - (LINEAR_RANGE - 1), 1))
    bound = jnp.minimum(LINEAR_RANGE + tail, limit)
    return scores.clip(-bound, bound)


def _is_usual(values: Array, rows: Array) -> Array:
    """Whether each value is near the middle 80% of some rows. Where that is one point, all are."""
    ordered = jnp.sort(rows[:: -(-len(rows) // _QUANTILE_ROWS) | 1], axis=0)
    low, high = ordered[len(ordered) // 10][None], ordered[-1 - len(ordered) // 10][None]
    return (low == high) | (abs(values - (low + high) / 2) <= _OUTLIER_DISTANCE * (high - low) / 2)
