"""Policies, checkpoints, learners and data: arrays and a JSON header in one safetensors file."""

import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from upslope.core.errors import UpslopeError, brief
from upslope.core.joined import as_lists, joined_like
from upslope.io import migration, safetensors, sparse_arrays
from upslope.io.saved_names import named_arrays

Kind = Literal["policy", "checkpoint", "learner", "dataset"]

VERSION = 2
MAX_HEADER_BYTES = 16 * 2**20
PARTIAL_SUFFIX = ".partial"
_REPLAY = "replay/"
_READER_SECONDS = 10.0
_MALFORMED = LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError


class Saved(NamedTuple):
    """The contents of a file."""

    path: Path
    header: dict[str, Any]
    arrays: dict[str, safetensors.Stored]
    version: int

    def fill(self, template: Any) -> Any:
        """The saved arrays in the structure of `template`, whose shapes they must have."""
        listed = as_lists(template)
        leaves = [
            jax.random.wrap_key_data(jnp.asarray(found.whole()), impl=jax.random.key_impl(like))
            if _is_key(like)
            else found.whole()
            for found, like in self._pairs(listed, "")
        ]
        filled = jax.tree.unflatten(jax.tree.structure(listed), leaves)
        return jax.device_put(joined_like(template, filled))

    def restore_into(self, blank: Any) -> Any:
        """The saved replay buffer, read into an empty one, which is donated."""
        pairs = self._pairs(blank, _REPLAY)
        if self.replay_shapes != [list(like.shape) for _, like in pairs]:
            raise self._mismatch("has a replay buffer of another size")
        leaves = [found.restore_into(like) for found, like in pairs]
        return jax.tree.unflatten(jax.tree.structure(blank), leaves)

    @property
    def replay_shapes(self) -> Any:
        """The replay buffer's shapes in memory: the file leaves out the empty rows at the end."""
        return self.header.get("replay_shapes", [])

    def _pairs(self, template: Any, prefix: str) -> list[tuple[Any, Any]]:
        """Each leaf of `template`, after the saved array that fits it."""
        likes = named_arrays(template, prefix)
        arrays = sparse_arrays.joined(self.arrays, likes)
        if self.version == 1:
            with header_errors(self.path):
                arrays = migration.upgraded_arrays(arrays, template)
        saved = {name for name in arrays if name.startswith(_REPLAY) == bool(prefix)}
        for name in sorted(likes.keys() ^ saved):
            how = "has an unexpected" if name in saved else "lacks the"
            raise self._mismatch(f"{how} array {name}")
        for name, like in likes.items():
            found, wanted = arrays[name], jax.eval_shape(_raw, like) if _is_key(like) else like
            shape = (
                max(found.shape[:1], wanted.shape[:1]) + found.shape[1:] if prefix else found.shape
            )
            if (shape, found.dtype) != (wanted.shape, wanted.dtype):
                raise self._mismatch(
                    f"has {name} as {found.dtype}{list(found.shape)}, where "
                    f"{wanted.dtype}{list(wanted.shape)} is needed"
                )
        return [(arrays[name], like) for name, like in likes.items()]

    def _mismatch(self, what: str) -> UpslopeError:
        return UpslopeError(
            f"{self.path} {what}. Use the settings, code and environment it was saved with."
        )


def path_at(path: Any) -> Path:
    """Read an argument that names a file or a folder."""
    if not isinstance(path, str | os.PathLike):
        raise UpslopeError(f"A path is needed, not {brief(path)}.")
    return Path(path).expanduser()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file to write. The old one or the new one is left, whenever the process dies."""
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> None:
    """Rename with retries: on Windows it fails while a reader has the old file open."""
    deadline = time.monotonic() + _READER_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(0.05)
    partial.replace(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a forbidden path into an `UpslopeError`."""
    try:
        yield
    except OSError as error:
        raise UpslopeError(f"Cannot write {path}: {error.strerror or error}.") from error


