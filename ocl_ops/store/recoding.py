"""A table's images in the codec that a write asks for, and the format version that they need."""

from collections import Counter

import pyarrow as pa

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.fields.arrow import Rows, kinds_of, to_table

CODECS = ("source", "fast")
_VERSION_1_CODECS = {"jpeg", "file", "raw"}


def with_fast_codec(table: pa.Table, repairs: Counter[str]) -> pa.Table:
    """Recode every image and clip. Those that must keep their bytes are counted in `repairs`."""

    def recoded(value: EncodedImage | EncodedVideo | None) -> EncodedImage | EncodedVideo | None:
        return None if value is None else value.with_fast_codec(repairs)

    for name in _encoded_columns(table):
        column = table.select([name])
        kinds = kinds_of(column.schema)
        column = to_table(({name: recoded(row.get(name))}, kinds) for row in Rows(column))
        table = table.set_column(table.column_names.index(name), table.field(name), column[name])
    return table


def version_needed(table: pa.Table) -> int:
    codecs = {
        codec
        for name in _encoded_columns(table)
        for codec in table.select([name]).flatten()[f"{name}.codec"].drop_null().to_pylist()
    }
    stills = {codec for codec in codecs if not codec.startswith("{")}
    return 1 if stills <= _VERSION_1_CODECS else 2


def _encoded_columns(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if "codec" in getattr(field.type, "names", ())]
