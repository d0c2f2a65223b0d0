"""An epoch of a store: where its batches begin and end, and the samples of any of them."""

import sys
import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array, edges_of
from ocl_ops.fields.arrow import all_but_data
from ocl_ops.store.store import Store
from ocl_ops.stream.assembly import Assembler, Measured, Placed, PlannedBatch, padded_pixels
from ocl_ops.stream.windows import Piece, bytes_held, plan_windows

# Past this many samples their sizes are not kept between epochs, and Ray, if it runs, counts them.
LARGE_STORE = 1_000_000
_REMOTE_READS = 32
_BYTES_AROUND_A_SAMPLE = 2000  # In Python's objects.


class Window(NamedTuple):
    """`start` is its place in the epoch's order, and `number` seeds its plan."""

    number: int
    pieces: list[Piece]
    start: int


class Plan(NamedTuple):
    """`edges` are the (batches + 1,) places at which the epoch's order is cut."""

    epoch: int
    windows: list[Window]
    edges: Array


class RenderTask(NamedTuple):
    """Some batches of one window: each one's start, stop and step total."""

    window: Window
    batches: list[list[int]]


class StoredEpochs:
    def __init__(self, store: Store, assembler: Assembler) -> None:
        self.store, self.assembler = store, assembler
        self._plan: Plan | None = None
        self._sizes: dict[tuple[str, int], pa.Table] = {}
        # Labels that take no more memory than one window are read once, and not in each epoch.
        self._labels: dict[tuple[str, int], list[Measured]] = {}
        held = bytes_held(store) + _BYTES_AROUND_A_SAMPLE * len(store)
        self._keeps_labels = store.reads_by_page and held <= assembler.settings.window_bytes

    def __reduce__(self) -> tuple[type, tuple[Store, Assembler]]:
        return StoredEpochs, (self.store, self.assembler)

    def identity(self) -> str:
        """The same for a copy of the store in another folder."""
        contents = repr([(part.bytes, part.crc32) for part in self.store.parts])
        held = "" if self.store.reads_by_page else ", read by whole windows"  # Which are smaller.
        return f"{len(self.store)} samples, checksum {zlib.crc32(contents.encode()):08x}{held}"

    def plan(self, epoch: int) -> Plan:
        if self._plan is None or self._plan.epoch != epoch:
            self._plan = self._make_plan(epoch)
        return self._plan

    def errands(self, epoch: int, batches: Array, totals: Array) -> list[RenderTask]:
        """(n,2) batches and their step totals, by window. Other windows are never read."""
        windows = self.plan(epoch).windows
        homes = np.searchsorted([w.start for w in windows], batches[:, 0], side="right") - 1
        rows = zip(homes.tolist(), np.column_stack([batches, totals]).tolist(), strict=True)
        by_home = groupby(rows, key=lambda row: row[0])
        return [RenderTask(windows[home], [batch for _, batch in own]) for home, own in by_home]

    def jobs(
        self, epoch: int, errands: Sequence[RenderTask], pool: Executor
    ) -> Generator[PlannedBatch]:
        """Each errand's batches. The next one's window loads meanwhile."""
        remote = self.store.is_remote
        waiters = ThreadPoolExecutor(_REMOTE_READS, thread_name_prefix="ocl-ops-read")

        def begin(pieces: list[Piece]) -> list[Future[list[Placed]]]:
            return [(waiters if remote else pool).submit(self._load, p, epoch) for p in pieces]

        try:
            loading = begin(errands[0].window.pieces) if errands else []
            for index, (window, batches) in enumerate(errands):
                following = [p for e in errands[index + 1 : index + 2] for p in e.window.pieces]
                samples = [placed for job in loading for placed in job.result()]
                order = np.concatenate(self.assembler.plan(samples, epoch, window.number))
                loading = []
                for done, (start, stop, total) in enumerate(batches, start=1):
                    # From a disk, a few pieces after each of the last batches, to save memory.
                    due = len(following) - (0 if remote else 2 * (len(batches) - done))
                    loading += begin(following[len(loading) : max(due, 0)])
                    chosen = order[start - window.start : stop - window.start]
                    yield PlannedBatch(self.assembler, [samples[i] for i in chosen], total)
                del samples
        finally:
            waiters.shutdown(cancel_futures=True)

    def _load(self, piece: Piece, epoch: int) -> list[Placed]:
        (file, group, start, stop), kinds = piece, self.assembler.columns.kinds
        samples = self._labels.get((file, group))
        if samples is None:
            columns, image_bytes = list(kinds), None
            if self.store.reads_by_page and "image" in kinds:
                columns = [
                    *all_but_data("image", kinds["image"]),
                    *(n for n in kinds if n != "image"),
                ]
                image_bytes = self.store.image_bytes(file, group)
            table = self.store.read_row_group(file, group, columns)
            samples = self.assembler.measure(table, image_bytes)
            if self._keeps_labels:
                self._labels[file, group] = samples
        return self.assembler.place(samples[start:stop], epoch)

    def _make_plan(self, epoch: int) -> Plan:
        settings, count = self.assembler.settings, len(self.store)
        seed = settings.seed if settings.shuffle else None
        whole = settings.budget.batch_size or 1
        numbered = list(
            enumerate(plan_windows(self.store, whole, settings.window_bytes, seed, epoch))
        )
        if settings.shuffle and settings.budget.fills_batches:
            edges = np.append(np.arange(0, count, whole), count)
        else:
            counted = self._count_all(numbered, epoch)
            if not settings.shuffle:  # So that the very first batch is the largest.
                numbered.sort(key=lambda window: -counted[window[0]][1])
            edges = edges_of(np.concatenate([counted[n][0] for n, _ in numbered]))
        windows, start = [], 0
        for number, pieces in numbered:
            windows.append(Window(number, pieces, start))
            start += sum(piece.stop - piece.start for piece in pieces)
        return Plan(epoch, windows, edges)

    def _count_all(
        self, windows: list[tuple[int, list[Piece]]], epoch: int
    ) -> list[tuple[Array, int]]:
        ray = sys.modules.get("ray")
        if len(self.store) > LARGE_STORE and ray and ray.is_initialized():
            from ocl_ops.stream.cluster import call_in_tasks

            return call_in_tasks(self._count, [(*window, epoch) for window in windows])
        return [self._count(*window, epoch) for window in windows]

    def _count(self, number: int, pieces: list[Piece], epoch: int) -> tuple[Array, int]:
        """The sizes of a window's batches, and the pixels in its first. No image is read."""
        with ThreadPoolExecutor(_REMOTE_READS if self.store.is_remote else 1) as pool:
            tables = list(pool.map(self._read_sizes, pieces))
        window = self.assembler.place(self.assembler.measure(pa.concat_tables(tables)), epoch)
        batches = self.assembler.plan(window, epoch, number)
        return np.array(list(map(len, batches))), padded_pixels([window[i] for i in batches[0]])

    def _read_sizes(self, piece: Piece) -> pa.Table:
        table = self._sizes.get(piece[:2])
        if table is None:
            table = self.store.read_row_group(*piece[:2], self.assembler.columns.for_planning)
            if len(self.store) <= LARGE_STORE:
                self._sizes[piece[:2]] = table
        return table[piece.start : piece.stop]
