"""Write a Dataset as a store."""

import json
import sys
import uuid
from collections import Counter
from dataclasses import asdict
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset

from ocl_ops.engine.execution import Run, plain_errors
from ocl_ops.engine.files import Folder, PathLike
from ocl_ops.engine.progress import progress_bar
from ocl_ops.engine.report import check_max_bad
from ocl_ops.errors import StoreError
from ocl_ops.fields.arrow import Rows, kinds_of, normalize_table, to_table
from ocl_ops.fields.kinds import Kind, Kinds, merge_kinds
from ocl_ops.store.commit import Transaction
from ocl_ops.store.manifest import MANIFEST, Store
from ocl_ops.store.parts import Part, PartWriter, read_part


def write(
    ds: Dataset,
    store: PathLike,
    *,
    overwrite: bool = False,
    max_bad: float | None = None,
    made_by: str = "",
) -> Store:
    """Run a Dataset and store its samples. Unless all goes well, nothing changes.

    Args:
        store: A new or empty folder or, with `overwrite`, a store.
        max_bad: How many unreadable samples to set aside before failing: a count or, below 1,
            a share. The default is 10 or 1%, whichever is more.
        made_by: A note for the manifest, such as the script's name.
    """
    run = Run(ds)
    known = run.origin.kinds
    check_max_bad(max_bad)
    transaction = Transaction(Folder.at(store), overwrite=overwrite)
    staging = transaction.staging

    def write_block(table: pa.Table) -> pa.Table:
        receipts = [_write_and_describe(staging, table, known)] if len(table) else []
        return pa.table({"receipt": pa.array(map(json.dumps, receipts), pa.string())})

    try:
        receipts = []
        with progress_bar("Preparing", run.origin.count, "samples") as bar:
            for table in run.tables(write_block):
                for text in table["receipt"].to_pylist():
                    receipts.append(json.loads(text))
                    bar.update(Part(**receipts[-1]["part"]).rows)
        report = run.report()
        report.check(max_bad)
        if not receipts:
            raise StoreError(f"{store} was not written: the Dataset is empty. Check its filters.")
        kinds, parts = _with_one_schema(staging, receipts)
        counts = sum((Counter(receipt["counts"]) for receipt in receipts), Counter[str]())
        instances = sum(receipt["instances"] for receipt in receipts)
        by_field = {name: counts[name] for name in kinds}
        staged = Store(staging, kinds, by_field, instances, parts, report.to_json(), made_by)
        written = transaction.commit(staged)
    except BaseException:
        transaction.abort()
        raise
    for line in report.summary():
        print(line, file=sys.stderr)
    if report.set_aside:
        print(f"The report in {written.folder.join(MANIFEST)} names each file.", file=sys.stderr)
    return written


def _write_and_describe(staging: Folder, table: pa.Table, known: Kinds) -> dict[str, Any]:
    table = normalize_table(table, known)
    kinds = kinds_of(table.schema)
    return {
        "part": asdict(_write_staged(staging, table)),
        "kinds": {name: kind.to_json() for name, kind in kinds.items()},
        "counts": {name: len(table) - table[name].null_count for name in kinds},
        "instances": max((_rows(table[n]) for n, k in kinds.items() if k.per_instance), default=0),
    }


def _write_staged(staging: Folder, table: pa.Table) -> Part:
    name = f"{uuid.uuid4().hex}.parquet"  # Never reused, so a retry cannot touch a finished file.
    try:
        writer = PartWriter(staging, name, table.schema)
        writer.add(table)
        return writer.finish()
    except OSError as error:
        raise StoreError(
            f"Cannot write {staging.join(name)}: {error}. The folder needs free space, every node "
            "must see it, and no other job may write it meanwhile."
        ) from error


def _rows(column: pa.ChunkedArray) -> int:
    """The sum of the first axis over a column's samples."""
    if pa.types.is_struct(column.type):
        return pc.sum(pc.list_element(pc.struct_field(column, "shape"), 0)).as_py() or 0
    return pc.sum(pc.list_value_length(column)).as_py() or 0


def _with_one_schema(staging: Folder, receipts: list[dict[str, Any]]) -> tuple[Kinds, list[Part]]:
    """Rewrite parts whose columns differ from the whole's, as when few samples have a field."""
    own_kinds = [{n: Kind(**kind) for n, kind in each["kinds"].items()} for each in receipts]
    kinds = reduce(merge_kinds, own_kinds)
    parts = [Part(**receipt["part"]) for receipt in receipts]

    def rewrite(part: Part) -> Part:
        samples = Rows(pa.concat_tables(read_part(staging, part)))
        return _write_staged(staging, to_table((sample, kinds) for sample in samples))

    odd = [i for i, own in enumerate(own_kinds) if list(own.items()) != list(kinds.items())]
    task = ray.remote(rewrite)
    with plain_errors():
        for index, part in zip(odd, ray.get([task.remote(parts[i]) for i in odd]), strict=True):
            parts[index] = part
    return kinds, parts
