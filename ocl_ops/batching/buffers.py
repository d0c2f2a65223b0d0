"""Memory for batches. Pages that have been used before cost a twentieth of fresh ones."""

import weakref
from collections import deque
from contextlib import suppress
from math import prod

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from ocl_ops.fields.types import Array


class Buffers:
    """Lends arrays for one field to any thread.

    One comes back only when its last view or tensor has gone.
    """

    def __init__(self, most_spare: int = 32) -> None:
        self._spare: deque[Array] = deque(maxlen=most_spare)

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        return Buffers, (self._spare.maxlen,)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        block = self._block(size)
        lease = pa.py_buffer(block[:size])  # NumPy's views would skip over an array, but not this.
        weakref.finalize(lease, self._spare.append, block)
        return np.frombuffer(lease, dtype).reshape(shape)

    def _block(self, size: int) -> Array:
        with suppress(IndexError):
            if len(block := self._spare.pop()) >= size:
                return block  # Otherwise it goes, so there are never more than were in use at once.
        # Pages past `size` cost nothing until a larger batch touches them.
        return np.empty(1 << max(size - 1, 0).bit_length(), np.uint8)
