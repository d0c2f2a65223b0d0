"""Read a store back, as a Dataset or sample by sample."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from ocl_ops.arrays import Sample
from ocl_ops.fields.arrow import Rows, kinds_of, normalize_table
from ocl_ops.fields.layout import expand, present
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.report import Report, check_max_bad
from ocl_ops.store.parts import Part, read_part
from ocl_ops.store.store import Store

if TYPE_CHECKING:
    from ray.data import Dataset

    from ocl_ops.engine.execution import Origin


def read(store: PathLike | Store) -> "Dataset":
    """The store's samples as a Dataset of compact rows, one task a file."""
    from ocl_ops.engine.execution import Origin
    from ocl_ops.engine.resources import check_shared
    from ocl_ops.engine.source import TaskSource

    opened = Store.open(store)
    origin = Origin.begin(len(opened), opened.kinds)
    check_shared([opened.folder / opened.parts[0].name])
    tasks = [
        (partial(_blocks, origin, index, opened.folder, part), part.rows, part.bytes)
        for index, part in enumerate(opened.parts)
    ]
    return TaskSource("Store", opened.kinds, tasks, resumable=True).to_dataset(origin)


def samples(
    source: "PathLike | Store | Dataset", *, max_bad: float | None = None
) -> Iterator[Sample]:
    """Yield each sample as a dict of NumPy arrays. A store is read here, without Ray.

    `max_bad` applies to a Dataset, as in `write`.
    """
    check_max_bad(max_bad)
    ray_data = sys.modules.get("ray.data")
    if ray_data and isinstance(source, ray_data.Dataset):
        tables = _dataset_tables(source, max_bad)
    else:
        tables = _store_tables(Store.open(source))  # type: ignore[arg-type]
    return (sample for table in tables for sample in decoded(table))


def decoded(table: pa.Table) -> Iterator[Sample]:
    """A table's rows as dicts of NumPy arrays."""
    kinds = kinds_of(table.schema)
    return (expand(present(sample, kinds)) for sample in Rows(table))


def _blocks(origin: "Origin", index: int, folder: Folder, part: Part) -> Iterator[pa.Table]:
    from ocl_ops.engine.execution import trail

    origin.record(index, Report())
    trail()(folder / part.name)
    return read_part(folder, part)


def _store_tables(store: Store) -> Iterator[pa.Table]:
    for part in store.parts:
        yield from read_part(store.folder, part)


def _dataset_tables(dataset: "Dataset", max_bad: float | None) -> Iterator[pa.Table]:
    from ocl_ops.engine.execution import Run

    run = Run(dataset)
    known = run.origin.kinds
    yield from run.tables(lambda table: normalize_table(table, known))
    run.report().check_and_print(max_bad)
