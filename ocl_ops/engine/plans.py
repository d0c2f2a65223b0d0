"""What we must know of a Dataset's plan, for which Ray has no public way.

Nothing here changes Ray or a caller's Dataset. Each function says what it guards against.
"""

import re
from collections.abc import Iterator
from copy import copy
from typing import Any

import pyarrow as pa
from ray._private.state import state
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces import TaskContext
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.operators import AbstractMap, InputData, Read

from ocl_ops.errors import FieldError
from ocl_ops.fields.arrow import kinds_of
from ocl_ops.fields.kinds import Kinds

MOST_RETRIES = 3  # Ray Data sets no limit, so a task that always crashes would never end its job.
# An actor's task also uses tries up while Ray finds out that its node is dead, for up to a minute.
MOST_ACTOR_RETRIES = 16


def with_own_context(dataset: Dataset) -> Dataset:
    """A copy on which settings can be made, since a Dataset shares its parents' context."""
    return Dataset.copy(dataset, _deep_copy=True)


def needs(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Each step's arguments for `check_resources`: Ray waits for ever for one that cannot fit."""
    for step in _steps(dataset):
        if _is_map(step):
            asked = step.ray_remote_args
            gpus = asked.get("num_gpus") or 0
            yield {
                "cpus": asked.get("num_cpus", 0 if gpus else 1) or 0,
                "gpus": gpus,
                "count": getattr(step.compute, "min_size", 1),
                "others": {"memory": asked.get("memory") or 0} | (asked.get("resources") or {}),
                "what": step.name,
            }


def gpus_taken(dataset: Dataset) -> float:
    """The GPUs that a Dataset's own steps hold while it runs, which a model must leave them."""
    return float(sum(step["gpus"] * step["count"] for step in needs(dataset)))


def autoscaler_config() -> Any:
    """The nodes that may be added, so that work which waits for one is not refused."""
    return state.get_cluster_config()


def sources_of(dataset: Dataset) -> tuple[set[str], set[str]]:
    """The names of the sources whose reports count, and the tasks that made materialised blocks.

    `materialize` forgets the plan. Sources then show in its statistics, which a union of unions
    forgets in turn, or as the makers of its blocks.
    """
    steps = _steps(dataset)
    names = [step.name for step in steps]
    earlier = [getattr(dataset, "_plan", dataset)._in_stats]
    for stats in earlier:
        names += stats.metadata
        earlier += stats.parents
    bundles: Any = (
        each for step in steps if isinstance(step, InputData) for each in step.input_data
    )
    tasks = {block.task_id().hex() for bundle in bundles for block in bundle.block_refs}
    return set(re.findall(r"Read(\w*#\d+)", " ".join(names))), tasks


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


def without_cpus(dataset: Dataset, at_once: int) -> Dataset:
    """A copy whose stages ask for no CPU, for when Ray Train's workers hold them all."""

    def lighten(step: Any) -> Any:
        if {"compute", "ray_remote_args"} <= vars(step).keys():
            step = copy(step)
            vars(step)["ray_remote_args"] = step.ray_remote_args | {"num_cpus": 0}
            if not isinstance(step.compute, ActorPoolStrategy):
                vars(step)["compute"] = TaskPoolStrategy(at_once)
        return step

    result = with_own_context(dataset)
    plan = LogicalPlan(dataset._logical_plan.dag._apply_transform(lighten), result.context)
    result._logical_plan = getattr(result, "_plan", result)._logical_plan = plan
    return result


def task_index() -> int:
    """In a Ray Data task: its place among those of its step, so that file names sort as rows do."""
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


def _steps(dataset: Dataset) -> list[Any]:
    return list(dataset._logical_plan.dag.post_order_iter())


def _is_map(step: Any) -> bool:
    return isinstance(step, AbstractMap)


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
