"""Write each read task's samples in one go, with a receipt that spares a later run the work.

A receipt is named by the fingerprint of its task and operators, and lists the files that were read.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset

from ocl_ops.engine.apply import Operators
from ocl_ops.engine.execution import Origin, plain_errors
from ocl_ops.engine.fingerprint import fingerprint
from ocl_ops.engine.plans import straight_line
from ocl_ops.engine.source import Task, TaskSource
from ocl_ops.fields.kinds import Kinds
from ocl_ops.io.folder import Folder
from ocl_ops.io.trace import local_stamp, tracing
from ocl_ops.store.commit import RECEIPT_SUFFIX, Workspace, writing_to
from ocl_ops.store.results import WriteResult, write_tables
from ocl_ops.store.verify import fault_of

_LOOKUP_THREADS = 16
# One task may ask a server or a program, and remember the answer for others. This voids them all.
_UNTRACEABLE = "untraceable"


@dataclass(frozen=True)
class Resumable:
    """A Dataset that is one of our readers and then only `apply`, taken apart into its tasks.

    Attributes:
        names: Each task's receipt, or None where its work cannot be fingerprinted.
        folders: Those that the tasks read.
    """

    dataset: Dataset
    source: TaskSource
    stages: list[Operators]
    names: list[str | None]
    folders: set[Folder]

    @classmethod
    def of(cls, dataset: Dataset, format: str) -> "Resumable | None":
        source, stages = straight_line(dataset) or (None, [])
        if not isinstance(source, TaskSource) or not all(isinstance(s, Operators) for s in stages):
            return None
        names: list[str | None] = [None] * len(source.tasks)
        folders: set[Folder] = set()
        if source.resumable and (shared := fingerprint((format, stages))):
            for index, (read, _, _) in enumerate(source.tasks):
                if found := fingerprint((shared[0], read)):
                    names[index] = found[0] + RECEIPT_SUFFIX
                    folders |= found[1] | shared[1]
        return cls(dataset, source, stages, names, folders)

    def finished(self, workspace: Workspace) -> dict[str, WriteResult]:
        """The receipts of earlier runs that still hold, by name."""
        if workspace.staging.exists(_UNTRACEABLE):
            return {}
        names = list(workspace.staging.files().keys() & self.names)
        check, folders = ray.remote(_check_receipt), ray.put(self.folders)
        with plain_errors():
            results = ray.get([check.remote(workspace, name, folders) for name in names])
        # An operator may read a file in one task, and remember it for its worker's next.
        if any(side_file_changed for _, side_file_changed in results):
            return {}
        return {name: found for name, (found, _) in zip(names, results, strict=True) if found}

    def remaining(self, workspace: Workspace, finished: Iterable[WriteResult]) -> Dataset | None:
        """A Dataset that does the other tasks, and has a row for each one's receipt."""
        origin, done = Origin.of(self.dataset), {receipt.task for receipt in finished}
        work = partial(_work, workspace, self.stages, origin.kinds)
        tasks: list[Task] = [
            (partial(work, index, read, self.names[index]), None, size)
            for index, (read, _, size) in enumerate(self.source.tasks)
            if index not in done
        ]
        if not tasks:
            return None
        with DataContext.current(self.dataset.context):
            return TaskSource(self.source.get_name(), None, tasks).to_dataset(origin)


def receipt_table(receipt: WriteResult) -> pa.Table:
    return pa.table({"receipt": [json.dumps(receipt.to_json())]})


def _work(
    workspace: Workspace,
    stages: list[Operators],
    known: Kinds,
    task: int,
    read: Callable[[], Iterable[pa.Table]],
    name: str | None,
) -> Iterator[pa.Table]:
    with tracing() as trace:
        try:
            tables = read()
            for stage in stages:
                tables = chain.from_iterable(map(stage, tables))
            receipt = write_tables(workspace, task, tables, known, {})
        finally:
            if trace.untraceable:
                with writing_to(workspace.store):
                    workspace.staging.write(_UNTRACEABLE, b"")
    receipt.report = trace.report
    if name and not trace.untraceable:
        saved = receipt.to_json() | {"sources": trace.sources, "side_files": trace.side_files}
        saved["cwd"] = os.getcwd()
        with writing_to(workspace.store):
            workspace.staging.write(name, json.dumps(saved).encode())
    yield receipt_table(receipt)


def _check_receipt(
    workspace: Workspace, name: str, folders: set[Folder]
) -> tuple[WriteResult | None, bool]:
    """The receipt if its sources and parts are as they were, and whether a side file changed."""
    with suppress(ValueError):  # It was cut by a kill, or by a full disk.
        saved = json.loads(workspace.staging.read(name))
        if saved["side_files"] and saved["cwd"] != os.getcwd():
            return None, True  # A relative path may have been made absolute before it was opened.
        if any(local_stamp(path) != stamp for path, stamp in saved["side_files"].items()):
            return None, True
        with ThreadPoolExecutor(_LOOKUP_THREADS) as pool:
            stamps = list(pool.map(partial(_stamp, folders), saved["sources"]))
        receipt = WriteResult.from_json(saved)
        faults = (fault_of(workspace.parts, part) for part, _ in receipt.parts)
        if stamps == list(saved["sources"].values()) and not any(faults):
            return receipt, False
    return None, False


def _stamp(folders: set[Folder], address: str) -> str | None:
    """Receipts hold no credentials, so a remote file is reached through this run's Folders."""
    if "://" not in address:
        return local_stamp(address)
    for folder in folders:
        if address.startswith(f"{folder}/"):
            return folder.stamp(address.removeprefix(f"{folder}/"))
    return None
