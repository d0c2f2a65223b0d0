"""An epoch of a Ray Dataset, or of one rank's shard of it, planned as its rows arrive.

Ranks agree on each window between two steps, when none has anything else to wait for.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataIterator, Dataset

from ocl_ops.arrays import Array, edges_of
from ocl_ops.engine.execution import Origin, plain_errors
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.fields.arrow import Rows, kinds_of, normalize_table
from ocl_ops.fields.kinds import Kinds, merge_kinds
from ocl_ops.report import Report
from ocl_ops.sampling.sharding import Position, share_out, split_to, step_totals
from ocl_ops.sampling.windows import WINDOW_ROWS
from ocl_ops.stream.cluster import ranks_hold_every_cpu, run_with
from ocl_ops.stream.columns import Columns
from ocl_ops.stream.plans import (
    TWIN_REPEATS,
    BatchPlan,
    Sizes,
    SourceFields,
    WindowSamples,
    plan_window,
)
from ocl_ops.stream.ranks import Ranks
from ocl_ops.stream.settings import Settings

# Rows are held back, so that the last window has enough of them to even the steps out.
_WINDOWS_HELD = 1.5
_KEYS_REMEMBERED = 2_000_000


class LiveEpochs:
    """Every rank reads all of a Dataset and takes its share; a shard is one rank's already."""

    def __init__(self, source: Dataset | DataIterator, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.is_shard = isinstance(source, DataIterator)
        self.kinds: Kinds = {} if self.is_shard else dict(Origin.of(source).kinds)  # type: ignore[arg-type]

    def identity(self) -> str:
        return "a shard" if self.is_shard else "a Dataset"

    def windows(self, epoch: int, ranks: Ranks) -> Generator[list[BatchPlan]]:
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
        seen = Counter[str]()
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
                fields = SourceFields(kinds, frozenset(kinds.keys() - lacking), "The Dataset")
                yield self._plan(window, fields, seen, epoch, number, ranks)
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

    def _plan(
        self,
        window: list[pa.Table],
        fields: SourceFields,
        seen: Counter[str],
        epoch: int,
        number: int,
        ranks: Ranks,
    ) -> list[BatchPlan]:
        settings, columns = self._settings, Columns.choose(self._settings, *fields)
        sizes = Sizes.joined([Sizes.of(table, columns) for table in window])
        keys, starts = sizes.keys.to_pylist(), edges_of(list(map(len, window)))
        rows = np.arange(len(keys))
        if settings.shuffle:
            rows = np.random.default_rng([settings.seed, epoch, 1, number]).permutation(rows)
        repeats = TWIN_REPEATS * _count_in(seen, keys)[rows]
        if settings.drop_last and len(rows) > (size := settings.budget.batch_size or 1):
            rows = rows[: len(rows) - len(rows) % size]
        owners = np.searchsorted(starts, rows, side="right") - 1
        tables = [Rows(t.select([n for n in columns.kinds if n in t.column_names])) for t in window]
        samples = WindowSamples(tables, owners, rows - starts[owners])
        views, (order, edges), _ = plan_window(
            settings, sizes.take(rows), repeats[: len(rows)], epoch, number, recurs=number == 0
        )
        shares, world = (
            self._share(zlib.crc32("\0".join(keys).encode()), edges, ranks),
            ranks.world_size,
        )
        return [
            BatchPlan(
                fields, epoch, order[start:stop].tolist(), views, samples, repeats, total, world
            )
            for (start, stop), total in zip(
                shares[ranks.rank], step_totals(shares).tolist(), strict=False
            )
        ]

    def _share(self, checksum: int, edges: Array, ranks: Ranks) -> list[Array]:
        """Each rank's (steps,2) batches."""
        settings = self._settings
        checksums, all_edges = zip(*ranks.gather((checksum, edges)), strict=True)
        if settings.drop_last:
            full = min(each[-1] for each in all_edges) // (settings.budget.batch_size or 1)
            if full < (1 if self.is_shard else ranks.world_size):
                raise SettingError(
                    "The Dataset has too few samples for a full batch on every rank. Lower "
                    "batch_size, or leave drop_last out."
                )
            all_edges = tuple(each[: full + 1] for each in all_edges)
        if self.is_shard:
            return _even_shards(all_edges, settings.remainder)
        if len(set(checksums)) > 1:
            raise SourceError(
                "The Dataset gives the ranks different rows or orders, so they cannot share it. "
                "Seed its shuffles, or give each rank a shard with Ray Train."
            )
        return share_out(edges, Position(0, None, ranks.world_size, 0, settings.remainder))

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
        check = Report.check_and_log if report else Report.check
        check(run.report(), None)


def _count_in(seen: Counter[str], keys: list[str]) -> Array:
    """(N,) how often each key came before. Past a bound on memory, the count starts again."""
    if len(seen) > _KEYS_REMEMBERED:
        seen.clear()
    earlier = np.empty(len(keys), np.int64)
    for place, key in enumerate(keys):
        earlier[place] = seen[key]
        seen[key] += 1
    return earlier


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
