"""The safetensors layout, written and read a piece at a time so that no large array is copied.

The library's own writer needs a whole second copy, or a temporary file that a kill leaves behind.
"""

import functools
import json
import math
import operator
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

_PIECE_BYTES = 2**24


class Outgoing(NamedTuple):
    """An array to write, of which only the first `rows` are kept."""

    array: Any
    rows: int | None = None

    @classmethod
    def trimmed(cls, array: Any) -> "Outgoing":
        """Without the rows of zero bytes at its end."""
        if not array.ndim:
            return cls(array)
        for start in reversed(range(0, len(array), _piece_rows(array))):
            rows = _piece(array, start, len(array))
            if (used := np.flatnonzero(_as_bytes(rows).reshape(len(rows), -1).any(axis=1))).size:
                return cls(array, start + int(used[-1]) + 1)
        return cls(array, 0)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.array.dtype)
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in the file."""
        return tuple(self.array.shape if self.rows is None else (self.rows, *self.array.shape[1:]))

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in C order."""
        if not self.shape:
            yield _as_bytes(np.array(self.array))
            return
        for start in range(0, self.shape[0], _piece_rows(self.array)):
            yield _as_bytes(_piece(self.array, start, self.shape[0]))


class OpenFile:
    """A file that stays the same one, whatever replaces it at its path. It closes when dropped."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, count: int) -> bytearray:
        """`count` bytes, or fewer at the end of the file."""
        content = bytearray(count)
        self._file.seek(offset)
        del content[self._file.readinto(content) :]
        return content


class Stored(NamedTuple):
    """An array that is still in its file."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> NDArray[Any]:
        content = self.file.read(self.offset, self.nbytes)
        return np.frombuffer(content, self.dtype).reshape(self.shape)

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in C order."""
        for start in range(0, self.nbytes, _PIECE_BYTES):
            count = min(_PIECE_BYTES, self.nbytes - start)
            yield np.frombuffer(self.file.read(self.offset + start, count), np.uint8)

    def restore_into(self, blank: Any) -> Any:
        """`blank`, which is donated, with this array as its first rows."""
        if not self.shape:
            return jax.device_put(self.whole())
        row_bytes, step = math.prod(self.shape[1:]) * self.dtype.itemsize, _piece_rows(self)
        for start in range(0, self.shape[0], step):
            shape = min(step, self.shape[0] - start), *self.shape[1:]
            piece = self._replace(offset=self.offset + start * row_bytes, shape=shape).whole()
            blank = _overwrite(blank, piece, start).block_until_ready()
        return blank


def checksum(arrays: Mapping[str, Outgoing | Stored], description: str) -> str:
    """The CRC-32 of a description, and then of the arrays' bytes in the order of their names."""
    total = zlib.crc32(description.encode())
    for name in sorted(arrays):
        for piece in arrays[name].pieces():
            total = zlib.crc32(piece.data, total)
    return f"{total:08x}"


def listing(arrays: Mapping[str, Outgoing | Stored]) -> str:
    """A line with the name, the dtype and the shape of each array."""
    return "".join(
        f"{name} {_CODES[x.dtype]} {list(x.shape)}\n" for name, x in sorted(arrays.items())
    )


def write(file: BinaryIO, arrays: Mapping[str, Outgoing], metadata: Mapping[str, str]) -> None:
    """Write arrays, the widest dtypes first so that each is aligned."""
    order = sorted(arrays, key=lambda name: (-arrays[name].array.dtype.itemsize, name))
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in order:
        shape, dtype = arrays[name].shape, arrays[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        file.writelines(piece.data for piece in arrays[name].pieces())


def index(file: OpenFile, table: Mapping[str, Any], start: int) -> dict[str, Stored]:
    """Where each array of a header's table is. They must fill the file from `start` exactly."""
    dtypes, arrays, end = {code: dtype for dtype, code in _CODES.items()}, {}, start
    for name, x in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        shape = tuple(map(operator.index, x["shape"]))
        arrays[name] = Stored(file, end, shape, dtypes[x["dtype"]])
        span = [end - start, (end := end + arrays[name].nbytes) - start]
        if span != x["data_offsets"] or min(shape, default=0) < 0:
            raise ValueError(f"{name} is out of place")
    if end != file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its arrays end at {end:,}")
    return arrays


_CODES: dict[np.dtype[Any], str] = {
    np.dtype(bool): "BOOL",
    np.dtype(jax.dtypes.bfloat16): "BF16",
    np.dtype(np.complex64): "C64",
    **{np.dtype(f"f{size}"): f"F{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"{x}{size}"): f"{x.upper()}{8 * size}" for x in "iu" for size in (1, 2, 4, 8)},
}


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(array: Any, rows: Any, start: Any) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(array, rows, start, 0)


def _piece_rows(array: Any) -> int:
    row_bytes: int = math.prod(array.shape[1:]) * array.dtype.itemsize
    return max(1, _PIECE_BYTES // max(1, row_bytes))


def _piece(array: Any, start: int, stop: int) -> NDArray[Any]:
    """A copy of the rows from `start`, up to a piece's worth. Slices of one size compile once."""
    size = _piece_rows(array)
    if len(array) <= size or isinstance(array, np.ndarray):
        return np.array(np.asarray(array)[start : min(start + size, stop)], order="C")
    first = min(start, len(array) - size)
    rows = np.asarray(jax.lax.dynamic_slice_in_dim(array, first, size))
    return np.ascontiguousarray(rows[start - first : stop - first])


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)
