"""Check a store's files against its manifest, and the manifest against its files."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from zlib_ng import zlib_ng

from ocl_ops.errors import StoreError
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.io.progress import progress_bar
from ocl_ops.store.labels import count_objects
from ocl_ops.store.manifest import MANIFEST, DamagedManifestError, KeyIndex
from ocl_ops.store.parts import Part
from ocl_ops.store.store import Store

_THREADS, _CHUNK_BYTES = 8, 8 << 20


def verify(store: PathLike | Store) -> list[str]:
    """A line for each file that is missing, cut or altered. Every byte is read."""
    try:
        manifest, faults = Store.open(store).manifest, []
    except DamagedManifestError as error:
        return [str(error)]
    folder, total = manifest.folder, sum(manifest.files.values())
    files: list[Part | KeyIndex] = [*manifest.parts, *filter(None, [manifest.key_index])]
    with ThreadPoolExecutor(_THREADS) as pool, progress_bar("Verifying", total, "B") as bar:
        for file, fault in zip(files, pool.map(partial(fault_of, folder), files), strict=True):
            bar.update(file.bytes)
            if fault:
                faults.append(f"{folder / file.name} {fault}.")
    if faults or manifest.has_checksum:
        return faults
    fault = _contradiction(Store(manifest))
    return [f"{folder / MANIFEST} is altered: {fault}."] if fault else []


def fault_of(folder: Folder, file: Part | KeyIndex) -> str:
    """What is wrong with a file, or ""."""
    try:
        with folder.open(file.name) as opened:
            if (size := opened.size()) != file.bytes:
                change = "cut" if size < file.bytes else "altered"
                return f"is {change}: it has {size:,} bytes, not {file.bytes:,}"
            crc32 = 0
            while chunk := opened.read_buffer(_CHUNK_BYTES):
                crc32 = zlib_ng.crc32(chunk, crc32)
    except FileNotFoundError:
        return "is missing"
    return "" if crc32 == file.crc32 else "is altered: it fails its checksum"


def _contradiction(store: Store) -> str:
    """Where a manifest that has no checksum differs from its parts, which are whole."""
    counts = dict.fromkeys(store.kinds, 0)
    try:
        for table in store.tables():
            for name in counts:
                counts[name] += len(table) - table[name].null_count
    except StoreError:
        return "its fields, class names or row groups are not those in its files"
    if counts != store.counts or count_objects(store).sum() != store.instances:
        return "its counts are not those in its files"
    return ""