def save(
    path: Path,
    kind: Kind,
    header: Mapping[str, Any],
    tree: Any,
    replay: Any = None,
    *,
    sparse: Sequence[Any] = (),
) -> None:
    """Write a tree of arrays with its header, and the filled part of a replay buffer.

    Those of its arrays that are in `sparse` are written without their zeros, if that is shorter.
    """
    arrays: dict[str, safetensors.Outgoing] = {}
    for name, leaf in named_arrays(as_lists(tree)).items():
        parts = sparse_arrays.split(leaf) if any(leaf is x for x in sparse) else {"": _raw(leaf)}
        arrays |= {name + suffix: safetensors.Outgoing(x) for suffix, x in parts.items()}
    arrays |= {
        name: safetensors.Outgoing.trimmed(x) for name, x in named_arrays(replay, _REPLAY).items()
    }
    if replay is not None:
        header = {**header, "replay_shapes": [x.shape for x in jax.tree.leaves(replay)]}
    metadata = {
        "format": f"upslope-{kind}",
        "version": str(VERSION),
        "header": json.dumps(header, allow_nan=False),
    }
    metadata["checksum"] = _checksum(arrays, metadata)
    if len(json.dumps(metadata)) + 200 * len(arrays) > MAX_HEADER_BYTES:
        raise UpslopeError(
            f"Cannot write {path}: its description would pass {MAX_HEADER_BYTES >> 20} MiB. "
            "Give large Box spaces one bound for all entries."
        )
    with atomic_write(path) as file:
        safetensors.write(file, arrays, metadata)


def read(path: Path, kind: Kind, *, checked: bool = True) -> Saved:
    """Read a file. Raises if it is missing, cut off, foreign, damaged or too new.

    A first look at a large file's header need not be `checked` against the checksum.
    """
    file, length = _opened(path, kind)
    try:
        table = json.loads(file.read(8, length))
        metadata = table.pop("__metadata__", None) or {}
        _check_stamp(path, kind, metadata)
        arrays = safetensors.index(file, table, 8 + length)
        is_whole = not checked or metadata["checksum"] == _checksum(arrays, metadata)
    except _MALFORMED as error:
        raise UpslopeError(
            f"{path} is cut off or damaged ({error!s:.200}). Use another copy."
        ) from None
    if not is_whole:
        raise UpslopeError(f"{path} is damaged: it fails its checksum. Use another copy.")
    with header_errors(path):
        header, version = dict(json.loads(metadata["header"])), int(metadata["version"])
        header = migration.upgraded_header(header) if version == 1 else header
        return Saved(path, header, arrays, version)


@contextmanager
def header_errors(path: Path) -> Iterator[None]:
    """Name the file when its header turns out to be malformed."""
    try:
        yield
    except UpslopeError as error:
        raise UpslopeError(f"{path}: {error}") from None
    except _MALFORMED as error:
        raise UpslopeError(f"{path} has a damaged header ({error!r:.200}).") from None


def check_version(path: Path, kind: str, version: object, newest: int) -> None:
    """Raise for a format version that this release does not know."""
    if not str(version).isdecimal() or len(str(version)) > 9 or int(str(version)) < 1:
        raise UpslopeError(f"{path} has the unknown {kind} format version {version!r:.40}.")
    if int(str(version)) > newest:
        raise UpslopeError(
            f"{path} has {kind} format version {version}, from a newer upslope; this one reads up "
            f"to version {newest}. Upgrade upslope."
        )


def _opened(path: Path, kind: Kind) -> tuple[safetensors.OpenFile, int]:
    """The file, and the length of its header."""
    try:
        file = safetensors.OpenFile(path)
        opening = file.read(0, 9)
    except OSError as error:
        raise UpslopeError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(opening) < 9:
        raise UpslopeError(f"{path} is empty or cut off. Use another copy.")
    if opening[8:] != b"{":
        raise UpslopeError(f"{path} is not an upslope {kind}, which is a safetensors file.")
    if (length := int.from_bytes(opening[:8], "little")) > MAX_HEADER_BYTES:
        raise UpslopeError(f"{path} has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB.")
    return file, length


def _check_stamp(path: Path, kind: Kind, metadata: Mapping[str, str]) -> None:
    stamp = metadata.get("format")
    if stamp != f"upslope-{kind}":
        other = next((name for name in get_args(Kind) if stamp == f"upslope-{name}"), None)
        found = f"an upslope {other}" if other else "a safetensors file from another program"
        raise UpslopeError(f"{path} is not an upslope {kind}: it is {found}.")
    check_version(path, kind, metadata.get("version"), VERSION)


def _checksum(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    """A file's CRC-32. In version 1, it covers the arrays' bytes alone."""
    lines = "".join(f"{metadata[name]}\n" for name in ("format", "version", "header"))
    is_first = metadata["version"] == "1"
    return safetensors.checksum(arrays, "" if is_first else lines + safetensors.listing(arrays))


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
