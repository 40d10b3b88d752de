"""The Ray actor. It imports no JAX, so that it can keep JAX off the GPU first."""

import pickle
from typing import Any, Protocol

from upslope.core.errors import UpslopeError, blame
from upslope.runners.ray.parcel import Parcel
from upslope.runners.ray.session import Variables, set_variables


class Job(Protocol):
    """What an actor does. It is made from the worker's number and how often that was replaced."""

    def answer(self, common: Any, request: Any) -> Any:
        """The reply to a request, and to what several workers were sent alike."""

    def close(self) -> None:
        """Release the environments."""


class Shell:
    """Failures are returned, so whatever Ray raises means that the actor or its node is gone."""

    def __init__(self, variables: Variables, parcel: bytes, worker: int, generation: int) -> None:
        set_variables({**variables, "JAX_PLATFORMS": "cpu"})
        self._parcel: Parcel = pickle.loads(parcel)
        self._identity = worker, generation
        self._job: Job | None = None

    def started(self) -> None:
        """Returns once the actor has a place and a process."""

    def answer(self, common: bytes, request: Any) -> bytes:
        """The job's reply, or an `UpslopeError`."""
        try:
            self._job = job = self._job or self._parcel.open()(*self._identity)
            reply = job.answer(pickle.loads(common), request)
        except Exception as error:
            reply = blame(f"Ray worker {self._identity[0]}", error)
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        """Release the environments."""
        if self._job:
            self._job.close()


def opened(reply: bytes) -> Any:
    """What `Shell.answer` returned, with a failure raised."""
    content = pickle.loads(reply)
    if isinstance(content, UpslopeError):
        raise content
    return content
