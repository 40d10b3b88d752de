"""What all runners share: the state of a seed, one learning step, and the form of the results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from upslope.backend.jit import jit_loops
from upslope.backend.programs import Executable, Program
from upslope.config.schedules import Linear
from upslope.core.counter import Counter
from upslope.core.errors import DivergedError, UpslopeError
from upslope.core.interfaces import (
    ITEMS,
    BuiltAgent,
    Hyperparameters,
    JointSpec,
    Mean,
    MetricMeans,
    Metrics,
)
from upslope.core.named_array import NamedArray
from upslope.core.prng import as_key
from upslope.core.sharding import replicate, shard
from upslope.core.transitions import Rollout
from upslope.envs.vector_env import EnvCall

CHUNK_SECONDS = 0.25  # Long enough to hide the loop's cost, short enough for Ctrl-C.

RESTARTS = "env/restarts"
"""The measure whose count is the number of environments rebuilt after a crash."""

UNSPLIT = "all"
"""The key of a chunk's seconds before their split is known."""

Measures = dict[str, NDArray[np.float64]]
"""For each quantity, rows that each hold a count of values, their mean, and their variance."""


class RunState(NamedTuple):
    """All that one seed needs in order to go on."""

    agent: Any
    root_key: Any
    """The raw form of the key from which every draw derives, with the iteration."""
    iteration: Counter
    saw_masks: Any
    """Whether any action was ever ruled out."""
    env_state: Any
    """The environments and the actor's carry, when they are arrays. Otherwise `None`."""
    replay: Any = None

    @property
    def is_spent(self) -> bool:
        """Whether the replay buffer has been donated to a later state."""
        return any(x.is_deleted() for x in jax.tree.leaves(self.replay))

    def detached(self) -> "RunState":
        """With the replay buffer as arrays, where it was a part of several seeds' stack."""
        return self._replace(replay=jax.tree.map(jnp.asarray, self.replay))


class LearnResult(NamedTuple):
    """The result of one iteration."""

    state: RunState
    measures: NamedArray
    """For each metric: the count of values, their mean, and a variance of 0."""
    items: Metrics
    finite: Array
    """Whether the metrics and the policy's weights are all finite."""


class Chunk(NamedTuple):
    """The result of a few iterations."""

    state: RunState
    measures: Measures
    seconds: dict[str, float]
    """Time spent in "learn", and in "env" and "act" or else in "wait". Or all in `UNSPLIT`."""
    compile_seconds: float = 0.0
    """Time spent waiting for a program that was compiling meanwhile."""


class Runner(Protocol):
    """Advances several seeds. Only the replay buffer changes in place, spending the old state."""

    @property
    def longest_chunk(self) -> int:
        """The most iterations that one `advance` can make."""

    @property
    def chunk_seconds(self) -> float:
        """How long one `advance` should last."""

    def start(self, seed: int, snapshot: Any | None) -> RunState:
        """The state of a new seed, which acts like `snapshot` if one is given."""

    def prepare(self, seeds: Sequence[int], states: Sequence[RunState], resumes: int) -> None:
        """Compile, and open whatever `advance` needs. Each resume meets new episodes."""

    def reschedule(self, schedules: "Schedules") -> None:
        """Use these schedules from the next `advance` on."""

    def call(self, index: int, request: EnvCall) -> list[Any]:
        """Apply a request to the training environments of the seed at this index."""

    def advance(
        self, states: Sequence[RunState], counts: Sequence[int], stopping: Callable[[], bool]
    ) -> Iterator[Chunk]:
        """Run `counts` iterations of each seed. Raises `Abandoned` if it heeds `stopping`."""

    def close(self) -> None:
        """Release environments and threads."""


