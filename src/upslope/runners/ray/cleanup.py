"""Ends a local Ray's helper processes, even if this one is killed.

Ray ties its main processes to their parent. Its two agents would go on for a minute, trying to
report that those are gone.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

_PROGRAM = """
import contextlib, shutil, signal, sys
sys.stdin.read()
for handle in sys.argv[2:]:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(int(handle), signal.SIGKILL)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def descendants() -> set[int]:
    """The ids of this process's children, and of theirs."""
    import psutil

    return {process.pid for process in psutil.Process().children(recursive=True)}


@contextlib.contextmanager
def swept_afterwards(process_ids: set[int], folder: str) -> Iterator[None]:
    """Kill these processes and remove the folder, on leaving or when this process dies."""
    handles = []  # Unlike an id, a handle never comes to mean another process.
    for process_id in process_ids:
        with contextlib.suppress(OSError, AttributeError):  # It has ended, or this is not Linux.
            handles.append(os.pidfd_open(process_id))
    command = [sys.executable, "-I", "-c", _PROGRAM, folder, *map(str, handles)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=handles, start_new_session=True):
        for handle in handles:
            os.close(handle)
        yield
