"""Samples to and from Arrow tables of plain types. docs/store-format.md lists the columns."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array, Sample
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.errors import FieldError
from ocl_ops.fields.kinds import CANONICAL, RUN_ROLES, TEXT_DTYPES, Kind, Kinds, merge_kinds
from ocl_ops.fields.layout import present, validate_and_encode

Reader = Callable[[int], Any]

_PIECE_BYTES = 80 << 20  # A little more than a read task takes in, so that most give one piece.
_KIND_METADATA = b"ocl_ops.kind"
_DTYPES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_NUMBERS = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in _DTYPES}
_SHAPE = ("shape", pa.list_(pa.int32()))
_IMAGE = pa.struct(
    [
        ("data", pa.large_binary()),
        ("codec", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("orientation", pa.int32()),
    ]
)
_VIDEO = pa.struct(
    [
        ("data", pa.large_binary()),
        _SHAPE,
        ("codec", pa.string()),
        ("orientation", pa.int32()),
        ("packets", pa.large_binary()),
        ("frames", pa.large_binary()),
    ]
)
_RUNS = pa.struct(
    [_SHAPE, ("dtype", pa.string()), ("lengths", pa.large_binary()), ("values", pa.large_binary())]
)
_TENSOR = pa.struct([_SHAPE, ("dtype", pa.string()), ("data", pa.large_binary())])


def schema_of(kinds: Mapping[str, Kind]) -> pa.Schema:
    """The columns for these kinds, each of which has its dtype and ndim."""
    return pa.schema(
        pa.field(name, _type_of(kind), metadata={_KIND_METADATA: json.dumps(kind.to_json())})
        for name, kind in kinds.items()
    )


def kinds_of(schema: pa.Schema) -> Kinds:
    """The kinds of those columns that have one in their metadata."""
    return {
        field.name: Kind(**json.loads(field.metadata[_KIND_METADATA]))
        for field in schema
        if _KIND_METADATA in (field.metadata or {})
    }


def to_table(conformed: Iterable[tuple[Sample, Kinds]], kinds: Kinds | None = None) -> pa.Table:
    """A row for each encoded sample. Columns in `kinds` come first, even if all null."""
    samples, kinds = [], kinds or {}
    for sample, own_kinds in conformed:
        samples.append(sample)
        if own_kinds != kinds:
            kinds = merge_kinds(kinds, own_kinds)
    columns = [_encode([s.get(name) for s in samples], kind) for name, kind in kinds.items()]
    return pa.Table.from_arrays(columns, schema=schema_of(kinds))


def to_tables(
    conformed: Iterable[tuple[Sample, Kinds]], kinds: Kinds | None = None
) -> Iterator[pa.Table]:
    """As `to_table`, in pieces, since results can be many times the size of their source."""
    piece: list[tuple[Sample, Kinds]] = []
    filled = 0
    for result in conformed:
        piece.append(result)
        for value in result[0].values():
            filled += len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)
        if filled >= _PIECE_BYTES:
            yield to_table(piece, kinds)
            piece, filled = [], 0
    if piece:
        yield to_table(piece, kinds)


class Rows:
    """A table's rows as compact samples, whose read-only arrays point into the table.

    Samples are built on request: thousands of long-lived ones keep the garbage collector busy.
    """

    def __init__(self, table: pa.Table, image_bytes: Reader | None = None) -> None:
        """`image_bytes` stands in for the `data` of `image`, where the table has the rest."""
        self._length = len(table)
        self.columns: dict[str, Reader] = {}
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            if image_bytes and name == "image":
                self.columns[name] = _picture_reader(column, image_bytes, lazy=True)
            else:
                self.columns[name] = _reader(column)

    def __getitem__(self, row: int) -> Sample:
        """Nulls are absent fields."""
        return {n: value for n, read in self.columns.items() if (value := read(row)) is not None}

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(self._length))


def shape_columns(name: str, kind: Kind) -> list[str]:
    """The least to read of a field for `shapes_in`; "a.b" is member b of the struct a."""
    type_ = _type_of(kind)
    if not pa.types.is_struct(type_):
        return [name]
    return [f"{name}.height", f"{name}.width"] if type_ == _IMAGE else [f"{name}.shape"]


def all_but_data(name: str, kind: Kind) -> list[str]:
    """The members of an image field other than its bytes."""
    return [f"{name}.{member}" for member in _type_of(kind).names if member != "data"]


def shapes_in(column: pa.ChunkedArray) -> list[tuple[int, ...] | None]:
    """The shape of each row of a field that lies on pixels, or None where it is absent."""
    members = dict(zip(column.type.names, column.flatten(), strict=True))
    if "shape" in members:
        return [shape and tuple(shape) for shape in members["shape"].to_pylist()]
    sides = zip(members["height"].to_pylist(), members["width"].to_pylist(), strict=True)
    return [height and (height, width, 3) for height, width in sides]


def recover_kinds(table: pa.Table, known: Kinds, declared: Collection[str] = ()) -> Kinds:
    """The table's kinds, with `known` for columns whose metadata one of Ray's own steps lost.

    Arrays that are left without one are an error, unless the caller has them `declared`.
    """
    kinds = {name: known[name] for name in table.column_names if name in known}
    kinds |= kinds_of(table.schema)
    for field in table.schema:
        ours = any(_is_struct(field.type, layout) for layout in (_IMAGE, _VIDEO, _RUNS, _TENSOR))
        # Beside our own fields, a list may have been boxes, or have had a row per object.
        unsure = ours or (_is_list(field.type) and known)
        if unsure and field.name not in (*kinds, *CANONICAL, *declared):
            raise FieldError(
                f"Field {field.name!r} has no kind; Ray's map, filter, select_columns and "
                "rename_columns drop them. Do that step with an operator, or restore the kind "
                f"with apply(ds, [], kinds={{{field.name!r}: ...}})."
            )
    return kinds


def normalize_table(table: pa.Table, known: Kinds) -> pa.Table:
    """The table itself if `to_table` made it; otherwise its samples, checked and encoded."""
    kinds = kinds_of(table.schema)
    if table.schema.equals(schema_of(kinds)):
        return table
    kinds = recover_kinds(table, known)
    return to_table(validate_and_encode(present(sample, kinds), kinds) for sample in Rows(table))


def _type_of(kind: Kind) -> pa.DataType:
    if kind.role == "image" and kind.ndim in (3, 4):
        return _IMAGE if kind.ndim == 3 else _VIDEO
    if kind.role in RUN_ROLES:
        return _RUNS
    if kind.role == "boxes":
        return pa.list_(pa.list_(pa.float32(), 4))
    if kind.ndim > 1:
        return _TENSOR
    if kind.dtype in TEXT_DTYPES:
        item = pa.large_binary() if kind.dtype == "bytes" else pa.string()
    else:
        item = pa.from_numpy_dtype(np.dtype(kind.dtype))
    return pa.list_(item) if kind.ndim else item


def _encode(values: Sequence[Any], kind: Kind) -> pa.Array:
    type_ = _type_of(kind)
    if kind.dtype in TEXT_DTYPES:
        return pa.array(values, type_)
    if pa.types.is_struct(type_):
        return pa.array([v if v is None else _struct_row(v, kind.dtype) for v in values], type_)
    absent = np.array([value is None for value in values], bool)
    if not kind.ndim:
        return pa.array(np.array([0 if v is None else v for v in values], kind.dtype), mask=absent)
    parts = [np.empty(0, kind.dtype), *(v.ravel() for v in values if v is not None and len(v))]
    items = pa.array(np.concatenate(parts).astype(kind.dtype, copy=False))
    if kind.role == "boxes":
        items = pa.FixedSizeListArray.from_arrays(items, 4)
    offsets = np.cumsum([0, *(0 if v is None else len(v) for v in values)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(absent))


def _struct_row(value: Any, dtype: str) -> tuple[Any, ...]:
    if isinstance(value, EncodedImage):
        return value.data, value.codec, value.height, value.width, value.orientation
    if isinstance(value, EncodedVideo):
        index = value.packets.tobytes(), value.frames.tobytes()
        return value.data, value.shape, value.codec, value.orientation, *index
    if isinstance(value, RunLengthMask):
        return value.shape, dtype, value.lengths.tobytes(), value.values.astype(dtype).tobytes()
    return value.shape, dtype, value.astype(dtype, copy=False).tobytes()


def _reader(column: pa.Array) -> Reader:
    if not column.null_count:
        return _reader_without_nulls(column)
    read, valid = _reader_without_nulls(column.drop_null()), column.is_valid().to_pylist()
    places = list(accumulate(valid, initial=0))
    return lambda row: read(places[row]) if valid[row] else None


def _picture_reader(column: pa.Array, data: Reader, *, lazy: bool = False) -> Reader:
    if "frames" not in column.type.names:
        codec, height, width, turn = _member_readers(column, pa.struct(list(_IMAGE)[1:]))
        source = partial(partial, data) if lazy else data
        return lambda row: EncodedImage(source(row), codec(row), height(row), width(row), turn(row))
    shape, codec, turn, packets, frames = _member_readers(column, pa.struct(list(_VIDEO)[1:]))
    return lambda row: EncodedVideo(
        data(row),
        codec(row),
        shape(row)[1],
        shape(row)[2],
        turn(row),
        np.frombuffer(packets(row), np.int64).reshape(-1, 3),
        np.frombuffer(frames(row), np.int64),
    )


def _reader_without_nulls(column: pa.Array) -> Reader:
    if _is_struct(column.type, _IMAGE) or _is_struct(column.type, _VIDEO):
        return _picture_reader(column, next(_member_readers(column, _IMAGE)))
    if _is_struct(column.type, _RUNS):
        shape, dtype, lengths, values = _member_readers(column, _RUNS)
        return lambda row: RunLengthMask(
            shape(row),
            np.frombuffer(lengths(row), np.uint32),
            np.frombuffer(values(row), dtype(row)),
        )
    if _is_struct(column.type, _TENSOR):
        shape, dtype, data = _member_readers(column, _TENSOR)
        return lambda row: np.frombuffer(data(row), dtype(row)).reshape(shape(row))
    if _is_number(column.type):
        return partial(getitem, _numbers(column))
    if _is_list(column.type):
        items, trailing = _items(column), []
        if pa.types.is_fixed_size_list(items.type):
            items, trailing = _items(items), [items.type.list_size]
        if _is_number(items.type):
            return _list_reader(column, _numbers(items).reshape(-1, *trailing))
    return partial(getitem, column.to_pylist())


def _member_readers(column: pa.Array, layout: pa.DataType) -> Iterator[Reader]:
    for member in layout:
        values = column.field(member.name)
        if member.type == pa.large_binary():
            _, offsets, data = (values := _as_large(values)).buffers()
            edges = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
            yield _slicer(memoryview(data or b"").cast("B").toreadonly(), edges.tolist())
        elif _is_list(member.type):
            yield _list_reader(values, tuple(_numbers(_items(values)).tolist()))
        else:
            yield partial(getitem, values.to_pylist())


def _as_large(values: pa.Array) -> pa.Array:
    return values if values.type == pa.large_binary() else values.cast(pa.large_binary())


def _list_reader(column: pa.Array, flat: Any) -> Reader:
    if isinstance(column, pa.FixedSizeListArray):
        return _slicer(flat, [row * column.type.list_size for row in range(len(column) + 1)])
    edges = _numbers(column.offsets)
    return _slicer(flat, (edges - edges[0]).tolist())


def _items(column: pa.Array) -> pa.Array:
    """The lists' items, end to end. `flatten` would import pyarrow.compute."""
    if isinstance(column, pa.FixedSizeListArray):
        size = column.type.list_size
        return column.values.slice(column.offset * size, len(column) * size)
    first, last = _numbers(column.offsets)[[0, -1]].tolist()
    return column.values.slice(first, last - first)


def _numbers(array: pa.Array) -> Array:
    """Shared where possible. `to_numpy` would import pandas, which takes a quarter of a second."""
    if array.null_count:
        return np.asarray(array.to_numpy(zero_copy_only=False))
    data, chosen = array.buffers()[1] or b"", slice(array.offset, array.offset + len(array))
    if array.type == pa.bool_():
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[chosen].view(bool)
    return np.frombuffer(memoryview(data).toreadonly(), _NUMBERS[array.type], chosen.stop)[chosen]


def _slicer(flat: Any, edges: list[int]) -> Reader:
    return lambda row: flat[edges[row] : edges[row + 1]]


def _is_struct(type_: pa.DataType, layout: pa.DataType) -> bool:
    return bool(pa.types.is_struct(type_) and set(type_.names) == set(layout.names))


def _is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(type_: pa.DataType) -> bool:
    return type_ in _NUMBERS
