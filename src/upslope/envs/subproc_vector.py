"""Environments stepped in worker processes.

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

from upslope.core.errors import CrashError, UpslopeError
from upslope.core.leaf import Tree
from upslope.core.pickling import module_state, pickled
from upslope.core.spaces import Spaces
from upslope.core.transitions import StepResult, TimeStep
from upslope.envs.vector_env import EnvCall, Restarts, VectorStep, restart_seed

_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop()); from upslope.envs.worker import serve; serve()"
)
_CLOSE_SECONDS = 2.0


class SubprocVectorEnv:
    """Gives exactly what `SyncVectorEnv` gives, however many workers there are."""

    def __init__(
        self,
        factory: Callable[[], Any],
        spaces: Spaces,
        count: int,
        workers: int,
        restarts: int = 0,
    ) -> None:
        self.size = count
        self._spaces = spaces
        self._recipe = *_packed((factory, spaces)), restarts
        self._restarts, self._seed, self._requests = Restarts(restarts), 0, list[EnvCall]()
        self._workers: list[_Worker] = []
        try:
            for start, stop in pairwise(count * i // workers for i in range(workers + 1)):
                self._workers.append(self._start(slice(start, stop)))
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None) -> TimeStep:
        self._seed = self._seed if seed is None else seed
        parts = self._ask("reset", [seed] * len(self._workers), lambda x: x)
        return TimeStep(*self._join(parts))

    def step(self, actions: Tree, info_keys: tuple[str, ...] = ()) -> VectorStep:
        arguments = [
            (self._spaces.action.map(lambda _, x, span=worker.span: x[span], actions), info_keys)
            for worker in self._workers
        ]
        parts: list[VectorStep] = self._ask(
            "step", arguments, lambda timestep: VectorStep.crashed(timestep, (), info_keys)
        )
        infos = {
            worker.span.start + i: info
            for worker, part in zip(self._workers, parts, strict=True)
            for i, info in part.infos.items()
        }
        for crash in (crash for part in parts for crash in part.crashes):
            self._restarts.spend(CrashError(crash))  # All workers draw on one allowance.
        real: Any = all(part.real is True for part in parts) or np.concatenate(
            [np.broadcast_to(part.real, part.timestep.first.shape) for part in parts]
        )
        values = {x: np.concatenate([p.step_result.info[x] for p in parts]) for x in info_keys}
        fields = self._join([part.step_result[:-1] for part in parts])
        step_result = StepResult._make([*fields, values or None])
        timestep = TimeStep(*self._join([part.timestep for part in parts]))
        return VectorStep(step_result, timestep, infos, real, self._restarts.report())

    def call(self, request: EnvCall) -> list[Any]:
        for worker in self._workers:
            worker.send(("call", request))
        replies = [worker.reply() for worker in self._workers]  # None may be left in its pipe.
        for error in (x for x in replies if isinstance(x, UpslopeError)):
            raise error
        self._requests += [request] * bool(self._restarts.allowed)
        return [answer for reply in replies for answer in reply]

    def close(self) -> None:
        """End every worker, by force if it does not leave in time."""
        for worker in self._workers:
            worker.close_pipes()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in self._workers:
            worker.reap(deadline)

    def _start(self, span: slice) -> "_Worker":
        worker = _Worker(span)
        worker.send(("make", (*self._recipe, span.stop - span.start, span.start)))
        return worker

    def _ask(
        self, method: str, arguments: Sequence[Any], instead: Callable[[TimeStep], Any]
    ) -> Any:
        """Each worker's reply. A dead one's is `instead(timestep)`, from its replacement."""
        for worker, argument in zip(self._workers, arguments, strict=True):
            worker.send((method, argument))
        replies = []
        for index, worker in enumerate(self._workers):
            try:
                replies.append(worker.receive())
            except _WorkerDiedError as error:
                replies.append(instead(self._replace(index, error)))
        return replies

    def _replace(self, index: int, error: CrashError) -> TimeStep:
        while True:
            self._restarts.spend(error)
            self._workers[index].close_pipes()
            worker = self._workers[index] = self._start(self._workers[index].span)
            seed = restart_seed(self._seed, self._restarts.made)
            try:
                reply = worker.receive()
                for request in [*(("call", x) for x in self._requests), ("reset", seed)]:
                    worker.send(request)
                    reply = worker.receive()
                return TimeStep(*reply)
            except _WorkerDiedError as again:
                error = again

    def _join(self, parts: Sequence[tuple[Any, ...]]) -> list[Tree]:
        """Concatenate field by field. Only observations can be nested."""
        return [
            np.concatenate(field)
            if isinstance(field[0], np.ndarray)
            else self._spaces.observation.map(lambda _, *pieces: np.concatenate(pieces), *field)
            for field in zip(*parts, strict=True)
        ]


def in_worker(function: Callable[[], Any]) -> Any:
    """What a function returns in a process of its own."""
    recipe, worker = _packed(function), _Worker(slice(0, 1))
    try:
        worker.send(("run", recipe))
        return worker.receive()
    finally:
        worker.close_pipes()
        worker.reap(time.monotonic() + _CLOSE_SECONDS)


def _packed(content: Any) -> tuple[Any, ...]:
    try:
        return sys.path, pickled(content), module_state()
    except Exception as error:
        raise UpslopeError(
            f"The environment cannot be sent to a worker process ({error}). Create what it "
            "holds inside the factory, or set env_workers=0."
        ) from error


class _WorkerDiedError(CrashError):
    pass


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
            is_users = request[0] == "call"  # It may hold a lambda.
            self._requests.write(pickled(request) if is_users else pickle.dumps(request, 5))
            self._requests.flush()

    def receive(self) -> Any:
        if isinstance(reply := self.reply(), UpslopeError):
            raise reply
        return reply

    def reply(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            code = self.reap(time.monotonic() + _CLOSE_SECONDS)
            cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
            return _WorkerDiedError(
                f"{self.waiting_for()} died with exit code {code}{cause}. Set env_workers=0 to "
                "step the environment in this process and debug it there."
            )

    def waiting_for(self) -> str:
        first, last = self.span.start, self.span.stop - 1
        envs = f"environment {first}" if first == last else f"environments {first} to {last}"
        return f"The worker for {envs}"

    def close_pipes(self) -> None:
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def reap(self, deadline: float) -> int:
        try:
            return self._process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
