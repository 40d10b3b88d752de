"""Ray actors that answer requests in order, and are replaced when they are lost."""

import itertools
import math
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.pickling import pickled
from upslope.runners.base import Abandoned
from upslope.runners.ray.actor import Job, RayActor, opened
from upslope.runners.ray.serialization import SerializedCode
from upslope.runners.ray.session import Variables

_MAX_DEATHS_IN_A_ROW = 4
_POLL_SECONDS, _CLOSE_SECONDS, _PLACING_SECONDS = 0.1, 3.0, 60.0
_INLINE_BYTES = 100_000  # Ray copies less than this into the call itself.


class _Call(NamedTuple):
    number: int
    arguments: tuple[Any, Any]
    reply: Any


@dataclass
class _Worker:
    actor: Any
    placing: Any
    """Pending for as long as the actor waits for the cores that it reserves."""
    generation: int = 0
    deaths: int = 0
    calls: deque[_Call] = field(default_factory=deque)
    env_calls: list[bytes] = field(default_factory=list)
    """The calls made on its environments, which are repeated on a replacement's."""


def cores_for(workers: int) -> float:
    """The cores that each actor reserves: one, or a fraction with which all fit at once."""
    free = math.floor(ray.available_resources().get("CPU", 0))
    return math.floor(1e4 / math.ceil(workers / free)) / 1e4 if free else 0


def shared(common: Any) -> Any:
    """Something to send with many requests, pickled and stored only once."""
    content = pickle.dumps(common, pickle.HIGHEST_PROTOCOL)
    return content if len(content) < _INLINE_BYTES else ray.put(content)


class ActorPool:
    """A replacement is sent the requests that were still open, so each gets one whole reply."""

    def __init__(
        self, job: Callable[[int, int], Job], size: int, cores: float, variables: Variables
    ) -> None:
        self._kind: Any = ray.remote(RayActor)
        self._arguments = variables, shared(SerializedCode.of(job))
        self._numbers, self._since = itertools.count(), time.monotonic()
        actors = [self._start(worker, 0, cores) for worker in range(size)]
        self._workers = [_Worker(x, x.started.remote() if cores else None) for x in actors]

    def send(self, worker: int, common: Any, request: Any) -> None:
        """Queue a request, with something that `shared` made."""
        handle = self._workers[worker]
        reply = handle.actor.answer.remote(common, request)
        handle.calls.append(_Call(next(self._numbers), (common, request), reply))

    def call(self, worker: int, request: Any) -> list[Any]:
        """Apply a request to a worker's environments, once it has done what is queued."""
        content = pickled(request)
        for _ in range(_MAX_DEATHS_IN_A_ROW):
            try:
                answers: list[Any] = opened(
                    ray.get(self._workers[worker].actor.call.remote(content))
                )
            except ray.exceptions.RayError:
                self._replace(worker)
            else:
                self._workers[worker].env_calls.append(content)
                return answers
        raise UpslopeError(f"Ray worker {worker} keeps dying. Run without Ray to debug it.")

    def waiting_for(self) -> str:
        """The name of what a blocked call is waiting for."""
        busy = [str(worker) for worker, handle in enumerate(self._workers) if handle.calls]
        return f"Ray worker {', '.join(busy)}"

    def receive(self, stopping: Callable[[], bool]) -> list[tuple[int, Any]]:
        """Wait for a reply. Each worker that has one gives it, the oldest request first."""
        replies: list[tuple[int, Any]] = []
        while not replies:
            if stopping():
                raise Abandoned
            self._unreserve_if_stuck()
            heads = {x.calls[0].reply: i for i, x in enumerate(self._workers) if x.calls}
            ready, rest = ray.wait(list(heads), timeout=_POLL_SECONDS)
            if ready and rest:
                ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
            for worker in sorted(map(heads.__getitem__, ready), key=self._oldest):
                replies += self._take(worker)
        return replies

    def close(self) -> None:
        """End every actor, by force if it does not close its environments in time."""
        closing = [handle.actor.close.remote() for handle in self._workers]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for handle in self._workers:
            ray.kill(handle.actor)

    def _oldest(self, worker: int) -> int:
        return self._workers[worker].calls[0].number

    def _start(self, worker: int, generation: int, cores: float) -> Any:
        kind = self._kind.options(num_cpus=cores, scheduling_strategy="SPREAD")
        return kind.remote(*self._arguments, worker, generation)

    def _take(self, worker: int) -> Sequence[tuple[int, Any]]:
        handle = self._workers[worker]
        try:
            reply = ray.get(handle.calls[0].reply)
        except ray.exceptions.RayError as error:
            handle.deaths += 1
            if handle.deaths >= _MAX_DEATHS_IN_A_ROW:
                raise UpslopeError(
                    f"Ray worker {worker} died {handle.deaths} times in a row without finishing "
                    f"any work. Run without Ray to debug the environment. Ray says: {error}"
                ) from None
            message = f"Ray worker {worker} was lost ({type(error).__name__}), and is replaced."
            warnings.warn(message, UpslopeWarning, stacklevel=1)
            self._replace(worker)
            return []
        handle.calls.popleft()
        handle.deaths, handle.placing = 0, None
        return [(worker, opened(reply))]

    def _replace(self, worker: int) -> None:
        """A replacement reserves no cores, so it finds a place even if the cluster has shrunk."""
        old = self._workers[worker]
        ray.kill(old.actor)
        actor = self._start(worker, old.generation + 1, 0)
        self._workers[worker] = _Worker(
            actor, None, old.generation + 1, old.deaths, env_calls=old.env_calls
        )
        for content in old.env_calls:
            actor.call.remote(content)
        for call in old.calls:
            self.send(worker, *call.arguments)

    def _unreserve_if_stuck(self) -> None:
        """Cores that were free may have been taken, or lost with their node, since."""
        if time.monotonic() - self._since > _PLACING_SECONDS:
            self._since = math.inf
            for worker, handle in enumerate(self._workers):
                if handle.placing and not ray.wait([handle.placing], timeout=0)[0]:
                    self._replace(worker)
