"""A worker's job in every mode but "seeds": step some of the copies, and report each rollout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit, jit_loops
from upslope.core.counter import Counter
from upslope.core.interfaces import Actor, ActorLearnerSplit, ActorOutput, BuiltAgent
from upslope.core.prng import Stream, as_key, key_data, training_seed
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep
from upslope.envs.jax_vector import JaxVectorEnv, no_objects
from upslope.envs.spec import EnvSpec
from upslope.envs.vector_env import EnvCall
from upslope.runners import collect_loop, collect_scan
from upslope.runners.base import Keys, Measures, Schedules, measures_in
from upslope.runners.ray.config import Layout


class WorkerConfig(NamedTuple):
    """All that the workers of one seed are told when they start."""

    make_agent: Callable[[], BuiltAgent]
    source: EnvSpec
    schedules: Schedules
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


class RolloutBatch(NamedTuple):
    """A whole rollout of one worker's copies."""

    rollout: Rollout
    push: Any
    episodes: Measures
    version: int


def split_for(agent: BuiltAgent, layout: Layout) -> ActorLearnerSplit:
    """In step with the learner, workers only act."""
    return agent.actor_learner_split() if layout.lags else ActorLearnerSplit(agent)


class RolloutWorker:
    """A replacement starts new episodes, from seeds of its own."""

    def __init__(self, brief: WorkerConfig, worker: int, generation: int) -> None:
        agent, workers = brief.make_agent(), brief.layout.workers
        steps, total = agent.rollout_shape
        first, stop = (total * x // workers for x in (worker, worker + 1))
        self._brief, self._split = brief, split_for(agent, brief.layout)
        self._copies = np.arange(first, stop, dtype=np.int32)
        self.rank = np.float32(worker / max(1, workers - 1))
        self._root = key_data(brief.seed, Stream.TRAINING)
        self._held: Any = None
        self._begin, self._report = jit(self._begun), jit_loops(self._reported)
        actor = _AmongAll(agent.actor, None if brief.layout.lags else total)
        share, source = (
            _Share(actor, agent.spaces, (steps, stop - first), agent.info_keys),
            brief.source,
        )
        seed = training_seed(brief.seed, brief.iteration, brief.resumes, generation)
        start = seed, brief.iteration * steps, first
        self._collector = (
            _Scanning(share, source.compiled, *start)
            if source.compiled
            else _Looping(share, source, brief.restarts, *start)
        )

    def answer(self, weights_for_actor: Any, request: Request) -> RolloutBatch:
        """Act under the learner's orders for one rollout."""
        if self._held is None:
            self._held = self._split.init_worker(weights_for_actor, jnp.asarray(self._copies))
        iteration, ticket = Counter.of(request.iteration), np.uint32(request.ticket % 2**32)
        snapshot, keys = self._begin(
            weights_for_actor, self._held, self.rank, self._root, iteration, ticket
        )
        rollout, episodes = self._collector.collect((snapshot, self._copies[0]), keys)
        self._held, *sent = self._report(
            weights_for_actor, self._held, rollout, self._brief.schedules, iteration, keys.learn
        )
        rollout, push = jax.tree.map(np.asarray, sent)
        return RolloutBatch(rollout, push, episodes, request.version)

    def call(self, request: EnvCall) -> list[Any]:
        """The answers of this worker's copies."""
        return self._collector.call(request)

    def close(self) -> None:
        """Close the environments."""
        self._collector.close()

    def _begun(
        self,
        weights_for_actor: Any,
        held: Any,
        rank: Array,
        root_key: Array,
        iteration: Counter,
        ticket: Array,
    ) -> tuple[Any, Keys]:
        """The snapshot, and keys in their raw form. Workers in step share the key of acting."""
        common = Keys.of(root_key, iteration)
        keys = Keys(*(jax.random.fold_in(key, ticket) for key in common))
        keys = keys if self._brief.layout.lags else keys._replace(act=common.act)
        return self._split.acting(weights_for_actor, held, rank), Keys(
            *map(jax.random.key_data, keys)
        )

    def _reported(
        self,
        weights_for_actor: Any,
        held: Any,
        rollout: Rollout,
        schedules: Schedules,
        iteration: Counter,
        key: Array,
    ) -> ActorOutput:
        hyperparameters = schedules.at(iteration.as_float())
        return self._split.report(weights_for_actor, held, rollout, hyperparameters, as_key(key))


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
        self, snapshot: Any, carry: Any, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        (snapshot, first), width = snapshot, len(timestep.first)
        if self.total in (None, width):
            return self.actor.act(snapshot, carry, timestep, key, explore=explore)
        rows = (jnp.arange(self.total) - first).clip(0, width - 1)
        carry, timestep = jax.lax.optimization_barrier(
            jax.tree.map(lambda x: x[rows], (carry, timestep))
        )
        results = jax.lax.optimization_barrier(
            self.actor.act(snapshot, carry, timestep, key, explore=explore)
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
    info_keys: tuple[str, ...]


class _Looping:
    def __init__(
        self, share: _Share, source: EnvSpec, restarts: int, seed: int, steps: int, first: int
    ) -> None:
        batch = source.open(share.rollout_shape[1], first_index=first, restarts=restarts)
        self.close, self.call, self._act = (
            batch.close,
            batch.call,
            collect_loop.jit_act(share.actor),
        )
        self._collector = collect_loop.Collector(share, batch, seed, steps, first)

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        act = collect_loop.bound(self._act, jax.device_put(snapshot), keys.act)
        collected = self._collector.collect(act, lambda: False)
        return collected.rollout, collected.measures


class _Scanning:
    def __init__(self, share: _Share, env: JaxVectorEnv, seed: int, steps: int, first: int) -> None:
        def collect(snapshot: Any, env_state: collect_scan.EnvState, keys: Keys) -> Any:
            env_state, rollout, episodes = collect_scan.collect(
                share, env, snapshot, env_state, Keys(*map(as_key, keys))
            )
            measures = collect_scan.measures_of(episodes, rollout)
            return env_state, rollout, measures, collect_scan.find_invalid(share.spaces, rollout)

        self._shape, self._steps, self._first = share.rollout_shape, steps, first
        self._collect = jit_loops(collect)
        start = jit(lambda key: collect_scan.init_env_state(share, env, as_key(key)))
        self._world = start(key_data(seed, Stream.ENVIRONMENTS, first))

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        self._world, rollout, measures, flaws = self._collect(snapshot, self._world, keys)
        collect_scan.check_values(flaws, self._shape, self._steps, self._first)
        self._steps += self._shape[0]
        return rollout, measures_in(measures)

    def call(self, request: EnvCall) -> list[Any]:
        raise no_objects(request)

    def close(self) -> None:
        """There is nothing to release."""
