"""The two process-wide JAX options that upslope sets, unless the user has set them."""

import contextlib
import functools
import os
import re
import stat
import warnings
from pathlib import Path
from typing import Any

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

from upslope.core.errors import UpslopeWarning

MAX_BYTES = 512 * 2**20
MAX_PROGRAMS = 500
"""JAX opens a file for every entry before it adds one, so a long cache slows each compilation."""
_ENTRY = re.compile(r"(.*-[0-9a-f]{64})-cache")


@functools.cache
def configure_jax() -> None:
    """Switch on the compile cache, and run CPU programs on the calling thread."""
    # Handing a small program to another thread takes longer than running it. JAX reads this when
    # its backend starts, so it has no effect on a process that has already computed something.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    _use_compile_cache()


def _use_compile_cache() -> None:
    """Keep compiled programs under UPSLOPE_CACHE_DIR, unless that is "off" or JAX has a cache."""
    chosen = os.environ.get("UPSLOPE_CACHE_DIR")
    if chosen == "off" or jax.config.values["jax_compilation_cache_dir"]:
        return
    # With no home or no right to write there, programs are simply compiled each time.
    with contextlib.suppress(OSError, RuntimeError):
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(chosen).expanduser() if chosen else Path(home) / "upslope"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            warnings.warn(
                f"Others can write to {folder}, and a cached program is code, so nothing is "
                "cached. Make the folder private, or name another in UPSLOPE_CACHE_DIR.",
                UpslopeWarning,
                stacklevel=1,
            )
            return
        tidy_cache(folder)
        _replace_damaged_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache.


def _is_private(folder: Path) -> bool:
    """Whether it is this user's alone. One that others can only read is closed to them."""
    if not hasattr(os, "getuid"):
        return True
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    folder.chmod(stat.S_IRWXU)
    return True


def _replace_damaged_entries(folder: Path) -> None:
    """JAX would compile again at every start, and leave the entry. It has no public hook."""
    from jax._src import compilation_cache as cache

    read = cache.get_executable_and_time

    def read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:
            for suffix in ("cache", "atime"):
                (folder / f"{key}-{suffix}").unlink(missing_ok=True)
            return None, None

    cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]


def tidy_cache(folder: Path) -> None:
    """Keep the programs last used, and none that a killed process left half written.

    JAX writes an entry in place and then its time stamp, which it writes again at each use. An
    entry with no stamp would break every later write.
    """
    with filelock.FileLock(folder / ".lockfile", timeout=5):
        names = {path.name for path in folder.iterdir()}
        keys = [match[1] for name in names if (match := _ENTRY.fullmatch(name))]
        whole = [key for key in keys if f"{key}-atime" in names]
        whole.sort(key=lambda key: (folder / f"{key}-atime").stat().st_mtime_ns)
        for key in set(keys).difference(whole[-MAX_PROGRAMS:]):
            (folder / f"{key}-cache").unlink()
            (folder / f"{key}-atime").unlink(missing_ok=True)