class Abandoned(Exception):  # noqa: N818
    """A rollout was dropped because the run is stopping."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedules:
    """The schedule of every hyperparameter, as one input of the program."""

    names: tuple[str, ...] = field(metadata={"static": True})
    lines: Any
    """Per hyperparameter: the start, the end, the iterations between them, and those before."""

    @classmethod
    def of(
        cls,
        schedules: Mapping[str, Linear],
        iterations: int,
        total: int = 0,
        spans: Mapping[str, tuple[float, float]] | None = None,
    ) -> "Schedules":
        """Lay schedules over `iterations`, or each of those in `spans` between its own two.

        In a run with a greater `total`, a schedule that would have stopped all learning spans that.
        """

        def row(name: str, line: Linear) -> tuple[float, ...]:
            first, last = (spans or {}).get(name, (0, iterations))
            stops = name.endswith(("learning_rate", "clip_range")) and not line.end
            span = total - first if stops and total > last else line.fraction * (last - first)
            return line.start, line.end, max(span, 1e-9), first

        lines = [row(name, line) for name, line in schedules.items()]
        return cls(tuple(schedules), np.array(lines, np.float32).reshape(-1, 4))

    def at(self, iterations_made: Any) -> Hyperparameters:
        """The hyperparameters at a point in the run."""
        start, end, span, first = self.lines.T
        values = start + (end - start) * ((iterations_made - first) / span).clip(0, 1)
        return dict(zip(self.names, values, strict=True))


class Keys(NamedTuple):
    """The keys of one iteration."""

    act: Array
    env: Array
    learn: Array
    init: Array

    @classmethod
    def of(cls, root_key: Any, iteration: Counter) -> "Keys":
        """Keys depend on the iteration alone, so it does not matter where chunks are cut."""
        key = jax.random.fold_in(
            jax.random.fold_in(as_key(root_key), iteration.high), iteration.low
        )
        return cls(*jax.random.split(key, 4))


class DonatingJit:
    """`jit_loops` for a function of a `RunState` and more. Only the replay buffer is donated.

    `parts` are as for a `Program`.
    """

    def __init__(self, function: Callable[..., Any], *parts: Any) -> None:
        def program(replay: Any, state: RunState, *arguments: Any) -> Any:
            return function(state._replace(replay=replay), *arguments)

        self._program = Program(jit_loops(program, donate_argnums=0), *parts or [function])

    def __call__(self, state: RunState, *arguments: Any) -> Any:
        """Run the function, which leaves `state` spent."""
        return self._program.jitted(*_split_replay(state), *arguments)

    def compile(self, state: RunState, *arguments: Any) -> "Donating":
        return Donating(self._program.compile(*_split_replay(state), *arguments))

    def trace(self, state: RunState, *arguments: Any) -> Any:
        return self._program.jitted.trace(*_split_replay(state), *arguments)

    def lower(self, state: RunState, *arguments: Any) -> Any:
        return self.trace(state, *arguments).lower()


class Donating:
    """A `DonatingJit` that has been compiled for arguments of certain shapes."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self.wait = executable, executable.wait

    def __call__(self, state: RunState, *arguments: Any) -> Any:
        return self._executable(*_split_replay(state), *arguments)


def _split_replay(state: RunState) -> tuple[Any, RunState]:
    return state.replay, state._replace(replay=None)


def start_state(
    agent: BuiltAgent | JointSpec, root_key: Any, schedules: Schedules, snapshot: Any | None
) -> RunState:
    """A new seed's state, without `env_state`."""
    zero = Counter.of(0)
    state = agent.init(Keys.of(root_key, zero).init, schedules.at(np.float32(0)), snapshot)
    return RunState(state, root_key, zero, np.False_, None, agent.init_replay())


def learn(
    agent: BuiltAgent,
    state: RunState,
    rollout: Rollout | None,
    schedules: Schedules,
    *,
    by_item: bool = False,
) -> LearnResult:
    """Learn from a rollout, or with none from stored data, and count the iteration."""
    hyperparameters = schedules.at(state.iteration.as_float())
    key = Keys.of(state.root_key, state.iteration).learn
    sharded: Any = rollout and shard_rollout(rollout)
    learned, replay, metrics = agent.learn(
        state.agent, state.replay, sharded, hyperparameters, key, by_item=by_item
    )
    measures, items, finite = measured(metrics, agent.policies(learned))
    saw_masks = state.saw_masks | ~rollout.mask.all() if rollout else state.saw_masks
    state = state._replace(
        agent=replicate(learned),
        iteration=state.iteration.plus(1),
        saw_masks=saw_masks,
        replay=replay,
    )
    return LearnResult(state, measures, items, finite)


def measured(metrics: MetricMeans, policies: Any) -> tuple[NamedArray, Metrics, Array]:
    """The measures, the losses by item, and whether those and the policies are finite."""
    means, items = {}, {}
    for name, metric in metrics.items():
        value, count = metric if isinstance(metric, Mean) else (metric, 1)
        if name.startswith(ITEMS):
            items[name.removeprefix(ITEMS)] = value
        else:
            means[name] = count, value, 0
    measures = NamedArray.of(means)
    arrays = jax.tree.leaves((measures, items, policies))
    floats = [x.ravel() for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return measures, items, _are_finite(floats)


def _are_finite(vectors: Sequence[Array]) -> Array:
    """Tests sums that cannot overflow: on CPU, XLA vectorises those but not `all`."""
    padding = jnp.zeros(-sum(map(len, vectors)) % 32, jnp.float32)
    return jnp.isfinite((jnp.concatenate([*vectors, padding]).reshape(32, -1) / 64).sum(0)).all()


def measures_in(table: NamedArray) -> Measures:
    """One row for each quantity of a table [quantity, 3]."""
    return dict(zip(table.labels, np.asarray(table.values, np.float64)[:, None], strict=True))


def joined(parts: Sequence[Measures]) -> Measures:
    """Concatenate the rows of several sets of measures."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([x[name] for x in parts if name in x]) for name in names}


def shard_rollout(rollout: Rollout) -> Rollout:
    """On several devices, give each the rows of its own environments."""
    rows: Rollout = shard(rollout._replace(carry=None), 1)
    return rows._replace(carry=shard(rollout.carry, 0))


def divergence_error(steps: int) -> UpslopeError:
    """The error for non-finite weights or losses."""
    return DivergedError(
        f"Training diverged by step {steps:,}: a loss or a weight is not "
        "finite, and the update was discarded. Look for enormous observations or rewards, a "
        "learning_rate that is too high, or a loss of your own with a NaN value or gradient."
    )
