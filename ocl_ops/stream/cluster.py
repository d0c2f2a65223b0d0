"""The parts of a Stream's work that other processes of a Ray cluster can do."""

import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.data import Dataset, TaskPoolStrategy

from ocl_ops.engine.execution import Run, plain_errors, trail
from ocl_ops.engine.imports import WithImports
from ocl_ops.engine.plans import MOST_RETRIES, with_own_context, without_cpus
from ocl_ops.engine.resources import check_shared
from ocl_ops.engine.startup import start_ray
from ocl_ops.fields.kinds import KEY
from ocl_ops.render.collator import Staging
from ocl_ops.render.renderer import PendingBatch
from ocl_ops.stream.ahead import Rendering
from ocl_ops.stream.ranks import train_context
from ocl_ops.stream.rendering import PlanRenderer
from ocl_ops.stream.stored import StoredEpochs, WindowTask

T = TypeVar("T")

# Compact batches go on in blocks of about this size, so that one window keeps many tasks busy.
_BLOCK_BYTES = 8 << 20
_TASKS_WITHOUT_CPUS = 2
_BYTES_AHEAD_PER_CPU = 96 << 20


def rendered_on_cluster(
    epochs: StoredEpochs, epoch: int, tasks: Sequence[WindowTask], staging: Staging, world_size: int
) -> Generator[Rendering]:
    """One stage reads and plans windows, and the next runs operators and renders."""
    if not tasks:
        return
    start_ray()
    check_shared([store.folder / store.parts[0].name for store in epochs.tables.stores])
    shared: Any = ray.put(WithImports(epochs))
    settings: Any = ray.put(WithImports(epochs.settings))

    def plan(table: pa.Table) -> Iterator[pa.Table]:
        trail()("the plan of a window")
        yield from map(_packed, ray.get(shared).plans(epoch, list(_unpacked(table)), world_size))

    def render(table: pa.Table) -> Iterator[pa.Table]:
        renderer, working_on = PlanRenderer(ray.get(settings)), trail()
        for each in _unpacked(table):
            working_on(f"the batch of {', '.join(s[KEY] for s in each.samples.values())}")
            yield _packed(PendingBatch(renderer(each, staging).lay_out().finish(), ()))

    # Unlike `from_arrow`, this starts no task that needs a CPU.
    ds = ray.data.from_blocks([_packed(task) for task in tasks])
    ds.context.target_max_block_size = _BLOCK_BYTES
    # Its own resources keep this stage from being fused with the next. It mostly waits for files.
    ds = ds.map_batches(
        plan,
        batch_format="pyarrow",
        batch_size=None,
        num_cpus=0,
        compute=TaskPoolStrategy(min(_TASKS_WITHOUT_CPUS, len(tasks))),
    )
    for table in run_with(ds, render).tables():
        yield from (
            Rendering(partial(pickle.loads, cell.as_buffer()), 2) for cell in table["value"]
        )


def run_with(dataset: Dataset, stage: Callable[[pa.Table], Any]) -> Run:
    """A run of the Dataset and one more stage, which stays close ahead and needs no free CPU."""
    dataset = dataset.map_batches(stage, batch_format="pyarrow", batch_size=None)
    # Ray would let producers fill half of the object store before a slow consumer held them back.
    dataset = with_own_context(dataset)
    most = _BYTES_AHEAD_PER_CPU * max(ray.cluster_resources().get("CPU", 0), 2)
    limits = dataset.context.execution_options.resource_limits
    if limits.object_store_memory > most:
        dataset.context.execution_options.resource_limits = limits.copy(object_store_memory=most)
    return Run(without_cpus(dataset, _TASKS_WITHOUT_CPUS) if ranks_hold_every_cpu() else dataset)


def call_in_tasks(function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    """The result of each call. The function, with all that it refers to, travels once."""
    task: Any = ray.remote(num_cpus=0 if ranks_hold_every_cpu() else 1, max_retries=MOST_RETRIES)(
        lambda work, call: work(*call)
    )
    shared, results = ray.put(WithImports(function)), []
    at_once = 2 * max(int(ray.cluster_resources().get("CPU", 0)), 1)
    with plain_errors():
        for first in range(0, len(calls), at_once):
            results += ray.get(
                [task.remote(shared, call) for call in calls[first : first + at_once]]
            )
    return results


def ranks_hold_every_cpu() -> bool:
    """Whether Ray Train's workers have left no CPU on which a task could ever start."""
    group = ray.util.get_current_placement_group() if train_context() else None
    held = sum(bundle.get("CPU", 0) for bundle in group.bundle_specs) if group else 0
    return bool(held and ray.cluster_resources().get("CPU", 0) - held < 1)


def _packed(value: Any) -> pa.Table:
    """Between tasks of one job only. Stores never hold pickles."""
    data = pickle.dumps(value, protocol=5)
    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    return pa.table(
        [pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])],
        ["value"],
    )


def _unpacked(table: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in table["value"])
