"""From a list of read tasks to a Ray Dataset, and a record of how our functions built on it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import pyarrow as pa
import ray.data
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ocl_ops.engine.collector import ReportCollector
from ocl_ops.engine.execution import Origin, current_run, trail
from ocl_ops.engine.imports import Imports, WithImports
from ocl_ops.engine.startup import poll_often, start_ray
from ocl_ops.fields.arrow import schema_of
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.io.folder import recording_stamps
from ocl_ops.logs import logger
from ocl_ops.report import Report

# Below the size at which our stages cut their tables, or Ray would join some whose kinds differ.
_BLOCK_BYTES = 64 << 20
_source_numbers = count(1)


class Task(Protocol):
    """Reads some samples. `bytes` is an estimate, and `rows` is exact or None."""

    bytes: int
    rows: int | None

    def __call__(
        self, report: Report, working_on: Callable[[object], object], /
    ) -> Iterable[pa.Table]: ...


@dataclass
class TaskReading:
    """What a read task has found so far, for the stages that Ray runs in the same task."""

    index: int
    report: Report = field(default_factory=Report)
    stamps: dict[str, str] = field(default_factory=dict)


_readings: dict[str | None, TaskReading] = {}


def current_reading() -> TaskReading | None:
    return _readings.get(ray.get_runtime_context().get_task_id())


@dataclass(frozen=True)
class Lineage:
    """A Dataset that our functions alone have built: its source, and then its stages.

    Attributes:
        tasks: By their place in the source.
        stages: Functions for `map_batches`, each with a `name` and `declared_kinds`.
    """

    name: str
    tasks: dict[int, Task]
    kinds: Kinds
    count: int | None
    stages: tuple[Any, ...] = ()

    @staticmethod
    def of(dataset: Dataset) -> "Lineage | None":
        return _lineages.get(dataset)

    def to_dataset(self) -> Dataset:
        """This connects to Ray."""
        start_ray()
        poll_often()
        # A task that carries its annotations is large by design.
        warnings.filterwarnings("ignore", "The serialized size of your read function")
        source = _TaskSource(self)
        dataset = ray.data.read_datasource(source, override_num_blocks=len(self.tasks))
        dataset = Origin(self.count, self.kinds, source.collector).attach(dataset)
        context = dataset.context
        context.target_max_block_size = min(
            context.target_max_block_size or _BLOCK_BYTES, _BLOCK_BYTES
        )
        _lineages[dataset] = replace(self, stages=())
        for stage in self.stages:
            dataset = add_stage(dataset, stage)
        return dataset

    def rebuilt(self, context: DataContext, done: Iterable[int]) -> Dataset:
        """The Dataset without the tasks that are done."""
        left = sorted(self.tasks.keys() - done)
        with DataContext.current(context):
            return replace(self, tasks={index: self.tasks[index] for index in left}).to_dataset()


_lineages: WeakKeyDictionary[Dataset, Lineage] = WeakKeyDictionary()


def read_tasks(name: str, tasks: Sequence[Task], kinds: Kinds, count: int | None) -> Dataset:
    """A Dataset of the tasks' tables, which hold `count` samples if none is set aside."""
    return Lineage(name, dict(enumerate(tasks)), kinds, count).to_dataset()


def add_stage(dataset: Dataset, stage: Any) -> Dataset:
    """The Dataset with one more of `Lineage.stages`."""
    origin, function = Origin.of(dataset), _named(stage, stage.name)
    function.declared_kinds = stage.declared_kinds
    result = replace(origin, kinds=origin.kinds | stage.declared_kinds).attach(dataset)
    result = result.map_batches(function, batch_format="pyarrow", batch_size=None)
    if lineage := Lineage.of(dataset):
        _lineages[result] = replace(lineage, stages=(*lineage.stages, stage))
    return result


class _TaskSource(Datasource):
    def __init__(self, lineage: Lineage) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tasks, self.declared_kinds = lineage.tasks, lineage.kinds
        # The number finds this source's report, and only the name outlives `materialize`.
        self._name = f"{lineage.name}#{next(_source_numbers)}"
        self.collector = ReportCollector.of_this_driver()

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> int:
        return sum(task.bytes for task in self._tasks.values())

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        kinds = self.declared_kinds
        is_whole = KEY in kinds and all(kind.dtype for kind in kinds.values())
        schema, imports = schema_of(kinds) if is_whole else None, Imports()
        read = partial(_read, self.collector, self._name)
        return [
            ReadTask(
                _named(partial(read, index, task), self._name, imports),
                BlockMetadata(
                    num_rows=task.rows, size_bytes=task.bytes, exec_stats=None, input_files=None
                ),
                schema,
                per_task_row_limit,
            )
            for index, task in self._tasks.items()
        ]


def _named(work: Callable[..., Any], name: str, imports: Imports | None = None) -> Any:
    """Ray shows the name of a plain function only."""
    wrapped = WithImports(work, imports)

    def function(*args: Any) -> Any:
        yield from wrapped(*args)

    function.__name__ = name
    return function


def _read(collector: ReportCollector, source: str, index: int, task: Task) -> Iterator[pa.Table]:
    task_id, reading = ray.get_runtime_context().get_task_id(), TaskReading(index)
    _readings.clear()
    _readings[task_id] = reading
    with recording_stamps(reading.stamps):
        yield from task(reading.report, trail())
    ray.get(collector.actor.record.remote(source, index, task_id, reading.report))
    if not current_run():  # Ray's own methods, such as count(), will log no summary.
        for bad in reading.report.set_aside:
            logger.warning("Set aside %s", bad)
