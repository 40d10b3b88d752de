"""The Ray actor. It imports no JAX, so that it can keep JAX off the GPU first."""

import pickle
from collections.abc import Callable
from typing import Any, Protocol

from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.pickling import pickled
from upslope.runners.ray.serialization import SerializedCode
from upslope.runners.ray.session import Variables, set_variables


class Job(Protocol):
    """What an actor does. It is built from the worker's index and its count of replacements."""

    def answer(self, common: Any, request: Any) -> Any:
        """The reply to a request, and to what several workers were sent alike."""

    def call(self, request: Any) -> list[Any]:
        """Apply a request to the job's environments."""

    def close(self) -> None:
        """Release the environments."""


class RayActor:
    """Failures are returned, so whatever Ray raises means that the actor or its node is gone."""

    def __init__(
        self, variables: Variables, serialized: bytes, worker: int, generation: int
    ) -> None:
        set_variables({**variables, "JAX_PLATFORMS": "cpu"})
        self._serialized: SerializedCode = pickle.loads(serialized)
        self._identity = worker, generation
        self._job: Job | None = None

    def started(self) -> None:
        """Returns once the actor has a place and a process."""

    def answer(self, common: bytes, request: Any) -> bytes:
        """The job's reply, or an `UpslopeError`."""
        return self._reply(lambda job: pickle.dumps(job.answer(pickle.loads(common), request), 5))

    def call(self, request: bytes) -> bytes:
        """Like `answer`, for an `EnvCall`. The request and the reply may hold users' objects."""
        return self._reply(lambda job: pickled(job.call(pickle.loads(request))))

    def _reply(self, work: Callable[[Job], bytes]) -> bytes:
        try:
            self._job = job = self._job or self._serialized.open()(*self._identity)
            return work(job)
        except Exception as error:
            return pickle.dumps(wrap_user_error(f"Ray worker {self._identity[0]}", error))

    def close(self) -> None:
        if self._job:
            self._job.close()


def opened(reply: bytes) -> Any:
    """What `RayActor.answer` returned, with a failure raised."""
    content = pickle.loads(reply)
    if isinstance(content, UpslopeError):
        raise content
    return content
