"""The program of a worker process: it steps its environments until its input closes."""

import os
import pickle
import select
import signal
import sys
import threading
import time
from typing import Any

from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.pickling import ModuleState, pickled, restore_module_state
from upslope.envs.sync_vector import SyncVectorEnv

_AWAKE_SECONDS = 0.002 if os.name == "posix" else 0.0  # Elsewhere a pipe cannot be polled.


def serve() -> None:
    """Answer each pickled (method, argument) with a result, or with an `UpslopeError`."""
    # The pipes move to private descriptors, so that an environment may print.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent saves first, then closes us.
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()

    envs: Any = None
    try:
        while True:
            _stay_awake(requests)
            method, argument = pickle.load(requests)
            reply: Any = None
            try:
                if method == "step":
                    reply = envs.step(*argument)
                elif method == "run":
                    reply = _unpacked(*argument)()
                elif method == "make":
                    *packed, restarts, count, first_index = argument
                    factory, spaces = _unpacked(*packed)
                    envs = SyncVectorEnv.make(factory, spaces, count, first_index, restarts)
                else:
                    reply = getattr(envs, method)(argument)
            except UpslopeError as error:
                reply = error
            replies.write(_sendable(reply) if method != "step" else pickle.dumps(reply, 5))
            replies.flush()
    except (EOFError, BrokenPipeError):
        pass
    finally:
        if envs is not None:
            envs.close()


def _stay_awake(requests: Any) -> None:
    """Poll for a moment before blocking, as an idle virtual core can take milliseconds to wake."""
    until = time.monotonic() + _AWAKE_SECONDS
    while time.monotonic() < until and not select.select([requests], [], [], 0)[0]:
        os.sched_yield()


def _unpacked(search_path: list[str], content: bytes, state: ModuleState) -> Any:
    sys.path[:] = search_path
    try:
        loaded = pickle.loads(content)
        restore_module_state(state)
    except Exception as error:
        raise wrap_user_error("Loading the environment in a worker", error) from error
    return loaded


def _sendable(answers: Any) -> bytes:
    try:
        return pickled(answers)
    except Exception as error:
        return pickled(UpslopeError(f"An answer cannot be sent from its worker ({error})."))


def _leave_with_parent(parent: int) -> None:
    """A killed parent closes our input, but a stuck environment would never notice."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(1)
    os._exit(1)
