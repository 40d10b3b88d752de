"""Policies, checkpoints and learners: named arrays and a JSON header, in one safetensors file."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError

Kind = Literal["policy", "checkpoint", "learner"]

VERSIONS: dict[Kind, int] = {"policy": 1, "checkpoint": 1, "learner": 1}
MAX_HEADER_BYTES = 16 * 2**20
PARTIAL_SUFFIX = ".partial"


class Saved(NamedTuple):
    """The contents of a file."""

    path: Path
    header: dict[str, Any]
    arrays: dict[str, NDArray[Any]]

    def fill(self, template: Any) -> Any:
        """The saved arrays in the structure of `template`, whose shapes they must have."""
        entries, structure = jax.tree.flatten_with_path(template)
        names = [_name(path) for path, _ in entries]
        for name in sorted(set(names) ^ set(self.arrays)):
            how = "has an unexpected" if name in self.arrays else "lacks the"
            raise self._mismatch(f"{how} array {name}")
        leaves = []
        for name, (_, like) in zip(names, entries, strict=True):
            found, wanted = self.arrays[name], jax.eval_shape(_raw, like) if _is_key(like) else like
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                raise self._mismatch(
                    f"has {name} as {found.dtype}{list(found.shape)}, where "
                    f"{wanted.dtype}{list(wanted.shape)} is needed"
                )
            is_key = _is_key(like)
            leaves.append(
                jax.random.wrap_key_data(jnp.asarray(found), impl=jax.random.key_impl(like))
                if is_key
                else found
            )
        return jax.device_put(jax.tree.unflatten(structure, leaves))

    def _mismatch(self, what: str) -> UpslopeError:
        return UpslopeError(
            f"{self.path} {what}. Use the settings, code and environment it was saved with."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the new one, whenever the process dies."""
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a forbidden path into a refusal."""
    try:
        yield
    except OSError as error:
        raise UpslopeError(f"Cannot write {path}: {error.strerror or error}.") from error


def save(path: Path, kind: Kind, header: Mapping[str, Any], tree: Any) -> None:
    """Write a tree of arrays with its header."""
    # safetensors silently scrambles an array that is not C-contiguous.
    arrays = {
        _name(where): np.array(_raw(leaf), order="C")
        for where, leaf in jax.tree.leaves_with_path(tree)
    }
    metadata = {
        "format": f"upslope-{kind}",
        "version": str(VERSIONS[kind]),
        "checksum": _checksum(arrays),
        "header": json.dumps(header, allow_nan=False),
    }
    if len(json.dumps(metadata)) + 200 * len(arrays) > MAX_HEADER_BYTES:
        raise UpslopeError(
            f"Cannot write {path}: its description would pass {MAX_HEADER_BYTES >> 20} MiB. "
            "Give large Box spaces one bound for all entries."
        )
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read(path: Path, kind: Kind) -> Saved:
    """Read a file, refusing one that is missing, cut off, foreign, damaged or too new."""
    _check_opening(path, kind)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_stamp(path, kind, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise UpslopeError(f"{path} is cut off or damaged ({error}). Use another copy.") from None
    if metadata.get("checksum") != _checksum(arrays):
        raise UpslopeError(f"{path} is damaged: its arrays fail their checksum. Use another copy.")
    with understanding(path):
        return Saved(path, dict(json.loads(metadata["header"])), arrays)


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Name the file when its header turns out to be malformed."""
    try:
        yield
    except UpslopeError as error:
        raise UpslopeError(f"{path}: {error}") from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise UpslopeError(f"{path} has a damaged header ({error!r:.200}).") from None


def check_version(path: Path, kind: str, version: object, newest: int) -> None:
    """Refuse a format that this release does not know."""
    if not str(version).isdecimal() or len(str(version)) > 9 or int(str(version)) < 1:
        raise UpslopeError(f"{path} has the unknown {kind} format version {version!r:.40}.")
    if int(str(version)) > newest:
        raise UpslopeError(
            f"{path} has {kind} format version {version}, from a newer upslope; this one reads up "
            f"to version {newest}. Upgrade upslope."
        )


def _check_opening(path: Path, kind: Kind) -> None:
    try:
        with path.open("rb") as file:
            opening = file.read(9)
    except OSError as error:
        raise UpslopeError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(opening) < 9:
        raise UpslopeError(f"{path} is empty or cut off. Use another copy.")
    if opening[8:] != b"{":
        raise UpslopeError(f"{path} is not an upslope {kind}, which is a safetensors file.")
    if int.from_bytes(opening[:8], "little") > MAX_HEADER_BYTES:
        raise UpslopeError(f"{path} has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB.")


def _check_stamp(path: Path, kind: Kind, metadata: Mapping[str, str]) -> None:
    stamp = metadata.get("format")
    if stamp != f"upslope-{kind}":
        other = next((name for name in VERSIONS if stamp == f"upslope-{name}"), None)
        found = f"an upslope {other}" if other else "a safetensors file from another program"
        raise UpslopeError(f"{path} is not an upslope {kind}: it is {found}.")
    check_version(path, kind, metadata.get("version"), VERSIONS[kind])


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> str:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(quote(jax.tree_util.keystr((key,), simple=True), safe="") for key in path)


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
