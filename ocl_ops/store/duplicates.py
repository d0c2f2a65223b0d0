"""Find images whose pixels are exactly the same, within a store and between two."""

import hashlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import FieldError
from ocl_ops.fields.arrow import Rows
from ocl_ops.fields.kinds import KEY
from ocl_ops.io.progress import progress_bar
from ocl_ops.store.store import RowGroup, Store

_REMOTE_THREADS = 16


def keys_by_image(*stores: Store) -> list[dict[bytes, list[str]]]:
    """For each store, a digest of each distinct image -> the keys of the samples that show it."""
    forms = set()
    for store in stores:
        if "image" not in store.kinds:
            raise FieldError(f"{store!r} has no field 'image' in which to look for duplicates.")
        codecs = store.read_columns(["image.codec"]).flatten()[0].drop_null().unique()
        forms |= {codec.partition(":")[0] for codec in codecs.to_pylist()}
    # A JPEG and its packed form decode a little differently, so they are compared packed.
    return [_keys_by_image(store, packed="dct" in forms) for store in stores]


def _keys_by_image(store: Store, *, packed: bool) -> dict[bytes, list[str]]:
    def read(group: RowGroup) -> list[tuple[bytes, str]]:
        rows = Rows(store.read_row_group(group.file, group.index, [KEY, "image"]))
        return [(_digest(row["image"], packed), row[KEY]) for row in rows if "image" in row]

    found = defaultdict(list)
    threads = _REMOTE_THREADS if store.is_remote else pa.cpu_count()
    with (
        ThreadPoolExecutor(threads) as pool,
        progress_bar("Comparing", len(store), "images") as bar,
    ):
        for digests in pool.map(read, store.row_groups):
            bar.update(len(digests))
            for digest, key in digests:
                found[digest].append(key)
    return dict(found)


def _digest(image: EncodedImage, packed: bool) -> bytes:
    """Of the pixels, so that neither a file's metadata nor its format hides a copy."""
    if packed and image.codec.startswith(("jpeg", "file")):
        image = image.with_fast_codec(Counter())
    pixels = np.ascontiguousarray(image)
    digest = hashlib.sha256(f"{pixels.shape} {pixels.dtype}".encode())
    digest.update(pixels.data)
    return digest.digest()
