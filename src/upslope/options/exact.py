"""What can be solved for when the dynamics are known. All of it is NumPy, in float64.

`transitions` is the probability of each next state, [states, actions, states].
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from upslope.agents.options import spectra
from upslope.config.convert import convert
from upslope.core.errors import UpslopeError

Floats = NDArray[np.float64]

MOST_DIFFUSION_STATES = 500
"""Diffusion time solves a linear system for every target."""
_NO_GAIN = 1e-9


class Eigenoptions(NamedTuple):
    """One option for each direction, all [options, states]."""

    actions: NDArray[np.intp]
    stops: NDArray[np.bool_]
    """An option may start wherever it does not stop."""
    values: Floats


def successor_matrix(transitions: ArrayLike, gamma: float = 0.9) -> Floats:
    """(I - γP)⁻¹ for uniformly random actions: each state's discounted visits to every state."""
    walk = _checked(transitions).mean(axis=1)
    return np.asarray(np.linalg.inv(np.eye(len(walk)) - _discount(gamma) * walk), float)


def directions(successors: ArrayLike, count: int, previous: ArrayLike | None = None) -> Floats:
    """Unit directions [count, n] from rows of successors [states, n]: v₁, -v₁, v₂, -v₂ and so on.

    The v are the right singular vectors after the first. Given the `previous` directions, each
    slot keeps the one nearest to what it had, whatever the order and the signs have become.
    """
    rows, count = _array(successors, "successors", 2), convert(count, int, "count")
    if count % 2 or not 0 < count < 2 * min(rows.shape):
        raise UpslopeError(
            f"count must be even, since each direction comes with its opposite, and from 2 to "
            f"{2 * min(rows.shape) - 2:,} for {len(rows):,} states with {rows.shape[1]:,} "
            f"features. It is {count}."
        )
    vectors = spectra.leading_vectors(rows, count // 2, np)
    if previous is None:
        return np.stack([vectors, -vectors], axis=1).reshape(count, -1)
    if (before := _array(previous, "previous", 2)).shape != (count, rows.shape[1]):
        raise UpslopeError(f"previous has shape {before.shape}, not {(count, rows.shape[1])}.")
    return np.asarray(spectra.in_slots(vectors, before, np))


def laplacian_directions(transitions: ArrayLike, count: int) -> Floats:
    """As `directions`, from the smoothest eigenvectors of the graph's normalized Laplacian."""
    reaches = _checked(transitions).sum(axis=1)
    edges = np.sign(reaches + reaches.T) * (1 - np.eye(len(reaches)))
    scales = np.maximum(edges.sum(axis=1), 1) ** -0.5
    return directions(np.eye(len(edges)) + scales[:, None] * edges * scales, count)  # 2I - L.


def eigenoptions(
    transitions: ArrayLike,
    directions: ArrayLike,
    *,
    features: ArrayLike | None = None,
    gamma: float = 0.9,
) -> Eigenoptions:
    """Each direction e's best policy for the reward e · (φ' - φ), where stopping is worth 0.

    `features` is φ [states, n]. `None` is one-hot (Machado et al. 2017).
    """
    probs, vectors = _checked(transitions), _array(directions, "directions", 2)
    gamma = _discount(gamma)
    table = np.eye(len(probs)) if features is None else _array(features, "features", 2)
    if table.shape != (len(probs), vectors.shape[1]):
        raise UpslopeError(
            f"These directions have {vectors.shape[1]} entries, and there are {len(probs)} "
            "states. They are another map's, or they need features of shape "
            f"{(len(probs), vectors.shape[1])}."
        )
    heights, flat = table @ vectors.T, probs.reshape(-1, len(probs))
    values, change = np.zeros_like(heights), np.inf
    while change > 1e-14 * abs(heights).max():
        expected = flat @ (heights + gamma * values)
        gains = expected.reshape(*probs.shape[:2], -1) - heights[:, None]
        values, before = gains.max(axis=1).clip(min=0), values
        change = abs(values - before).max()
    return Eigenoptions(gains.argmax(axis=1).T, values.T <= _NO_GAIN, values.T)


def diffusion_time(
    transitions: ArrayLike, options: Eigenoptions | None = None, *, passing: bool = True
) -> float:
    """The mean number of decisions from one state to another, over all pairs.

    Each decision is uniform among the actions and the options that may start. A state counts as
    reached when an option is `passing` through it, or else only when one ends there.
    """
    probs = _checked(transitions)
    size, actions = probs.shape[:2]
    if size > MOST_DIFFUSION_STATES:
        raise UpslopeError(
            f"Diffusion time is limited to {MOST_DIFFUSION_STATES} states, not {size:,}."
        )
    if not isinstance(options, Eigenoptions | None):
        raise UpslopeError("options must be what eigenoptions(transitions, directions) returns.")
    if options and options.stops.shape[1] != size:
        raise UpslopeError(f"The options are for {options.stops.shape[1]} states, not {size}.")
    _require_connected(probs)
    taken, stops = options[:2] if options else (np.zeros((0, size), int), np.zeros((0, size), bool))
    visits = np.linalg.inv(np.eye(size) - probs[np.arange(size), taken] * ~stops[..., None])
    ends, choices = visits * stops[:, None], actions + (~stops).sum(axis=0)
    shares = ~stops / choices
    step = probs.sum(axis=1) / choices[:, None] + np.einsum("os,ose->se", shares, ends)
    total = 0.0
    for target in range(size):
        passes = visits[:, :, target] / visits[:, target, target, None]
        missing = step - passing * (shares * passes).T @ ends[:, target]
        rest = np.delete(np.delete(missing, target, axis=0), target, axis=1)
        total += np.linalg.solve(np.eye(size - 1) - rest, np.ones(size - 1)).sum()
    return float(total / (size * (size - 1)))


def _require_connected(probs: Floats) -> None:
    reaches = probs.any(axis=1) + np.eye(len(probs))
    for _ in range(len(probs).bit_length()):
        reaches = np.sign(reaches @ reaches)
    if not reaches.all():
        start, target = np.argwhere(reaches == 0)[0]
        raise UpslopeError(f"State {start} never reaches state {target}, so there is no mean time.")


def _checked(transitions: ArrayLike) -> Floats:
    probs = _array(transitions, "transitions", 3)
    is_square = len(probs) == probs.shape[2] > 1
    if not (is_square and (probs >= 0).all() and np.allclose(probs.sum(axis=2), 1, atol=1e-5)):
        raise UpslopeError(
            "transitions must be probabilities [states, actions, states] that sum to 1 over the "
            f"last axis, for two or more states. These have shape {probs.shape}."
        )
    return np.asarray(probs / probs.sum(axis=2, keepdims=True))


def _array(values: Any, name: str, axes: int) -> Floats:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        hint = " Call its transitions()." * hasattr(values, "transitions")
        raise UpslopeError(f"{name} must be an array of numbers.{hint}") from None
    if array.ndim != axes or not array.size or not np.isfinite(array).all():
        raise UpslopeError(
            f"{name} must be finite numbers on {axes} axes. It has shape {array.shape}."
        )
    return array


def _discount(gamma: Any) -> float:
    if not 0 <= (number := convert(gamma, float, "gamma")) <= 0.9999:
        raise UpslopeError(f"gamma must be from 0 to 0.9999, not {number}.")
    return float(number)
