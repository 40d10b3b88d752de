"""Noticing that code was patched or reloaded within a process, so that no old trace is used."""

import sys
import threading
from collections.abc import Callable, Iterator
from operator import attrgetter, is_not
from types import FunctionType
from typing import Any

import jax

JAX_MODULES = {
    *("jax", "jax.lax", "jax.nn", "jax.numpy", "jax.numpy.linalg", "jax.random"),
    *("jax.scipy.special", "jax.tree"),
}
"""The modules of JAX whose functions upslope's programs call."""
_NEVER_TRACED = tuple(
    f"upslope.{x}" for x in ("cli", "data", "io", "logging", "runners.ray", "tools", "training")
)


class _Watch:
    def __init__(self) -> None:
        self.count, self.lock = 0, threading.Lock()
        self.modules: set[str] = set()
        self.seen: list[tuple[Callable[[Any], Any], list[Any], list[Any]]] = []
        """A way to look things up, those things, and what it gave for each."""

    def has_changed(self) -> bool:
        return any(any(map(is_not, map(find, keys), found)) for find, keys, found in self.seen)

    def add(self, name: str) -> None:
        self.modules.add(name)
        for table in _tables(name):
            entries = table.copy().items()
            keys = [key for key, x in entries if callable(x) or not str(key).startswith("__")]
            functions = [x for _, x in entries if isinstance(x, FunctionType)]
            parts = ((attrgetter(name), functions) for name in ("__code__", "__defaults__"))
            for find, things in ((table.get, keys), *parts):
                self.seen.append((find, things, list(map(find, things))))


__watch__ = _Watch()  # Under such a name it is a part of no digest.


def count() -> int:
    """How often patched code has been found. Each time, JAX's own caches of traces are emptied."""
    with (watch := __watch__).lock:
        if watch.has_changed():
            jax.clear_caches()
            watch.count += 1
            watch.modules, watch.seen = set(), []
        for name in sys.modules.copy().keys() - watch.modules:
            if _is_watched(name):
                watch.add(name)
        return watch.count


def _is_watched(name: str) -> bool:
    is_ours = name.startswith(("upslope.", "optax")) and not name.startswith(_NEVER_TRACED)
    return is_ours or name in JAX_MODULES


def _tables(module: str) -> Iterator[Any]:
    """A module's names, those of its classes, and its dicts of constants."""
    yield (names := vars(sys.modules[module]))
    for name, value in list(names.items()):
        if isinstance(value, type) and value.__module__ == module:
            yield vars(value)
        elif type(value) is dict and name.isupper() and name not in ("ADAPTERS", "REGISTERED"):
            yield value
