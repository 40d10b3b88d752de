"""Programs that compile on another thread, and that a later process loads without tracing."""

import contextlib
import hashlib
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.experimental import serialize_executable
from jaxlib import xla_client

from upslope.backend import cache, fingerprint, patches

_code_digests: list[str | None] = []
"""One for each open `code_read_once`."""


class Executable:
    """A program for arguments of one form. A call waits until it has been compiled."""

    def __init__(self, jitted: Any, shapes: Any, make: Callable[[], Any]) -> None:
        self.shapes = shapes
        """The shapes and dtypes of its results."""
        self._jitted, self._call = jitted, self._first_call
        thread = ThreadPoolExecutor(1, "upslope-compile")
        self._made: Future[Any] = thread.submit(make)
        thread.shutdown(wait=False)

    def __call__(self, *arguments: Any) -> Any:
        call = self._call
        try:
            return call(*arguments)
        except TypeError:  # A loaded program takes no other form, and `jit` takes any.
            if call is self._jitted:
                raise
        self._call = self._jitted
        return self._call(*arguments)

    def wait(self) -> None:
        self._made.result()

    def _first_call(self, *arguments: Any) -> Any:
        self._call = self._made.result() or self._jitted
        return self._call(*arguments)


class Program:
    """A jitted function of upslope's, which depends on nothing but its code and its `parts`."""

    def __init__(self, jitted: Any, *parts: Any) -> None:
        self.jitted, self._parts = jitted, parts
        self._loaded: dict[tuple[str, int], Executable] = {}
        self._lock = threading.Lock()

    def compile(self, *arguments: Any) -> Executable:
        """Trace it now, unless the cache has it. The arguments may be shapes."""
        patched = patches.count()
        if not (cache.folder() and jax.default_backend() == "cpu" and jax.device_count() == 1):
            return self._traced(arguments, None)
        leaves, structure = jax.tree.flatten(arguments)
        options = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
        form = repr((structure, [jax.typeof(x) for x in leaves], options))
        with self._lock:
            if (form, patched) not in self._loaded:
                name = self._name(form)
                stored = self._stored(name) if name else None
                self._loaded[form, patched] = stored or self._traced(arguments, name)
            return self._loaded[form, patched]

    def _name(self, form: str) -> str | None:
        """The name of its cache entry, or `None` if any of the user's code is in it."""
        parts = fingerprint.of_objects(self._parts)
        if not (code := parts and (_code_digests[-1] if _code_digests else fingerprint.of_code())):
            return None
        processor = xla_client.get_topology_for_devices(jax.devices()).fingerprint()
        identity = repr((self.jitted.__qualname__, form, parts, code, processor))
        return f"upslope-{hashlib.sha256(identity.encode()).hexdigest()}"

    def _stored(self, name: str) -> Executable | None:
        try:
            shapes, content = pickle.loads(zlib.decompress(cache.read(name)))
        except Exception:  # It is missing or damaged.
            return None

        def load() -> Any:
            with contextlib.suppress(Exception):
                return serialize_executable.deserialize_and_load(*content)

        return Executable(self.jitted, shapes, load)

    def _traced(self, arguments: tuple[Any, ...], name: str | None) -> Executable:
        before = name and fingerprint.of_objects(self._parts)
        lowered = self.jitted.lower(*arguments)
        shapes = jax.tree.map(_shape, lowered.out_info)
        is_pure = before == (name and fingerprint.of_objects(self._parts))

        def compile_and_store() -> None:
            if not (name and is_pure):  # What tracing has changed, loading would not.
                lowered.compile()
            elif content := cache.compiled_and_serialized(lowered):
                with contextlib.suppress(Exception):
                    cache.write(name, zlib.compress(pickle.dumps((shapes, content)), 1))

        return Executable(self.jitted, shapes, compile_and_store)


def _shape(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)


@contextlib.contextmanager
def code_read_once() -> Iterator[None]:
    """Digest the code once for all the programs compiled inside. No code may change meanwhile."""
    _code_digests.append(fingerprint.of_code() if cache.folder() else None)
    try:
        yield
    finally:
        _code_digests.pop()
