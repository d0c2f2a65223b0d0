"""In a task: turn tables into parts, and say what they hold."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ocl_ops.fields.arrow import Rows, kinds_of, normalize_table, schema_of, to_table
from ocl_ops.fields.kinds import KEY, Kind, Kinds, merge_kinds
from ocl_ops.report import DUPLICATE_KEYS, Report
from ocl_ops.store.appending import CannotAppendError, as_appended, check_new_keys, joined
from ocl_ops.store.classes import why_ids_cannot_change
from ocl_ops.store.commit import Transaction, Workspace, writing_to
from ocl_ops.store.keys import KeyFinder, hash_keys, write_index
from ocl_ops.store.labels import first_axes
from ocl_ops.store.manifest import Manifest
from ocl_ops.store.parts import Part, PartWriter
from ocl_ops.store.recoding import with_fast_codec
from ocl_ops.store.store import Store

_PART_BYTES = 128 << 20


@dataclass
class WriteResult:
    """What one task wrote: its parts, each with its own kinds, and their totals.

    Attributes:
        key_hashes: Eight bytes for each sample's key.
    """

    task: int
    parts: list[tuple[Part, Kinds]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    instances: int = 0
    key_hashes: bytes = b""
    report: Report = field(default_factory=Report)

    @property
    def rows(self) -> int:
        return sum(part.rows for part, _ in self.parts)

    def add(self, other: "WriteResult") -> None:
        self.parts += other.parts
        self.counts.update(other.counts)
        self.instances += other.instances
        self.key_hashes += other.key_hashes
        self.report.add(other.report)

    def to_json(self) -> dict[str, Any]:
        parts = [
            (asdict(part), {name: kind.to_json() for name, kind in kinds.items()})
            for part, kinds in self.parts
        ]
        return vars(self) | {
            "parts": parts,
            "key_hashes": self.key_hashes.hex(),
            "report": self.report.to_json(unchecked=True),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "WriteResult":
        parts = [
            (Part(**part), {name: Kind(**kind) for name, kind in kinds.items()})
            for part, kinds in saved["parts"]
        ]
        report = Report.from_json(saved["report"])
        counts, key_hashes = Counter(saved["counts"]), bytes.fromhex(saved["key_hashes"])
        return cls(saved["task"], parts, counts, saved["instances"], key_hashes, report)


def write_tables(
    workspace: Workspace,
    task: int,
    tables: Iterable[pa.Table],
    known: Kinds,
    least: Kinds,
    codec: str = "source",
) -> WriteResult:
    """Store tables as they come, with at least the columns in `least`.

    A new part begins when one is full, or when a table has a column that it lacks.
    """
    result, kinds = WriteResult(task), least
    writer: PartWriter | None = None
    try:
        for table in tables:
            if not len(table):
                continue
            table = normalize_table(table, known)
            if workspace.existing:
                table = as_appended(table, workspace.existing)
            if codec == "fast":
                table = with_fast_codec(table, result.report.repairs)
            own = kinds_of(table.schema)
            result.counts.update({name: len(table) - table[name].null_count for name in own})
            per_instance = (table[name] for name, kind in own.items() if kind.per_instance)
            result.instances += max((int(first_axes(c).sum()) for c in per_instance), default=0)
            result.key_hashes += hash_keys(table[KEY].to_pylist()).tobytes()
            wider = merge_kinds(kinds, own)
            if list(own.items()) != list(wider.items()):
                table = to_table((sample, wider) for sample in Rows(table))
            with writing_to(workspace.store):
                if writer and (wider != kinds or writer.bytes >= _PART_BYTES):
                    result.parts.append((writer.finish(), kinds))
                    writer = None
                kinds = wider
                if not writer:
                    name = workspace.new_part_name(task)
                    writer = PartWriter(workspace.parts, name, schema_of(kinds))
                writer.add(table)
        if writer:
            with writing_to(workspace.store):
                result.parts.append((writer.finish(), kinds))
    except Exception:
        if writer:
            with suppress(OSError):
                writer.discard()
        raise
    return result


def publish(
    transaction: Transaction, results: list[WriteResult], report: Report, made_by: str = ""
) -> Store:
    """Commit parts that all have the same kinds."""
    written = [each for result in results for each in result.parts]
    kinds, parts = written[0][1], [part for part, _ in written]
    counts = {name: sum(result.counts[name] for result in results) for name in kinds}
    instances = sum(result.instances for result in results)
    keys = np.frombuffer(b"".join(result.key_hashes for result in results), "<u8")
    report.repairs += Counter({DUPLICATE_KEYS: int((np.diff(np.sort(keys)) == 0).sum())})
    workspace = transaction.workspace
    manifest = Manifest(workspace.store, kinds, counts, instances, parts, report.to_json(), made_by)
    if old := transaction.appended_to:
        if clash := why_ids_cannot_change(Store(old).tables, old.kinds, kinds, {}):
            raise CannotAppendError(f"Nothing was appended. The store's {clash}")
        old_keys = KeyFinder(Store(old)).hashes()
        check_new_keys(Store(replace(manifest, folder=workspace.parts)), keys, old_keys)
        manifest, keys = joined(old, manifest), np.concatenate([old_keys, keys])
    manifest = replace(manifest, key_index=write_index(workspace, keys))
    transaction.commit(manifest)
    return Store(manifest)
