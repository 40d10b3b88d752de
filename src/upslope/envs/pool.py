"""Copies spread over worker processes.

Workers are fresh interpreters, since forking is unsafe beside JAX. They do not import the user's
script, so it needs no `__main__` guard; the factory travels by value, so it may be a lambda.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError
from upslope.core.pickling import pickled
from upslope.core.rollout import Outcome, View
from upslope.core.spaces import Spaces, Tree
from upslope.envs.host import Stepped

_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop()); from upslope.envs.worker import serve; serve()"
)
_CLOSE_SECONDS = 3.0


class Pool:
    """Gives exactly what `Copies` gives, however many workers share the copies."""

    def __init__(
        self, factory: Callable[[], Any], spaces: Spaces, count: int, workers: int
    ) -> None:
        self.size = count
        self._spaces = spaces
        try:
            recipe = pickled((factory, spaces))
        except Exception as error:
            raise UpslopeError(
                f"The environment cannot be sent to a worker process ({error}). Create what it "
                "holds inside the factory, or set env_workers=0."
            ) from error
        edges = [count * i // workers for i in range(workers + 1)]
        self._workers: list[_Worker] = []
        try:
            for start, stop in pairwise(edges):
                self._workers.append(_Worker(slice(start, stop)))
            self._ask("make", [(sys.path, recipe, b - a, a) for a, b in pairwise(edges)])
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None) -> View:
        """Start new episodes everywhere."""
        return View(*self._join(self._ask("reset", [seed] * len(self._workers))))

    def step(self, actions: Tree) -> Stepped:
        """Step every copy."""
        shares = [
            self._spaces.action.map(lambda _, x, span=worker.span: x[span], actions)
            for worker in self._workers
        ]
        parts: list[Stepped] = self._ask("step", shares)
        infos = {
            worker.span.start + i: info
            for worker, part in zip(self._workers, parts, strict=True)
            for i, info in part.infos.items()
        }
        outcome = Outcome(*self._join([part.outcome for part in parts]))
        return Stepped(outcome, View(*self._join([part.view for part in parts])), infos)

    def close(self) -> None:
        """End every worker, by force if it does not leave in time."""
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in self._workers:
            worker.reap(deadline)

    def _ask(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        for worker, argument in zip(self._workers, arguments, strict=True):
            worker.send((method, argument))
        return [worker.receive() for worker in self._workers]

    def _join(self, parts: Sequence[tuple[Any, ...]]) -> list[Tree]:
        """Concatenate field by field. Only observations can be nested."""
        return [
            np.concatenate(field)
            if isinstance(field[0], np.ndarray)
            else self._spaces.observation.map(lambda _, *pieces: np.concatenate(pieces), *field)
            for field in zip(*parts, strict=True)
        ]


class _Worker:
    def __init__(self, span: slice) -> None:
        self.span = span
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            start_new_session=True,  # Ctrl-C is for the parent alone.
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send(self, request: tuple[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead worker.
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            code = self.reap(time.monotonic() + _CLOSE_SECONDS)
            cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
            first, last = self.span.start, self.span.stop - 1
            copies = f"copy {first}" if first == last else f"copies {first} to {last}"
            raise UpslopeError(
                f"The worker for environment {copies} died with exit code {code}{cause}. "
                "Set env_workers=0 to step the environment in this process and debug it there."
            ) from None
        if isinstance(reply, UpslopeError):
            raise reply
        return reply

    def hang_up(self) -> None:
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def reap(self, deadline: float) -> int:
        try:
            return self._process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
