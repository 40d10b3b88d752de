"""The safetensors layout, written and read a piece at a time so that no large array is copied.

The library's own writer needs a whole second copy, or a temporary file that a kill leaves behind.
"""

import functools
import json
import math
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
            if (used := np.flatnonzero(_octets(rows).reshape(len(rows), -1).any(axis=1))).size:
                return cls(array, start + int(used[-1]) + 1)
        return cls(array, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """As written."""
        return tuple(self.array.shape if self.rows is None else (self.rows, *self.array.shape[1:]))

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in C order."""
        if not self.shape:
            yield _octets(np.array(self.array))
            return
        for start in range(0, self.shape[0], _piece_rows(self.array)):
            yield _octets(_piece(self.array, start, self.shape[0]))


class Stored(NamedTuple):
    """An array that is still in its file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def whole(self) -> NDArray[Any]:
        """All of it."""
        flat = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        return flat.reshape(self.shape)

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in C order."""
        size = math.prod(self.shape) * self.dtype.itemsize
        for start in range(0, size, _PIECE_BYTES):
            count = min(_PIECE_BYTES, size - start)
            yield np.fromfile(self.path, np.uint8, count, offset=self.offset + start)

    def pour(self, blank: Any) -> Any:
        """`blank`, which is given up, with this array as its first rows."""
        if not self.shape:
            return jax.device_put(self.whole())
        row_bytes, step = math.prod(self.shape[1:]) * self.dtype.itemsize, _piece_rows(self)
        for start in range(0, self.shape[0], step):
            shape = min(step, self.shape[0] - start), *self.shape[1:]
            piece = self._replace(offset=self.offset + start * row_bytes, shape=shape).whole()
            blank = _overwrite(blank, piece, start).block_until_ready()
        return blank


def checksum(arrays: Mapping[str, Outgoing | Stored]) -> str:
    """The CRC-32 of the arrays' bytes, in the order of their names."""
    total = 0
    for name in sorted(arrays):
        for piece in arrays[name].pieces():
            total = zlib.crc32(piece.data, total)
    return f"{total:08x}"


def write(file: BinaryIO, arrays: Mapping[str, Outgoing], metadata: Mapping[str, str]) -> None:
    """Write arrays, the widest dtypes first so that each is aligned."""
    order = sorted(arrays, key=lambda name: (-arrays[name].array.dtype.itemsize, name))
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in order:
        shape, dtype = arrays[name].shape, np.dtype(arrays[name].array.dtype)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        file.writelines(piece.data for piece in arrays[name].pieces())


def index(path: Path) -> dict[str, Stored]:
    """Where each array is, in a file that safetensors has found well formed."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(length))
    dtypes = {code: dtype for dtype, code in _CODES.items()}
    return {
        name: Stored(path, 8 + length + x["data_offsets"][0], tuple(x["shape"]), dtypes[x["dtype"]])
        for name, x in table.items()
        if name != "__metadata__"
    }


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


def _octets(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)
