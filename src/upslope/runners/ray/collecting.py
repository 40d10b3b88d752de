"""A worker's job in every mode but "seeds": step some of the copies, and report each rollout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.compiling import jit, jit_loops
from upslope.core.counter import Counter
from upslope.core.division import Division, Report
from upslope.core.keys import Stream, as_key, key_data, training_seed
from upslope.core.protocols import Actor, Agent
from upslope.core.rollout import Rollout, View
from upslope.core.spaces import Spaces, Tree
from upslope.envs.compiled import CompiledEnv, no_objects
from upslope.envs.host import EnvCall
from upslope.envs.source import Source
from upslope.runners import loop, scan
from upslope.runners.ray.settings import Layout
from upslope.runners.runner import Keys, Measures, Timetable, measures_in


class Brief(NamedTuple):
    """All that the workers of one seed are told when they start."""

    make_agent: Callable[[], Agent]
    source: Source
    timetable: Timetable
    layout: Layout
    seed: int
    iteration: int
    resumes: int = 0
    restarts: int = 0


class Request(NamedTuple):
    """For one rollout. It comes with the learner's orders."""

    iteration: int
    ticket: int
    """Tells apart the requests of one iteration."""
    version: int
    """How often the learner had changed its weights."""


class Piece(NamedTuple):
    """A whole rollout of one worker's copies."""

    rollout: Rollout
    push: Any
    episodes: Measures
    version: int


def division_for(agent: Agent, layout: Layout) -> Division:
    """In step with the learner, workers only act."""
    return agent.divided() if layout.lags else Division(agent)


class Collecting:
    """A replacement starts new episodes, from seeds of its own."""

    def __init__(self, brief: Brief, worker: int, generation: int) -> None:
        agent, workers = brief.make_agent(), brief.layout.workers
        steps, total = agent.rollout_shape
        first, stop = (total * x // workers for x in (worker, worker + 1))
        self._brief, self._division = brief, division_for(agent, brief.layout)
        self._copies = np.arange(first, stop, dtype=np.int32)
        self.rank = np.float32(worker / max(1, workers - 1))
        self._root = key_data(brief.seed, Stream.TRAINING)
        self._held: Any = None
        self._begin, self._report = jit(self._begun), jit_loops(self._reported)
        actor = _AmongAll(agent.actor, None if brief.layout.lags else total)
        share, source = _Share(actor, agent.spaces, (steps, stop - first)), brief.source
        seed = training_seed(brief.seed, brief.iteration, brief.resumes, generation)
        start = seed, brief.iteration * steps, first
        self._collector = (
            _Scanning(share, source.compiled, *start)
            if source.compiled
            else _Looping(share, source, brief.restarts, *start)
        )

    def answer(self, orders: Any, request: Request) -> Piece:
        """Act under the learner's orders for one rollout."""
        if self._held is None:
            self._held = self._division.init_worker(orders, jnp.asarray(self._copies))
        iteration, ticket = Counter.of(request.iteration), np.uint32(request.ticket % 2**32)
        snapshot, keys = self._begin(orders, self._held, self.rank, self._root, iteration, ticket)
        rollout, episodes = self._collector.collect((snapshot, self._copies[0]), keys)
        self._held, *sent = self._report(
            orders, self._held, rollout, self._brief.timetable, iteration, keys.learn
        )
        rollout, push = jax.tree.map(np.asarray, sent)
        return Piece(rollout, push, episodes, request.version)

    def call(self, request: EnvCall) -> list[Any]:
        """The answers of this worker's copies."""
        return self._collector.call(request)

    def close(self) -> None:
        """Close the environments."""
        self._collector.close()

    def _begun(
        self, orders: Any, held: Any, rank: Array, root: Array, iteration: Counter, ticket: Array
    ) -> tuple[Any, Keys]:
        """The snapshot, and keys in their raw form. Workers in step share the key of acting."""
        common = Keys.of(root, iteration)
        keys = Keys(*(jax.random.fold_in(key, ticket) for key in common))
        keys = keys if self._brief.layout.lags else keys._replace(act=common.act)
        return self._division.acting(orders, held, rank), Keys(*map(jax.random.key_data, keys))

    def _reported(
        self,
        orders: Any,
        held: Any,
        rollout: Rollout,
        timetable: Timetable,
        iteration: Counter,
        key: Array,
    ) -> Report:
        dials = timetable.at(iteration.as_float())
        return self._division.report(orders, held, rollout, dials, as_key(key))


@dataclass(frozen=True, eq=False)
class _AmongAll:
    """Acts for a worker's copies at their places in a batch of the `total` width, if there is one.

    A copy then meets the random numbers, the rounding and the member of a team that it would in
    one process. The snapshot comes with the number of the first copy.
    """

    actor: Actor
    total: int | None

    def init_carry(self, num_envs: int) -> Any:
        return self.actor.init_carry(num_envs)

    def act(
        self, snapshot: Any, carry: Any, view: View, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        (snapshot, first), width = snapshot, len(view.first)
        if self.total in (None, width):
            return self.actor.act(snapshot, carry, view, key, explore=explore)
        rows = (jnp.arange(self.total) - first).clip(0, width - 1)
        carry, view = jax.lax.optimization_barrier(jax.tree.map(lambda x: x[rows], (carry, view)))
        results = jax.lax.optimization_barrier(
            self.actor.act(snapshot, carry, view, key, explore=explore)
        )
        own: tuple[Tree, Any, Any] = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, first, width), results
        )
        return own


@dataclass(frozen=True)
class _Share:
    actor: Actor
    spaces: Spaces
    rollout_shape: tuple[int, int]


class _Looping:
    def __init__(
        self, share: _Share, source: Source, restarts: int, seed: int, steps: int, first: int
    ) -> None:
        batch = source.open(share.rollout_shape[1], first_copy=first, restarts=restarts)
        self.close, self.call, self._act = batch.close, batch.call, loop.jit_act(share.actor)
        self._collector = loop.Collector(share, batch, seed, steps, first)

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        act = loop.bound(self._act, jax.device_put(snapshot), keys.act)
        collected = self._collector.collect(act, lambda: False)
        return collected.rollout, collected.measures


class _Scanning:
    def __init__(self, share: _Share, env: CompiledEnv, seed: int, steps: int, first: int) -> None:
        def collect(snapshot: Any, world: scan.World, keys: Keys) -> Any:
            world, rollout, episodes = scan.collect(
                share, env, snapshot, world, Keys(*map(as_key, keys))
            )
            measures = scan.measures_of(episodes, rollout)
            return world, rollout, measures, scan.flaws_in(share.spaces, rollout)

        self._shape, self._steps, self._first = share.rollout_shape, steps, first
        self._collect = jit_loops(collect)
        start = jit(lambda key: scan.start_world(share, env, as_key(key)))
        self._world = start(key_data(seed, Stream.ENVIRONMENTS, first))

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        self._world, rollout, measures, flaws = self._collect(snapshot, self._world, keys)
        scan.refuse_flaws(flaws, self._shape, self._steps, self._first)
        self._steps += self._shape[0]
        return rollout, measures_in(measures)

    def call(self, request: EnvCall) -> list[Any]:
        raise no_objects(request)

    def close(self) -> None:
        """There is nothing to release."""
