"""JAX's persistent compile cache, switched on and bounded."""

import contextlib
import functools
import os
from pathlib import Path

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 512 * 2**20


@functools.cache
def use_compile_cache() -> None:
    """Keep compiled programs under UPSLOPE_CACHE_DIR, unless that is "off" or JAX has a cache."""
    chosen = os.environ.get("UPSLOPE_CACHE_DIR")
    if chosen == "off" or jax.config.values["jax_compilation_cache_dir"]:
        return
    # With no home or no right to write there, programs are simply compiled each time.
    with contextlib.suppress(OSError, RuntimeError):
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(chosen).expanduser() if chosen else Path(home) / "upslope"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        drop_torn_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache.


def drop_torn_entries(folder: Path) -> None:
    """Remove what a killed process left half written, which would break every later write.

    JAX writes an entry in place and then its time stamp, so one with no stamp is suspect.
    """
    with filelock.FileLock(folder / ".lockfile", timeout=5):
        names = {path.name for path in folder.iterdir()}
        for name in names:
            stem = name.removesuffix("-cache")
            if stem != name and len(stem.rpartition("-")[2]) == 64 and f"{stem}-atime" not in names:
                (folder / name).unlink()
