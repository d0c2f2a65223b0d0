"""Hashes of many keys at once, which are the same in every process."""

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array
from ocl_ops.jit import kernel


def hash_strings(strings: pa.Array) -> Array:
    """(N,) uint64, by FNV-1a."""
    if not len(strings):
        return np.empty(0, np.uint64)
    _, offsets, data = strings.buffers()
    edges = np.frombuffer(offsets, np.int64 if strings.type == pa.large_string() else np.int32)
    edges = edges[strings.offset :][: len(strings) + 1].astype(np.int64)
    return _hash(np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), edges)


@kernel
def _hash(data: Array, edges: Array) -> Array:
    hashes = np.empty(len(edges) - 1, np.uint64)
    for number in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for at in range(edges[number], edges[number + 1]):
            value = (value ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[number] = value
    return hashes
