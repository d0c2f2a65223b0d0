"""An epoch of a Ray Dataset, or of one rank's shard of it, planned as its rows arrive.

Ranks agree on each window between two steps, when none has anything else to wait for.
"""

import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataIterator, Dataset

from ocl_ops.arrays import Array, edges_of
from ocl_ops.engine.execution import Origin, plain_errors
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.fields.arrow import kinds_of, normalize_table
from ocl_ops.fields.kinds import KEY, Kinds, merge_kinds
from ocl_ops.report import Report
from ocl_ops.sampling.bucketing import WINDOW_ROWS
from ocl_ops.sampling.sharding import Position, share_out, split_to, step_totals
from ocl_ops.stream.assembly import Assembler, Placed, PlannedBatch
from ocl_ops.stream.cluster import ranks_hold_every_cpu, run_with
from ocl_ops.stream.ranks import Ranks
from ocl_ops.stream.settings import Settings

# Rows are held back, so that the last window has enough of them to even the steps out.
_WINDOWS_HELD = 1.5


class LiveEpochs:
    """Every rank reads all of a Dataset and takes its share; a shard is one rank's already."""

    def __init__(self, source: Dataset | DataIterator, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.is_shard = isinstance(source, DataIterator)
        self.kinds: Kinds = {} if self.is_shard else dict(Origin.of(source).kinds)  # type: ignore[arg-type]

    def identity(self) -> str:
        return "a shard" if self.is_shard else "a Dataset"

    def windows(self, epoch: int, ranks: Ranks) -> Generator[list[PlannedBatch]]:
        """This rank's batches, window by window. Ask for the next only when those are used."""
        budget, world = self._settings.budget, ranks.world_size
        if self.is_shard and world > 1 and not (ranks.can_talk or budget.fills_batches):
            raise SettingError(
                "Shards give equal steps under max_pixels or shapes only if the ranks can agree "
                "on them. Start torch.distributed, and leave out rank and world_size."
            )
        whole = (budget.batch_size or 1) * (1 if self.is_shard else world)
        held: list[pa.Table] = []
        kinds: Kinds = {}
        lacking: set[str] = set()
        with closing(self._tables(report=ranks.rank == 0)) as tables:
            for number in range(sys.maxsize):
                rows = min(ranks.gather(self._fill(held, tables, whole)))
                if not rows:
                    held += tables
                window = _take(held, rows or sys.maxsize)
                before, kinds = (
                    kinds,
                    reduce(merge_kinds, (kinds_of(t.schema) for t in window), kinds),
                )
                lacking |= {
                    n for n in kinds for t in window if n not in t.column_names or t[n].null_count
                }
                lacking |= kinds.keys() - (before or kinds).keys()
                self.kinds |= kinds
                if not window:
                    ranks.gather((0, []))
                    raise SourceError(f"The Stream's source, {self.identity()}, has no samples.")
                assembler = Assembler(self._settings, kinds, kinds.keys() - lacking, "The Dataset")
                samples = assembler.place(chain(*map(assembler.measure, window)), epoch)
                yield self._share(assembler, samples, assembler.plan(samples, epoch, number), ranks)
                if not rows:
                    return

    def _fill(self, held: list[pa.Table], tables: Iterator[pa.Table], whole: int) -> int:
        """Read until a window can be cut, and give its rows; or 0 if the source ends first."""
        rows, size = sum(map(len, held)), sum(table.nbytes for table in held)
        while True:
            load = max(rows / WINDOW_ROWS, size / self._settings.window_bytes)
            if load >= _WINDOWS_HELD and rows >= 2 * whole:
                return max(int(rows / load) // whole, 1) * whole
            if (table := next(tables, None)) is None:
                return 0
            held.append(table)
            rows, size = rows + len(table), size + table.nbytes

    def _share(
        self, assembler: Assembler, samples: list[Placed], batches: list[Array], ranks: Ranks
    ) -> list[PlannedBatch]:
        keys = "\0".join(each.rows.columns[KEY](each.row) for each in samples)
        edges = edges_of(list(map(len, batches)))
        checksums, all_edges = zip(*ranks.gather((zlib.crc32(keys.encode()), edges)), strict=True)
        if self.is_shard:
            shares = _even_shards(all_edges, self._settings.remainder)
        elif len(set(checksums)) > 1:
            raise SourceError(
                "The Dataset gives the ranks different rows or orders, so they cannot share it. "
                "Seed its shuffles, or give each rank a shard with Ray Train."
            )
        else:
            shares = share_out(
                edges, Position(0, None, ranks.world_size, 0, self._settings.remainder)
            )
        order, own = np.concatenate(batches), shares[ranks.rank]
        return [
            PlannedBatch(assembler, [samples[index] for index in order[start:stop]], int(total))
            for (start, stop), total in zip(own, step_totals(shares), strict=False)
        ]

    def _tables(self, *, report: bool) -> Any:
        if isinstance(self._source, DataIterator):
            if ranks_hold_every_cpu():
                raise SettingError(
                    "The training workers hold every CPU, so Ray would never fill their shards. "
                    "Pass datasets={name: Stream(dataset, ...)}, which needs none, or give "
                    "ScalingConfig resources_per_worker={'CPU': 0.01}."
                )
            with plain_errors():
                shard: Any = self._source
                for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
                    yield normalize_table(table, {})
            return
        known = Origin.of(self._source).kinds
        run = run_with(self._source, lambda table: normalize_table(table, known))
        yield from filter(len, run.tables())
        check = Report.check_and_print if report else Report.check
        check(run.report(), None)


def _take(held: list[pa.Table], rows: int) -> list[pa.Table]:
    taken = []
    while held and rows:
        taken.append(held[0][:rows] if rows < len(held[0]) else held[0])
        rows -= len(taken[-1])
        held[:1] = filter(len, [held[0].slice(len(taken[-1]))])
    return taken


def _even_shards(all_edges: tuple[Array, ...], remainder: str) -> list[Array]:
    """Each rank's (steps,2) batches, from the edges of its own."""
    shares = [np.array([edges[:-1], edges[1:]], np.int64).T for edges in all_edges]
    if remainder == "uneven":
        return shares
    steps = max(map(len, shares))
    if remainder == "drop":
        steps = min(steps, *(int(np.diff(share).sum()) for share in shares))
    return [split_to(share[:steps], steps, len(shares)) for share in shares]
