"""Check a store's files against the checksums in its manifest."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from zlib_ng import zlib_ng

from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.io.progress import progress_bar
from ocl_ops.store.parts import Part
from ocl_ops.store.store import Store

_THREADS, _CHUNK_BYTES = 8, 8 << 20


def verify(store: PathLike | Store) -> list[str]:
    """A line for each file that is missing, cut or altered. Every byte is read."""
    opened, faults = Store.open(store), []
    with ThreadPoolExecutor(_THREADS) as pool, progress_bar("Verifying", opened.bytes, "B") as bar:
        results = pool.map(partial(fault_of, opened.folder), opened.parts)
        for part, fault in zip(opened.parts, results, strict=True):
            bar.update(part.bytes)
            if fault:
                faults.append(f"{opened.folder / part.name} {fault}.")
    return faults


def fault_of(folder: Folder, part: Part) -> str:
    """What is wrong with a file, or ""."""
    try:
        with folder.open(part.name) as file:
            if (size := file.size()) != part.bytes:
                change = "cut" if size < part.bytes else "altered"
                return f"is {change}: it has {size:,} bytes, not {part.bytes:,}"
            crc32 = 0
            while chunk := file.read_buffer(_CHUNK_BYTES):
                crc32 = zlib_ng.crc32(chunk, crc32)
    except FileNotFoundError:
        return "is missing"
    return "" if crc32 == part.crc32 else "is altered: it fails its checksum"
