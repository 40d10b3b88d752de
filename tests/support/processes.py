"""Starting, watching and waiting for other processes."""

import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    """Start an interpreter that can import the tests."""
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options)


def finish(process):
    """The output of a process that must succeed."""
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, check=False)
    return state.stdout.strip()[:1] not in (b"", b"Z")
