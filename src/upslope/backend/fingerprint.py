"""A digest of everything that decides what a traced program is, or `None` if that is unknown.

It is read from the objects in memory, so it also sees code that was patched after its import.
Users' own code may read anything, and so has no digest.
"""

import enum
import functools
import hashlib
import marshal
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upslope.backend.patches import JAX_MODULES
from upslope.core.pickling import is_installed

_READ = "upslope", "optax"
"""Packages whose functions, classes and constants are all read."""
_PLAIN = type(None), bool, int, float, complex, str, bytes, range, slice, np.dtype, re.Pattern
_WRAPPED = "__wrapped__", "__func__", "fget", "func"
_ALSO_CALLED = "__self__", "jvp", "fwd", "bwd"
_INERT = {
    *("__future__", "_abc", "_collections", "_contextvars", "_thread", "abc", "absl", "builtins"),
    *("collections", "dataclasses", "jax", "jaxlib", "logging", "numpy", "types", "typing"),
}
"""Packages whose other instances are markers, annotations or plumbing that a trace never reads."""
_KNOWN = {*_READ, *_INERT, *sys.stdlib_module_names} - {"unittest"} | {
    *("cloudpickle", "filelock", "gymnasium", "ml_dtypes", "scipy", "tqdm", "yaml")
}


class _UnknownCodeError(Exception):
    pass


def of_objects(*objects: Any) -> str | None:
    """The digest of values, such as an agent and an environment."""
    return _digest(lambda reader: reader.read(objects))


def of_code() -> str | None:
    """The digest of upslope, optax and JAX as they are now, in memory and on disk."""

    def read(reader: _Reader) -> None:
        for name, module in sorted(sys.modules.copy().items()):
            if name in JAX_MODULES or name.partition(".")[0] in _READ:
                reader.read_namespace(name, vars(module))
        for name in (*_READ, "jax"):
            reader.parts.append(repr(sorted(_files(Path(sys.modules[name].__path__[0])))))
        reader.read([sys.modules[x].__version__ for x in ("jaxlib", "numpy", "gymnasium")])

    return _digest(read)


def _digest(read: Callable[["_Reader"], None]) -> str | None:
    reader = _Reader()
    try:
        read(reader)
    except (_UnknownCodeError, OSError, RecursionError, TypeError, ValueError):
        return None
    return hashlib.sha256(marshal.dumps(reader.parts, 2)).hexdigest()


def _files(folder: str | Path) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py") and entry.is_file():
            yield entry.path, (status := entry.stat()).st_size, status.st_ctime_ns
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files(entry.path)


class _Reader:
    """Flattens objects into `parts`."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def read_namespace(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.parts.append(name)
        for key, value in list(namespace.items()):
            if not (key.startswith("__") and not callable(value)):
                self.parts.append(key)
                self.read(value)

    def read(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.dtype | np.generic | Path):
            self.parts.append(repr(value))
        elif isinstance(value, types.ModuleType):
            self.parts += [_package(value.__name__), value.__name__]
        elif id(value) in self._seen:
            self.parts.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value  # Kept, or its id could be used again.
            if kind is types.FunctionType:
                self._read_function(value)
            elif isinstance(value, type):
                self._read_class(value)
            else:
                self._read_instance(value)

    def _read_function(self, function: Any) -> None:
        package = _package_of(function)
        self.parts += [function.__globals__["__name__"], function.__qualname__]
        if package in _READ:
            self.parts.append(function.__code__)
        elif hasattr(function, "__wrapped__"):
            return self.read(function.__wrapped__)
        elif package == "dataclasses":
            return None
        self.read([function.__defaults__, function.__kwdefaults__] if package in _READ else None)
        return self.read([cell.cell_contents for cell in function.__closure__ or ()])

    def _read_class(self, kind: type) -> None:
        self.parts += [kind.__module__, kind.__qualname__]
        if _package(kind.__module__) in _READ:
            self.read(kind.__bases__)
            self.read_namespace("", vars(kind))
            return
        # A class that `type` or `exec` has made claims to be of the standard library.
        if any(_package(base.__module__) in _READ for base in kind.__mro__):
            raise _UnknownCodeError(kind)
        for method in (x for x in vars(kind).values() if isinstance(x, types.FunctionType)):
            _package_of(method)

    def _read_instance(self, value: Any) -> None:
        self.read(kind := type(value))
        package = kind.__module__.partition(".")[0]
        if isinstance(value, jax.core.Tracer):  # A network keeps those that it was defined with.
            self.parts.append(str(value.aval))
        elif isinstance(value, np.ndarray | jax.Array):
            self.parts.append((str(value.dtype), value.shape, np.asarray(value).tobytes()))
        elif isinstance(value, list | tuple | dict | set | frozenset | types.MappingProxyType):
            self._read_items(value)
        elif isinstance(value, functools.partial):
            self.read([value.func, value.args, value.keywords])
        elif isinstance(value, enum.Enum):
            self.parts.append(repr(value))
        elif package in (*_READ, "gymnasium") or kind is types.SimpleNamespace:
            self.read_namespace("", _attributes(value))
        elif inner := [getattr(value, x) for x in _WRAPPED if hasattr(value, x)]:
            self.read([inner[0], *(getattr(value, x, None) for x in _ALSO_CALLED)])
        elif package in _INERT:
            self.parts.append(str(getattr(value, "__name__", "")))
        else:
            raise _UnknownCodeError(kind)

    def _read_items(self, items: Any) -> None:
        self.parts.append(len(items))
        if isinstance(items, set | frozenset):
            items = sorted(items, key=repr)
        for item in [*items, *items.values()] if isinstance(items, Mapping) else items:
            self.read(item)


def _attributes(value: Any) -> dict[str, Any]:
    """Without those that are computed at their first use, and a space's random generator."""
    return {
        name: x
        for name, x in getattr(value, "__dict__", {}).copy().items()
        if name != "_np_random"
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _package_of(function: Any) -> str:
    module = function.__globals__.get("__name__", "")  # `__module__` is copied by wrappers.
    return "collections" if module.startswith("namedtuple_") else _package(module)


@functools.cache
def _package(module: str) -> str:
    """The top-level package of a module, which must be one that upslope is built on."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package not in _KNOWN or (file and package not in _READ and not is_installed(file)):
        raise _UnknownCodeError(module)
    return package
