"""The two process-wide JAX options that upslope sets, unless the user has set them."""

import contextlib
import functools
import os
from pathlib import Path

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 512 * 2**20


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
