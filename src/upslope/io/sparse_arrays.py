"""An array that is mostly zeros, as its other values and one bit for each entry."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError
from upslope.io.safetensors import Stored

_BITS = "/nonzero"
_ENTRY_BYTES = 100  # About what one more array adds to a file's header.


def split(array: Any) -> dict[str, NDArray[Any]]:
    """The arrays to write, by what follows the name."""
    array = np.asarray(array)
    values, bits = array[array != 0], np.packbits(array != 0)
    is_shorter = values.nbytes + bits.nbytes + _ENTRY_BYTES < array.nbytes
    return {"": values, _BITS: bits} if is_shorter else {"": array}


class Scattered(NamedTuple):
    """A sparse array, still in its file."""

    values: Stored
    bits: Stored
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def whole(self) -> NDArray[Any]:
        """The dense array."""
        size = math.prod(self.shape)
        if self.bits.shape == (-(-size // 8),) and self.bits.dtype == np.uint8:
            flags = np.unpackbits(self.bits.whole(), count=size).astype(bool)
            if self.values.shape == (flags.sum(),):
                array = np.zeros(size, self.dtype)
                array[flags] = self.values.whole()
                return array.reshape(self.shape)
        raise UpslopeError(
            f"{self.values.file.path} has a pruned array that does not fit the shape "
            f"{self.shape}. Use the settings and code it was saved with."
        )


def joined(arrays: Mapping[str, Stored], likes: Mapping[str, Any]) -> dict[str, Any]:
    """A file's arrays, with each pair that `split` made as one, shaped as in `likes`."""
    whole: dict[str, Any] = dict(arrays)
    for name, like in likes.items():
        if name in arrays and name + _BITS in arrays:
            whole[name] = Scattered(arrays[name], whole.pop(name + _BITS), like.shape)
    return whole
