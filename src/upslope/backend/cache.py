"""The two process-wide JAX options that upslope sets, unless the user has set them."""

import contextlib
import copyreg
import functools
import os
import pickle
import re
import stat
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import filelock
import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.layout import Layout

from upslope.core.errors import UpslopeWarning

MAX_BYTES = 512 * 2**20
MAX_PROGRAMS = 500
"""JAX opens a file for every entry before it adds one, so a long cache slows each compilation."""
_ENTRY = re.compile(r"(.*-[0-9a-f]{64})-cache")
_folders: list[Path] = []
_lookup = threading.local()
"""Has `hit` once this thread has asked JAX's cache: the key that was found, or `None`."""


@functools.cache
def configure_jax() -> None:
    """Switch on the compile cache, and run CPU programs on the calling thread."""
    # Handing a small program to another thread takes longer than running it. JAX reads this when
    # its backend starts, so it has no effect on a process that has already computed something.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    _use_compile_cache()


def folder() -> Path | None:
    """Where upslope keeps compiled programs, if it does."""
    options = jax.config.values
    in_use = (x for x in _folders if str(x) == options["jax_compilation_cache_dir"])
    return next(in_use, None) if options["jax_enable_compilation_cache"] else None


def read(name: str) -> bytes:
    """An entry of upslope's own, which lies among JAX's and is evicted like them."""
    content = (_folders[0] / f"{name}-cache").read_bytes()
    _stamp(name)
    return content


def write(name: str, content: bytes) -> None:
    with filelock.FileLock(_folders[0] / ".lockfile", timeout=5):
        _stamp(name)
        (_folders[0] / f"{name}-cache").write_bytes(content)


def compiled_and_serialized(lowered: Any) -> Any:
    """Compile on a thread that does nothing else. Gives `None` if the result cannot be stored."""
    compiled = lowered.compile()
    with contextlib.suppress(Exception):  # It has a callback, or was compiled on another thread.
        _lookup.stand_in = _lookup.hit
        if pickle.loads(pickle.dumps(kind := jax.typeof(0.0))) == kind:
            return serialize_executable.serialize(compiled)
    return None


def _stamp(name: str) -> None:
    (_folders[0] / f"{name}-atime").write_bytes(time.time_ns().to_bytes(8, "little"))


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
        _watch_reads(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache.
        _folders.append(folder)


def _is_private(folder: Path) -> bool:
    """Whether it is this user's alone. One that others can only read is closed to them."""
    if not hasattr(os, "getuid"):
        return True
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    folder.chmod(stat.S_IRWXU)
    return True


def _watch_reads(folder: Path) -> None:
    """Patch three faults in JAX's reading of its cache, for which it has no public hook.

    After a damaged entry it would compile again at every start, and leave the entry. A program
    that it has loaded is serialized without its machine code, so the entry has to stand in. And
    pickling copies a singleton in each array type, so a loaded program's results would fit no loop.
    """
    from jax._src import compilation_cache as cache

    pickler: Any = serialize_executable._JaxPjrtPickler  # noqa: SLF001
    load, identify = cache.get_executable_and_time, pickler.persistent_id

    def load_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        _lookup.hit = None
        try:
            found = load(key, *arguments, **options)
        except Exception:
            for suffix in ("cache", "atime"):
                (folder / f"{key}-{suffix}").unlink(missing_ok=True)
            return None, None
        _lookup.hit = found[0] and key
        return found

    def persistent_id(self: Any, part: Any) -> Any:
        found = identify(self, part)
        if found and found[0] == "exec" and (key := getattr(_lookup, "stand_in", None)):
            entry = cache.decompress_executable(read(key))
            return "exec", cache.extract_executable_and_time(entry)[0]
        return found

    cache.get_executable_and_time = load_or_remove  # type: ignore[assignment]
    pickler.persistent_id = persistent_id
    copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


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
