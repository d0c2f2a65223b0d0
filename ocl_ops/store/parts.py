"""One Parquet file of a store, written and read."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ocl_ops.engine.files import Folder
from ocl_ops.errors import StoreError
from ocl_ops.fields.arrow import kinds_of
from ocl_ops.store.manifest import Part

# A row group is the unit of shuffling, so a window should hold dozens of them.
ROW_GROUP_BYTES, ROW_GROUP_ROWS = 4 << 20, 128


def write_part(folder: Folder, name: str, table: pa.Table) -> Part:
    groups = list(_row_groups(table))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression=_compression(table.schema),
        use_dictionary=False,
        write_statistics=[field.name for field in table.schema if not field.type.num_fields],
        write_page_checksum=True,
    ) as writer:
        for group in groups:
            writer.write_table(group)
    data = memoryview(sink.getvalue())
    folder.write(name, data)
    return Part(name, len(data), zlib.crc32(data), [(len(g), g.nbytes) for g in groups])


def read_row_group(
    folder: Folder, name: str, index: int, columns: Sequence[str] | None = None
) -> pa.Table:
    with _open_part(folder, name) as file:
        return file.read_row_group(index, columns, use_threads=False)


def read_part(folder: Folder, name: str) -> pa.Table:
    with _open_part(folder, name) as file:
        return file.read(use_threads=False)


@contextmanager
def _open_part(folder: Folder, name: str) -> Iterator[pq.ParquetFile]:
    try:
        with folder.fs.open_input_file(folder.join(name)) as source:
            yield pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
    except (OSError, pa.ArrowInvalid) as error:
        raise StoreError(
            f"{folder.join(name)} cannot be read: {' '.join(str(error).split())}. If the store "
            "was replaced meanwhile, open it again; otherwise, write it again."
        ) from error


def _row_groups(table: pa.Table) -> Iterator[pa.Table]:
    """Slices within both caps; a single larger row goes alone."""
    pieces = max(-(-table.nbytes // ROW_GROUP_BYTES), -(-len(table) // ROW_GROUP_ROWS))
    if pieces == 1 or len(table) == 1:
        yield table
        return
    step = -(-len(table) // pieces)
    for start in range(0, len(table), step):
        yield from _row_groups(table.slice(start, step))


def _compression(schema: pa.Schema) -> dict[str, str]:
    """Parquet's leaf columns -> codec. Images gain almost nothing, and would stream slower."""
    sink = pa.BufferOutputStream()
    pq.write_table(schema.empty_table(), sink)
    leaves = [leaf.path for leaf in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]
    images = {f"{name}.data" for name, kind in kinds_of(schema).items() if kind.role == "image"}
    return {leaf: "none" if leaf in images else "zstd" for leaf in leaves}
