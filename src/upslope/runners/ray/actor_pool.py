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

_MOST_LOSSES_IN_A_ROW = 4
_POLL_SECONDS, _CLOSE_SECONDS, _PLACING_SECONDS = 0.1, 3.0, 60.0
_INLINE_BYTES = 100_000  # Ray copies less than this into the call itself.


class _Call(NamedTuple):
    number: int
    arguments: tuple[Any, Any]
    reply: Any


@dataclass
class _Member:
    actor: Any
    placing: Any
    """Pending for as long as the actor waits for the cores that it reserves."""
    generation: int = 0
    losses: int = 0
    calls: deque[_Call] = field(default_factory=deque)
    told: list[bytes] = field(default_factory=list)
    """The requests that its environments have had, which a replacement's get too."""


def cores_for(workers: int) -> float:
    """What each of so many actors reserves: a core, or a share with which all fit at once."""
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
        self._members = [_Member(x, x.started.remote() if cores else None) for x in actors]

    def send(self, worker: int, common: Any, request: Any) -> None:
        """Queue a request, with something that `shared` made."""
        member = self._members[worker]
        reply = member.actor.answer.remote(common, request)
        member.calls.append(_Call(next(self._numbers), (common, request), reply))

    def call(self, worker: int, request: Any) -> list[Any]:
        """What a worker's environments answer, once it has done what is queued."""
        content = pickled(request)
        for _ in range(_MOST_LOSSES_IN_A_ROW):
            try:
                answers: list[Any] = opened(
                    ray.get(self._members[worker].actor.call.remote(content))
                )
            except ray.exceptions.RayError:
                self._replace(worker)
            else:
                self._members[worker].told.append(content)
                return answers
        raise UpslopeError(f"Ray worker {worker} keeps dying. Run without Ray to debug it.")

    def waiting_for(self) -> str:
        """What a call that does not return is stuck in."""
        busy = [str(worker) for worker, member in enumerate(self._members) if member.calls]
        return f"Ray worker {', '.join(busy)}"

    def receive(self, stopping: Callable[[], bool]) -> list[tuple[int, Any]]:
        """Wait for a reply. Each worker that has one gives it, the oldest request first."""
        replies: list[tuple[int, Any]] = []
        while not replies:
            if stopping():
                raise Abandoned
            self._unreserve_if_stuck()
            heads = {x.calls[0].reply: i for i, x in enumerate(self._members) if x.calls}
            ready, rest = ray.wait(list(heads), timeout=_POLL_SECONDS)
            if ready and rest:
                ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
            for worker in sorted(map(heads.__getitem__, ready), key=self._oldest):
                replies += self._take(worker)
        return replies

    def close(self) -> None:
        """End every actor, by force if it does not close its environments in time."""
        closing = [member.actor.close.remote() for member in self._members]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for member in self._members:
            ray.kill(member.actor)

    def _oldest(self, worker: int) -> int:
        return self._members[worker].calls[0].number

    def _start(self, worker: int, generation: int, cores: float) -> Any:
        kind = self._kind.options(num_cpus=cores, scheduling_strategy="SPREAD")
        return kind.remote(*self._arguments, worker, generation)

    def _take(self, worker: int) -> Sequence[tuple[int, Any]]:
        member = self._members[worker]
        try:
            reply = ray.get(member.calls[0].reply)
        except ray.exceptions.RayError as error:
            member.losses += 1
            if member.losses >= _MOST_LOSSES_IN_A_ROW:
                raise UpslopeError(
                    f"Ray worker {worker} died {member.losses} times in a row without finishing "
                    f"any work. Run without Ray to debug the environment. Ray says: {error}"
                ) from None
            message = f"Ray worker {worker} was lost ({type(error).__name__}), and is replaced."
            warnings.warn(message, UpslopeWarning, stacklevel=1)
            self._replace(worker)
            return []
        member.calls.popleft()
        member.losses, member.placing = 0, None
        return [(worker, opened(reply))]

    def _replace(self, worker: int) -> None:
        """It reserves nothing, so it finds a place even when the cluster has shrunk."""
        old = self._members[worker]
        ray.kill(old.actor)
        actor = self._start(worker, old.generation + 1, 0)
        self._members[worker] = _Member(actor, None, old.generation + 1, old.losses, told=old.told)
        for content in old.told:
            actor.call.remote(content)
        for call in old.calls:
            self.send(worker, *call.arguments)

    def _unreserve_if_stuck(self) -> None:
        """Cores that were free may have been taken, or lost with their node, since."""
        if time.monotonic() - self._since > _PLACING_SECONDS:
            self._since = math.inf
            for worker, member in enumerate(self._members):
                if member.placing and not ray.wait([member.placing], timeout=0)[0]:
                    self._replace(worker)
