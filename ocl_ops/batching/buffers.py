"""Memory for batches that is reused only once nothing refers to it."""

from math import prod

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from ocl_ops.fields.types import Array


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    buffer = pa.allocate_buffer(prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(buffer, dtype).reshape(shape)
