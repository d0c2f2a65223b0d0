"""From a reader's list of things to read, to a Ray Dataset that reads them in tasks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from random import Random
from typing import Any, TypeVar

import pyarrow as pa
import ray.data
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ocl_ops.arrays import Sample
from ocl_ops.engine.execution import Origin, trail
from ocl_ops.errors import BadSample
from ocl_ops.fields.arrow import schema_of, to_tables
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.fields.layout import validate_and_encode
from ocl_ops.io.trace import active_trace
from ocl_ops.report import Report

Item = TypeVar("Item")
Loader = Callable[[Counter[str]], Sample]
Task = tuple[Callable[[], Iterable[pa.Table]], int | None, int]

# Tasks are cut by bytes, not by cluster size, so the same files always give the same store.
# They are few, since a core idles between two.
_FEWEST_TASK_BYTES, _MOST_TASK_BYTES, _TASKS_WANTED = 4 << 20, 64 << 20, 8
_ROWS_AT_A_TIME = 128


class TaskSource(Datasource):
    """A Datasource of ready-made tasks: (function, its rows if known, its bytes).

    `resumable` promises that a task depends only on its pickle and on what it reads by a Folder.
    """

    def __init__(
        self,
        name: str,
        kinds: Kinds | None,
        tasks: Sequence[Task],
        *,
        resumable: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        whole = kinds and KEY in kinds and all(kind.dtype for kind in kinds.values())
        self._name, self._schema = name, schema_of(kinds) if kinds and whole else None
        self.tasks, self.resumable, self.declared_kinds = tasks, resumable, kinds or {}

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> int:
        return sum(size for _, _, size in self.tasks)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        return [
            ReadTask(
                _named(read, self._name),
                BlockMetadata(num_rows=rows, size_bytes=size, exec_stats=None, input_files=None),
                self._schema,
                per_task_row_limit,
            )
            for read, rows, size in self.tasks
        ]

    def to_dataset(self, origin: Origin) -> Dataset:
        # A task that carries its annotations is large by design.
        warnings.filterwarnings("ignore", "The serialized size of your read function")
        return origin.attach(ray.data.read_datasource(self, override_num_blocks=len(self.tasks)))


def read_tasks(name: str, tasks: Sequence[Any], kinds: Kinds, count: int | None) -> Dataset:
    """A Dataset that runs each task's `task(report, working_on)`."""
    origin = Origin.begin(count, kinds)
    ready = [
        (partial(_run, origin, i, task), task.rows, task.bytes) for i, task in enumerate(tasks)
    ]
    return TaskSource(name, kinds, ready, resumable=True).to_dataset(origin)


def _run(origin: Origin, index: int, task: Any) -> Iterator[pa.Table]:
    report = Report()
    yield from task(report, trail())
    origin.record(index, report)


def read_items(
    name: str,
    items: Sequence[tuple[Item, int]],
    load: Callable[[Item, Counter[str]], Sample],
    kinds: Kinds,
    repairs: Counter[str] | None = None,
    *,
    resumable: bool = True,
) -> Dataset:
    """A Dataset with one sample for each (item, its size in bytes), in a fixed shuffled order.

    `load(item, repairs)` runs in tasks. It counts what it mends in `repairs`, and raises
    BadSample to set the item aside. The argument `repairs` is what the driver has mended.
    Unless `load` reads only through a Folder, pass `resumable=False`: a change would go unseen.
    """
    scan = partial(_alone, load)
    return read_containers(name, items, scan, kinds, repairs, count=len(items), resumable=resumable)


def read_containers(
    name: str,
    items: Sequence[tuple[Item, int]],
    scan: Callable[[Item], Iterable[Loader]],
    kinds: Kinds,
    repairs: Counter[str] | None = None,
    *,
    count: int | None = None,
    resumable: bool = True,
) -> Dataset:
    """As `read_items`, for items such as archives, which hold `count` samples between them.

    `scan(item)` runs in tasks, and yields a `load(repairs)` for each sample. Each is called
    before the next is asked for. A BadSample from `scan` itself sets the rest of the item aside.
    """
    origin = Origin.begin(count, kinds)
    shuffled = Random(0).sample(items, len(items))  # A source sorted by class must still mix.
    tasks = [
        (partial(_read_chunk, origin, i, chunk, scan, None if i else repairs), None, size)
        for i, (chunk, size) in enumerate(_chunks(shuffled))
    ]
    return TaskSource(name, kinds, tasks, resumable=resumable).to_dataset(origin)


def _named(function: Callable[[], Iterable[pa.Table]], name: str) -> Any:
    """Ray asks for the name of a large task's function, and a partial has none."""
    named: Any = partial(function)
    named.__name__ = name
    return named


def _alone(load: Callable[[Item, Counter[str]], Sample], item: Item) -> list[Loader]:
    return [partial(load, item)]


def _chunks(items: Sequence[tuple[Item, int]]) -> Iterable[tuple[list[Item], int]]:
    total = sum(size for _, size in items)
    target = min(max(total / _TASKS_WANTED, _FEWEST_TASK_BYTES), _MOST_TASK_BYTES)
    chunk: list[Item] = []
    filled = 0
    for item, size in items:
        chunk.append(item)
        filled += size
        if filled >= target:
            yield chunk, filled
            chunk, filled = [], 0
    if chunk:
        yield chunk, filled


def _read_chunk(
    origin: Origin,
    index: int,
    items: Sequence[Item],
    scan: Callable[[Item], Iterable[Loader]],
    repairs: Counter[str] | None,
) -> Iterator[pa.Table]:
    report, working_on = Report(repairs=Counter(repairs)), trail()

    def samples() -> Iterator[tuple[Sample, Kinds]]:
        for item in items:
            working_on(item)
            with _setting_aside(report):
                for load in scan(item):
                    with _setting_aside(report):
                        mended: Counter[str] = Counter()
                        sample = validate_and_encode(load(mended), origin.kinds)
                        report.add(Report(1, mended))
                        yield sample
        origin.record(index, report)

    # Ray would join small tables again, but a task that writes its own can let go of each.
    rest, more = samples(), _ROWS_AT_A_TIME - 1 if active_trace() else None
    for first in rest:
        yield from to_tables(chain([first], islice(rest, more)), origin.kinds)


@contextmanager
def _setting_aside(report: Report) -> Iterator[None]:
    try:
        yield
    except BadSample as bad:
        report.set_aside.append(BadSample(*bad.args))  # Without the frames that hold its bytes.
