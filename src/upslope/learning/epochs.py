"""The on-policy feed: each rollout is shuffled and walked through for some epochs, then dropped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.protocols import Actor, Dials, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.core.trajectory import Trajectory
from upslope.learning.phases import Batch, Phase
from upslope.maths.shuffle import permutations


class Model(NamedTuple):
    """What an algorithm has learned."""

    params: Params
    """By parameter group. Only phases change them by gradient."""
    statistics: Any


class Prepared(NamedTuple):
    """A rollout with its fixed targets."""

    rows: Any
    """[T, B, ...]."""
    memory: Array
    """The recurrent state before each row, [T, B, ...]."""
    metrics: Metrics


class Algorithm(Actor, Protocol):
    """Actions, targets and named losses, with no say in which batches come when."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""

    def init(self, key: Array, dials: Dials, snapshot: Any | None) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""

    def snapshot(self, model: Model) -> Any:
        """All that acting needs."""

    def observe(self, model: Model, trajectory: Trajectory) -> Model:
        """Update running statistics, once per fresh rollout."""

    def prepare(self, model: Model, trajectory: Trajectory, dials: Dials) -> tuple[Model, Prepared]:
        """Work out the targets that stay fixed while the phases run."""

    def phases(self, statistics: Any, dials: Dials) -> Sequence[Phase]:
        """The phases, in the order in which they run."""


class State(NamedTuple):
    """A model and each phase's rule state."""

    model: Model
    rules: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EpochAgent:
    """An algorithm fed in epochs."""

    actor: Algorithm
    spaces: Spaces
    rollout_shape: tuple[int, int]
    window_steps: int
    """The longest run of consecutive rows in a minibatch."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""
        return self.actor.notes

    def init(self, key: Array, dials: Dials, snapshot: Any | None = None) -> State:
        """A fresh state, which acts like `snapshot` if one is given."""
        model = self.actor.init(key, dials, snapshot)
        phases = self.actor.phases(model.statistics, dials)
        return State(model, {phase.name: phase.init(model.params) for phase in phases})

    def snapshot(self, state: State) -> Any:
        """All that acting needs."""
        return self.actor.snapshot(state.model)

    def learn(
        self, state: State, trajectory: Trajectory, dials: Dials, key: Array
    ) -> tuple[State, Metrics]:
        """Run every phase on one fresh rollout."""
        model = self.actor.observe(state.model, trajectory)
        model, prepared = self.actor.prepare(model, trajectory, dials)
        windows = cut_windows(prepared.rows, prepared.memory, self.window_steps)
        params, rules, metrics = model.params, {}, dict(prepared.metrics)
        for index, phase in enumerate(self.actor.phases(model.statistics, dials)):
            params, rules[phase.name], means = run_epochs(
                phase, params, state.rules[phase.name], windows, jax.random.fold_in(key, index)
            )
            metrics.update(means)
        return State(model._replace(params=params), rules), metrics


def cut_windows(rows: Any, memory: Array, longest: int) -> Batch:
    """Cut a rollout [T, B] into equal windows [L, N], padding the last ones in time."""
    steps, num_envs = memory.shape[:2]
    count = math.ceil(steps / longest)
    length = math.ceil(steps / count)
    padding = count * length - steps

    def cut(x: Array, mode: str = "edge") -> Array:
        if padding:
            x = jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), mode=mode)
        x = x.reshape(count, length, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(length, count * num_envs, *x.shape[3:])

    weight = cut(jnp.ones((steps, num_envs), jnp.float32), "constant") if padding else None
    return Batch(jax.tree.map(cut, rows), cut(memory)[0], weight)


def run_epochs(
    phase: Phase, params: Params, rule_state: Any, windows: Batch, key: Array
) -> tuple[Params, Any, Metrics]:
    """Use every window once per epoch, in minibatches as equal as can be, and average the metrics.

    Minibatches that would be a window short are filled with a repeat of weight 0.
    """
    length, total = jax.tree.leaves(windows.rows)[0].shape[:2]
    count = math.ceil(total / max(1, phase.minibatch_size // length))
    size = math.ceil(total / count)
    slots = np.arange(size * count).reshape(size, count).T  # Spare slots fall one per minibatch.
    shuffle_key, step_key = jax.random.split(key)
    order = permutations(shuffle_key, phase.epochs, total)[:, np.minimum(slots, total - 1)]

    names: list[str] = []  # Metrics leave the loop as one array, which compiles faster than many.

    def step(carry: tuple[Params, Any], turn: tuple[Array, Array]) -> tuple[Any, Array]:
        number, picks = turn
        rows, weight = jax.tree.map(lambda x: _take(x, picks, 1), (windows.rows, windows.weight))
        if size * count > total:
            real = (jnp.arange(size) * count + number % count < total).astype(jnp.float32)
            weight = jnp.broadcast_to(real, (length, size)) * (1 if weight is None else weight)
        batch = Batch(rows, _take(windows.memory, picks, 0), weight)
        params, rule_state, metrics = phase.step(
            *carry, batch, jax.random.fold_in(step_key, number)
        )
        names[:] = metrics
        return (params, rule_state), jnp.stack(list(metrics.values()))

    turns = jnp.arange(phase.epochs * count), order.reshape(-1, size)
    (params, rule_state), table = jax.lax.scan(step, (params, rule_state), turns)
    return params, rule_state, dict(zip(names, table.mean(axis=0), strict=True))


def _take(x: Array, picks: Array, axis: int) -> Array:
    return jnp.take(x, picks, axis=axis, mode="clip")
