"""A worker's job in every mode but "seeds": step some environments, and send each rollout."""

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
from upslope.core.leaf import Tree
from upslope.core.prng import Stream, as_key, key_data, training_seed
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep
from upslope.envs.spec import EnvSpec
from upslope.envs.vector_env import EnvCall
from upslope.runners import collect_loop, collect_scan
from upslope.runners.base import Keys, Measures, Schedules
from upslope.runners.ray.config import Layout


class WorkerConfig(NamedTuple):
    """All that the workers of one seed are told when they start."""

    make_agent: Callable[[], BuiltAgent]
    env_spec: EnvSpec
    schedules: Schedules
    layout: Layout
    seed: int
    iteration: int
    resumes: int = 0
    restarts: int = 0


class Request(NamedTuple):
    """A request for one rollout. It comes with the learner's weights."""

    iteration: int
    ticket: int
    """Tells apart the requests of one iteration."""
    version: int
    """How often the learner had changed its weights."""
    schedules: Schedules


class RolloutBatch(NamedTuple):
    """A whole rollout of one worker's environments."""

    rollout: Rollout
    push: Any
    episodes: Measures
    version: int


def split_for(agent: BuiltAgent, layout: Layout) -> ActorLearnerSplit:
    """How work is divided between workers and learner. Without policy lag, workers only act."""
    return agent.actor_learner_split() if layout.lags else ActorLearnerSplit(agent)


class RolloutWorker:
    """Collects rollouts. A replacement worker starts new episodes, from seeds of its own."""

    def __init__(self, config: WorkerConfig, worker: int, generation: int) -> None:
        agent, workers = config.make_agent(), config.layout.workers
        steps, total = agent.rollout_shape
        first, stop = (total * x // workers for x in (worker, worker + 1))
        self._config, self._split = config, split_for(agent, config.layout)
        self._env_indices = np.arange(first, stop, dtype=np.int32)
        self.rank = np.float32(worker / max(1, workers - 1))
        self._root = key_data(config.seed, Stream.TRAINING)
        self._state: Any = None
        self._begin, self._report = jit(self._snapshot_and_keys), jit_loops(self._output)
        actor = _PaddedActor(agent.actor, None if config.layout.lags else total)
        spec = _WorkerSpec(actor, agent.spaces, (steps, stop - first), agent.info_keys)
        env_spec = config.env_spec
        seed = training_seed(config.seed, config.iteration, config.resumes, generation)
        start = seed, config.iteration * steps, first
        self._collector = (
            collect_scan.ScanCollector(spec, env_spec.compiled, *start)
            if env_spec.compiled
            else _LoopCollector(spec, env_spec, config.restarts, *start)
        )

    def answer(self, weights: Any, request: Request) -> RolloutBatch:
        """Collect one rollout with the learner's weights."""
        if self._state is None:
            self._state = self._split.init_worker(weights, jnp.asarray(self._env_indices))
        iteration, ticket = Counter.of(request.iteration), np.uint32(request.ticket % 2**32)
        snapshot, keys = self._begin(weights, self._state, self.rank, self._root, iteration, ticket)
        rollout, episodes = self._collector.collect((snapshot, self._env_indices[0]), keys)
        self._state, *sent = self._report(
            weights, self._state, rollout, request.schedules, iteration, keys.learn
        )
        rollout, push = jax.tree.map(np.asarray, sent)
        return RolloutBatch(rollout, push, episodes, request.version)

    def call(self, request: EnvCall) -> list[Any]:
        return self._collector.call(request)

    def close(self) -> None:
        self._collector.close()

    def _snapshot_and_keys(
        self,
        weights: Any,
        state: Any,
        rank: Array,
        root_key: Array,
        iteration: Counter,
        ticket: Array,
    ) -> tuple[Any, Keys]:
        """The snapshot, and raw keys. Synchronous workers share the key for acting."""
        common = Keys.of(root_key, iteration)
        keys = Keys(*(jax.random.fold_in(key, ticket) for key in common))
        keys = keys if self._config.layout.lags else keys._replace(act=common.act)
        return self._split.acting(weights, state, rank), Keys(*map(jax.random.key_data, keys))

    def _output(
        self,
        weights: Any,
        state: Any,
        rollout: Rollout,
        schedules: Schedules,
        iteration: Counter,
        key: Array,
    ) -> ActorOutput:
        hyperparameters = schedules.at(iteration.as_float())
        return self._split.report(weights, state, rollout, hyperparameters, as_key(key))


@dataclass(frozen=True, eq=False)
class _PaddedActor:
    """Acts for a worker's environments at their places in a batch of width `total`, if given.

    Each then meets the random numbers, the rounding and the member of a team that it would in one
    process. The snapshot comes with the index of the worker's first environment.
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
class _WorkerSpec:
    actor: Actor
    spaces: Spaces
    rollout_shape: tuple[int, int]
    info_keys: tuple[str, ...]


class _LoopCollector:
    def __init__(
        self, spec: _WorkerSpec, env_spec: EnvSpec, restarts: int, seed: int, steps: int, first: int
    ) -> None:
        batch = env_spec.open(spec.rollout_shape[1], first_index=first, restarts=restarts)
        self.close, self.call = batch.close, batch.call
        self._act, self._spaces = collect_loop.jit_act(spec.actor, spec.spaces), spec.spaces
        self._collector = collect_loop.Collector(spec, batch, seed, steps, first)

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        act = collect_loop.bound(self._act, self._spaces, jax.device_put(snapshot), keys.act)
        collected = self._collector.collect(act, lambda: False)
        return collected.rollout, collected.measures
