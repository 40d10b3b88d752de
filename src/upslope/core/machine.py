"""How much of this machine a process may use."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, within any CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no quota.
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                cores += [math.ceil(quota / period)] * (quota > 0)
    return min(cores)


def usable_bytes() -> float:
    """The memory of the machine, or any lower limit on this process. Infinity if none is known."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if sys.platform != "win32":
        import resource

        soft = (resource.getrlimit(x)[0] for x in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
        limits += [x for x in soft if x != resource.RLIM_INFINITY]
    for folder in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's cgroups, in versions 1 and 2, and all above them: Slurm limits a parent."""
    yield from (CGROUPS, CGROUPS / controller)
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                yield from (CGROUPS / controllers / x for x in (own, *own.parents))


@contextlib.contextmanager
def paused_collection() -> Iterator[None]:
    """Pause the garbage collector, which would search the many lasting objects of a trace."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
