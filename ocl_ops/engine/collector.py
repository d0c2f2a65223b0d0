"""Carries reports, and the inputs that crash workers, from tasks to the driver.

A row cannot carry them: it would be counted as a sample, or be lost to a filter. This module
imports little, since an actor's process has to load it.
"""

from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ocl_ops.report import Report

_NAMESPACE = "ocl_ops"
_handles: dict[str, Any] = {}  # An actor ends when its last handle goes.


class _Reports:
    def __init__(self) -> None:
        # One entry per read task, so that a retry replaces its own and counts nothing twice.
        self._by_source: dict[str, dict[int, Report]] = {}
        self._sources_by_run: dict[str | None, set[str]] = {}
        # Run -> task -> the workers that have tried it, and the last input that one named.
        self._attempts: dict[str, dict[str, set[str]]] = {}
        self._inputs: dict[str, dict[str, str]] = {}

    def begin(self, run: str, task: str, worker: str) -> int:
        workers = self._attempts.setdefault(run, {}).setdefault(task, set())
        workers.add(worker)
        return len(workers)

    def working_on(self, run: str, task: str, what: str) -> None:
        self._inputs.setdefault(run, {})[task] = what

    def end(self, run: str) -> str:
        attempts, inputs = self._attempts.pop(run, {}), self._inputs.pop(run, {})
        return inputs[max(inputs, key=lambda task: len(attempts.get(task, ())))] if inputs else ""

    def record(self, source: str, task: int, run: str | None, report: Report) -> None:
        self._by_source.setdefault(source, {})[task] = report
        self._sources_by_run.setdefault(run, set()).add(source)

    def collect(self, source: str, run: str) -> Report:
        total = Report()
        for name in self._sources_by_run.pop(run, set()) | {source}:
            for report in self._by_source.get(name, {}).values():
                total.add(report)
        return total


@dataclass(frozen=True)
class ReportCollector:
    """The address of one driver's reports."""

    name: str

    @classmethod
    def if_started(cls) -> "ReportCollector | None":
        return cls(_name()) if _name() in _handles else None

    @classmethod
    def of_this_driver(cls) -> "ReportCollector":
        context, name = ray.get_runtime_context(), _name()
        if name not in _handles:
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
            actor = ray.remote(_Reports).options(
                name=name, namespace=_NAMESPACE, num_cpus=0, scheduling_strategy=here
            )
            _handles[name] = actor.remote()
        return cls(name)

    def record(self, source: str, task: int, run: str | None, report: Report) -> None:
        ray.get(self._actor.record.remote(source, task, run, report))

    def collect(self, source: str, run: str) -> Report:
        """The joint report of this source and of any other that this run read."""
        return cast(Report, ray.get(self._actor.collect.remote(source, run)))

    def begin(self, run: str, task: str) -> int:
        """In a task: how many workers have tried it, with this one."""
        worker = ray.get_runtime_context().get_worker_id()
        return cast(int, ray.get(self._actor.begin.remote(run, task, worker)))

    def working_on(self, run: str, task: str, what: str) -> None:
        ray.get(self._actor.working_on.remote(run, task, what))

    def end(self, run: str) -> Any:
        """A reference to the last input of the task that was tried most, or to ""."""
        return self._actor.end.remote(run)

    @property
    def _actor(self) -> Any:
        return _handles.get(self.name) or ray.get_actor(self.name, _NAMESPACE)


def _name() -> str:
    # The node's id tells one cluster from the next, if this process starts several in turn.
    context = ray.get_runtime_context()
    return f"ledger-{context.get_node_id()}-{context.get_job_id()}-{context.get_worker_id()}"
