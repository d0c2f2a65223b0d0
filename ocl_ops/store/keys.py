"""Find samples by key, and keys that come twice."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array
from ocl_ops.errors import StoreError
from ocl_ops.fields.kinds import KEY
from ocl_ops.store.row_groups import RowGroupReader

# A smaller store has no index of its keys, since they are all read in a moment.
INDEXED_ROWS = 10_000


class KeyFinder:
    def __init__(self, store: RowGroupReader) -> None:
        self._store = store

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        return self._store.read_columns([KEY])[KEY]

    @cached_property
    def hashes(self) -> Array:
        """(N,) uint32: the CRC-32 of each key."""
        store, index = self._store, self._store.manifest.key_index
        if index and store.folder.exists(index.name):  # An append replaces it.
            data = store.folder.read(index.name)
            if zlib.crc32(data) != index.crc32:
                raise StoreError(f"{store.folder / index.name} is altered. Delete or restore it.")
            hashes = np.frombuffer(data, "<u4")[: store.manifest.rows]
            return hashes if store.chosen is None else hashes[store.chosen]
        keys = (part.read_columns([KEY])[KEY].cast(pa.binary()) for part in store.by_part())
        return np.fromiter((zlib.crc32(key) for each in keys for key in each.to_pylist()), "<u4")

    def candidates(self, key: str) -> list[int]:
        """The positions of the samples with this key and, rarely, of another."""
        positions: list[int] = np.flatnonzero(self.hashes == zlib.crc32(key.encode())).tolist()
        return positions

    def find_all(self, keys: Sequence[str]) -> tuple[Array, list[str]]:
        """The positions of the samples with these keys, and the keys that none has."""
        import pyarrow.compute as pc

        wanted = pa.array(keys, pa.string())
        missing = wanted.filter(pc.invert(pc.is_in(wanted, self.keys.combine_chunks())))
        return np.flatnonzero(pc.is_in(self.keys, wanted)), missing.to_pylist()


def repeated_keys(stores: Sequence[RowGroupReader], hashes: Sequence[Array]) -> Counter[str]:
    """Key -> its count, for the last store's keys that come more than once in all of them."""
    distinct, counts = np.unique(np.concatenate(hashes), return_counts=True)
    suspects = np.intersect1d(distinct[counts > 1], hashes[-1])
    if not len(suspects):
        return Counter()
    found = [
        Counter(
            store.at(np.flatnonzero(np.isin(own, suspects))).read_columns([KEY])[KEY].to_pylist()
        )
        for store, own in zip(stores, hashes, strict=True)
    ]
    total = sum(found, Counter[str]())
    return Counter({key: total[key] for key in found[-1] if total[key] > 1})
