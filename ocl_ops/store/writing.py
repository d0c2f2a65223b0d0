"""Write a Dataset as a store."""

import json
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import reduce

import pyarrow as pa
import ray
from ray.data import Dataset

from ocl_ops.engine.execution import Origin, Run, plain_errors
from ocl_ops.engine.plans import check_needs, task_index
from ocl_ops.engine.resources import check_shared
from ocl_ops.errors import OclOpsError, SettingError, StoreError
from ocl_ops.fields.kinds import merge_kinds
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.io.progress import progress_bar
from ocl_ops.report import Report, check_max_bad
from ocl_ops.store.commit import Transaction, Workspace, writing_to
from ocl_ops.store.manifest import MANIFEST
from ocl_ops.store.parts import FORMATS, read_part
from ocl_ops.store.results import WriteResult, publish, write_tables
from ocl_ops.store.resuming import Resumable, receipt_table
from ocl_ops.store.store import Store

# A run that is refused at its end leaves nothing behind, unless it would be slow to redo.
_WORTH_KEEPING_BYTES = 1 << 30


def write(
    ds: Dataset,
    store: PathLike,
    *,
    format: str = "parquet",
    overwrite: bool = False,
    max_bad: float | None = None,
    made_by: str = "",
) -> Store:
    """Run a Dataset and store its samples. Unless all goes well, readers see no change.

    After a kill or a failure, the same call redoes only the work that was not finished.

    Args:
        store: A new or empty folder or, with `overwrite`, a store. It may be an s3:// address.
        format: "parquet", or "arrow" for larger files that are memory-mapped when local.
        max_bad: How many unreadable samples to set aside before failing: a count or, below 1,
            a share. The default is 10 or 1%, whichever is more.
        made_by: A note for the manifest, such as the script's name.
    """
    origin, folder = Origin.of(ds), Folder.at(store)
    if format not in FORMATS:
        raise SettingError(f"Unknown format {format!r}. Choose from {list(FORMATS)}.")
    check_max_bad(max_bad)
    check_needs(ds)
    with writing_to(folder):
        transaction = Transaction(folder, format, overwrite=overwrite)
    try:
        receipts, report = _write_parts(ds, origin, transaction)
        _check_result(receipts, report, max_bad, transaction)
        receipts = _with_one_schema(transaction.workspace, receipts)
        written = publish(transaction, receipts, report, made_by)
    except BaseException:
        transaction.abort()
        raise
    for line in report.summary():
        print(line, file=sys.stderr)
    if report.set_aside:
        print(f"The report in {folder / MANIFEST} names each file.", file=sys.stderr)
    return written


def _write_parts(
    ds: Dataset, origin: Origin, transaction: Transaction
) -> tuple[list[WriteResult], Report]:
    """Every task's receipt in the Dataset's order, whichever run did the task."""
    workspace, known = transaction.workspace, origin.kinds
    job = Resumable.of(ds, workspace.format)
    check_shared(
        [workspace.store, workspace.store / transaction.lease.name, *(job.folders if job else ())]
    )
    finished = job.finished(workspace) if job else {}
    receipts = list(finished.values())
    with writing_to(workspace.store):
        transaction.keep_only({*finished, *(p.name for each in receipts for p, _ in each.parts)})
    if not job:
        run = Run(ds)
        tables = run.tables(
            lambda table: receipt_table(write_tables(workspace, task_index(), [table], known, {}))
        )
        return list(_received(tables, workspace, origin.count, 0)), run.report()

    done = sum(receipt.rows for receipt in receipts)
    if receipts:
        share = f"{len(receipts):,} of {len(job.names):,} tasks"
        print(f"Resuming: {share}, with {done:,} samples, are already done.", file=sys.stderr)
    if (remaining := job.remaining(workspace, receipts)) is not None:
        tables = Run(remaining).tables(ordered=False)
        receipts += _received(tables, workspace, origin.count, done)
    receipts.sort(key=lambda receipt: receipt.task)
    report = Report()
    for receipt in receipts:
        report.add(receipt.report)
    return receipts, report


def _received(
    tables: Generator[pa.Table, None, None], workspace: Workspace, total: int | None, done: int
) -> Iterator[WriteResult]:
    with progress_bar("Preparing", total, "samples") as bar, closing(tables):
        bar.update(done)
        for table in tables:
            for text in table["receipt"].to_pylist():
                receipt = WriteResult.from_json(json.loads(text))
                with writing_to(workspace.store):  # While tasks run, so that the commit is quick.
                    workspace.parts.sync([part.name for part, _ in receipt.parts])
                bar.update(receipt.rows)
                yield receipt


def _check_result(
    receipts: list[WriteResult], report: Report, max_bad: float | None, transaction: Transaction
) -> None:
    """Refuse a run that set too many samples aside, or that stored none."""
    size = sum(part.bytes for receipt in receipts for part, _ in receipt.parts)
    try:
        report.check(max_bad)
        if not size:
            folder = transaction.workspace.store
            raise StoreError(f"{folder} was not written: the Dataset is empty. Check its filters.")
    except OclOpsError:
        if size < _WORTH_KEEPING_BYTES:
            transaction.keep_only(())
        raise


def _with_one_schema(workspace: Workspace, results: list[WriteResult]) -> list[WriteResult]:
    """Rewrite parts whose columns differ from the whole's, as when few samples have a field."""
    kinds = reduce(merge_kinds, (own for result in results for _, own in result.parts))

    def rewrite(result: WriteResult) -> WriteResult:
        tables = (table for part, _ in result.parts for table in read_part(workspace.parts, part))
        return write_tables(workspace, result.task, tables, kinds, kinds)

    remote = ray.remote(rewrite)
    pending = {
        index: remote.remote(result)
        for index, result in enumerate(results)
        if any(list(own.items()) != list(kinds.items()) for _, own in result.parts)
    }
    with plain_errors():
        return [ray.get(pending[i]) if i in pending else each for i, each in enumerate(results)]
