"""Ray Data's plans and scheduler. Ray has no public view of them, so only this module looks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces import TaskContext
from ray.data._internal.execution.resource_manager import ResourceManager
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.operators import AbstractMap, InputData, MapBatches, Read

from ocl_ops.engine.resources import check_resources
from ocl_ops.errors import FieldError
from ocl_ops.fields.arrow import kinds_of
from ocl_ops.fields.kinds import Kinds

# Ray's default is no limit, so a task that always crashes would never end its job.
MOST_RETRIES = 3
# An actor's task also uses tries up while Ray finds out that its node is dead, for up to a minute.
MOST_ACTOR_RETRIES = 16
_POLL_SECONDS = 0.025  # Any less, and the driver takes more time than the workers gain.


def poll_often() -> None:
    """Have Ray Data look at its cluster and its tasks more often, in this process.

    A run's first look finds no resources, so it would do one task at a time for a second; and
    between two tasks a core would idle for several rounds of 0.1 s.
    """
    scheduler: Any = ResourceManager
    scheduler.GLOBAL_LIMITS_UPDATE_INTERVAL_S = _POLL_SECONDS / 2
    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = _POLL_SECONDS


def straight_line(dataset: Dataset) -> tuple[Any, list[Any]] | None:
    """The datasource and the functions, if the plan is one read and then only `map_batches`."""
    step, functions = dataset._logical_plan.dag, list[Any]()
    while isinstance(step, MapBatches):
        functions.insert(0, step.fn)
        [step] = step.input_dependencies
    return (step.datasource, functions) if isinstance(step, Read) else None


def check_needs(dataset: Dataset) -> None:
    """Refuse a plan with a step that could never be scheduled."""
    for step in _map_steps(dataset):
        asked = step.ray_remote_args
        gpus = asked.get("num_gpus") or 0
        cpus = asked.get("num_cpus", 0 if gpus else 1) or 0
        others = {"memory": asked.get("memory") or 0} | (asked.get("resources") or {})
        count = step.compute.min_size if isinstance(step.compute, ActorPoolStrategy) else 1
        check_resources(cpus=cpus, gpus=gpus, count=count, others=others, what=step.name)


def check_class_names(dataset: Dataset) -> None:
    """Refuse to join Datasets whose ids mean different things.

    Blocks would not always show it, since a shuffle keeps the metadata of only one.
    """
    _common_class_names(dataset._logical_plan.dag)


def always_check_class_names(dataset: Dataset) -> None:
    """Also when Ray's own methods run it or one made from it: `materialize` forgets the plan."""
    callbacks = dataset.context.custom_execution_callback_classes
    if _ClassNameCheck not in callbacks:
        callbacks.append(_ClassNameCheck)


class _ClassNameCheck(ExecutionCallback):
    """At a run's first step. If it failed before that, Ray would not clear it up."""

    _checked = False

    def on_execution_step(self, executor: Any) -> None:
        if not self._checked:
            self._checked = True
            for operator in executor._topology:
                for step in operator._logical_operators:
                    _common_class_names(step)


@contextmanager
def bounded_retries(dataset: Dataset) -> Iterator[None]:
    """Limit the retries of each step that has no limit of its own."""
    unbounded = []
    for step in _map_steps(dataset):
        option, most = "max_retries", MOST_RETRIES
        if isinstance(step.compute, ActorPoolStrategy):
            option, most = "max_task_retries", MOST_ACTOR_RETRIES
        if option not in step.ray_remote_args:
            step.ray_remote_args[option] = most
            unbounded.append((step.ray_remote_args, option))
    try:
        yield
    finally:  # The steps are shared with the caller's Datasets.
        for options, option in unbounded:
            options.pop(option, None)


def without_cpus(dataset: Dataset, at_once: int) -> Dataset:
    """The Dataset with stages that ask for no CPU, and run only so many tasks at once."""

    def lighten(stage: Any) -> Any:
        if not {"compute", "ray_remote_args"} <= vars(stage).keys():
            return stage
        is_tasks = isinstance(stage.compute, TaskPoolStrategy | None)
        compute = TaskPoolStrategy(at_once) if is_tasks else stage.compute
        return replace(
            stage, ray_remote_args=stage.ray_remote_args | {"num_cpus": 0}, compute=compute
        )

    plan = LogicalPlan(dataset._logical_plan.dag._apply_transform(lighten), dataset.context)
    return Dataset._from_parent(dataset, plan)


def task_index() -> int:
    """In a Ray Data task: its place among those of its step."""
    context = TaskContext.get_current()
    return context.task_idx if context else 0


def source_extent(ds: Dataset, count: int | None) -> tuple[int | None, int | None]:
    """The rows and bytes that a Dataset starts from, where that is known without running it.

    `count` is what its reader says.
    """
    # Dataset.count and size_bytes would run every step that follows the source.
    known = [source.infer_metadata() for source in ds._logical_plan.sources()]
    rows, sizes = [each.num_rows for each in known], [each.size_bytes for each in known]
    return (count if len(known) == 1 else None) or _total(rows), _total(sizes)


def gpus_taken(ds: Dataset) -> float:
    """The GPUs that a Dataset's own steps need while it runs."""
    return sum(
        (getattr(step, "ray_remote_args", {}).get("num_gpus") or 0)
        * getattr(getattr(step, "compute", None), "min_size", 1)
        for step in ds._logical_plan.dag.post_order_iter()
    )


def _map_steps(dataset: Dataset) -> list[Any]:
    steps = dataset._logical_plan.dag.post_order_iter()
    return [step for step in steps if isinstance(step, AbstractMap)]


def _common_class_names(step: Any) -> set[Any]:
    """The lists of names that all of a step's samples have been given, at one time or another."""
    branches = [names for each in step.input_dependencies if (names := _common_class_names(each))]
    common = set.intersection(*branches) if branches else set()
    if branches and not common:
        raise FieldError(
            "The joined Datasets have different class_names, so one id would mean several "
            "things. Give them the same labelmap.txt, or renumber them with `apply` and "
            "kinds={'instance_category': Kind(class_names=...)}."
        )
    return common | {kind.class_names for kind in _kinds_from(step).values() if kind.class_names}


def _kinds_from(step: Any) -> Kinds:
    """Our own datasources and stages have `declared_kinds`; materialised blocks have a schema."""
    if isinstance(step, InputData):
        schema = step.infer_schema()
        return kinds_of(schema) if isinstance(schema, pa.Schema) else {}
    work = step.datasource if isinstance(step, Read) else getattr(step, "fn", None)
    return getattr(work, "declared_kinds", {})


def _total(numbers: list[int | None]) -> int | None:
    return None if None in numbers else sum(filter(None, numbers))
