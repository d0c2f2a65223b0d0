"""Run a Dataset so that its order is fixed, its errors are ours and its report comes back."""

import logging
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from textwrap import shorten
from typing import Any, cast

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset
from ray.exceptions import (
    NodeDiedError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
    WorkerCrashedError,
)

from ocl_ops.engine.collector import ReportCollector
from ocl_ops.engine.plans import (
    MOST_RETRIES,
    always_check_class_names,
    bounded_retries,
    check_class_names,
    check_needs,
    poll_often,
)
from ocl_ops.engine.startup import start_ray
from ocl_ops.errors import OclOpsError, SettingError, SourceError
from ocl_ops.fields.kinds import Kinds
from ocl_ops.io.trace import active_trace
from ocl_ops.report import Report

_ORIGIN, _RUN = "ocl_ops.origin", "ocl_ops.run"
_CRASHES = (WorkerCrashedError, NodeDiedError, OutOfMemoryError, RayActorError)
_LONGEST_INPUT = 300


@dataclass(frozen=True)
class Origin:
    """What a reader knows of its Dataset. It travels in the DataContext, to derived ones too."""

    count: int | None = None
    kinds: Kinds = field(default_factory=dict)
    ledger: ReportCollector | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def begin(cls, count: int | None, kinds: Kinds) -> "Origin":
        """For a reader. This connects to Ray."""
        start_ray()
        poll_often()
        return cls(count, kinds, ReportCollector.of_this_driver())

    @classmethod
    def of(cls, dataset: Dataset) -> "Origin":
        if not isinstance(dataset, Dataset):
            raise SettingError(
                f"Expected a ray.data.Dataset, not {type(dataset).__name__}. Get one from a "
                "reader such as read_voc, or from ocl_ops.read(store)."
            )
        origin: Origin = dataset.context.get_config(_ORIGIN) or cls()
        return origin

    def attach(self, dataset: Dataset) -> Dataset:
        """A copy of the Dataset that has this origin."""
        dataset = _with_own_context(dataset)
        dataset.context.set_config(_ORIGIN, self)
        always_check_class_names(dataset)
        return dataset

    def record(self, task: int, report: Report) -> None:
        """In a read task: tell the driver what became of the task's samples."""
        if trace := active_trace():  # It goes into the task's receipt instead.
            trace.report = report
            return
        assert self.ledger
        run, _ = DataContext.get_current().get_config(_RUN, (None, None))
        self.ledger.record(self.id, task, run, report)
        if run is None:  # Ray's own methods, such as count(), will print no summary.
            for bad in report.set_aside:
                logging.getLogger(__name__).warning("Set aside %s", bad)


class Run:
    """One execution of a Dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.origin, self._id = dataset, Origin.of(dataset), uuid.uuid4().hex

    def tables(
        self, stage: Callable[[pa.Table], pa.Table] | None = None, *, ordered: bool = True
    ) -> Generator[pa.Table, None, None]:
        """The Dataset's blocks, or what `stage` makes of each in its task.

        A step that cannot be scheduled is refused, and one that keeps crashing ends the run.
        """
        dataset, ledger = _with_own_context(self._dataset), ReportCollector.of_this_driver()
        context = dataset.context
        context.set_config(_RUN, (self._id, ledger))
        context.execution_options.preserve_order = ordered
        context.raise_original_map_exception = True
        context.enable_progress_bars = False
        if stage:
            dataset = dataset.map_batches(stage, batch_format="pyarrow", batch_size=None)
        check_needs(dataset)
        check_class_names(dataset)
        poll_often()
        with bounded_retries(dataset), plain_errors(lambda: ray.get(ledger.end(self._id))):
            blocks = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
            with closing(cast(Any, blocks)):
                yield from blocks
        ledger.end(self._id)

    def report(self) -> Report:
        """What the readers repaired and set aside, once the tables are consumed."""
        ledger = self.origin.ledger or ReportCollector.if_started()
        return ledger.collect(self.origin.id, self._id) if ledger else Report()


def trail(task: str = "") -> Callable[[object], None]:
    """In a task: a function to call with each input, so that one that kills workers is named.

    It does nothing unless the task `keeps_crashing`.
    """
    if not keeps_crashing(task):
        return lambda _: None
    run, ledger, task = _this_task(task)
    return lambda what: ledger.working_on(run, task, shorten(str(what), _LONGEST_INPUT))


def keeps_crashing(task: str = "") -> bool:
    """Whether this is a task of a Run, and has already lost two workers.

    An actor must name its `task`: it works in a thread that does not know Ray's id for it.
    """
    run, ledger, task = _this_task(task)
    return bool(task) and _attempt(ledger, run, task) >= MOST_RETRIES


def _this_task(name: str) -> tuple[Any, Any, Any]:
    """The Run's id, its ReportCollector and the task's name; all None outside a Run."""
    run, ledger = DataContext.get_current().get_config(_RUN, (None, None))
    return run, ledger, ledger and (name or ray.get_runtime_context().get_task_id())


@lru_cache(1)
def _attempt(ledger: ReportCollector, run: str, task: str) -> int:
    return ledger.begin(run, task)


def _crash_error(error: Exception, last_input: str) -> OclOpsError:
    cause = "ran out of memory" if isinstance(error, OutOfMemoryError) else "died"
    where = f", the last time on {last_input}" if last_input else ""
    return OclOpsError(
        f"A task's worker {cause} again and again{where}. Look for a crash in native code or a "
        "lack of memory; mend or remove that input, and run again."
    )


def _with_own_context(dataset: Dataset) -> Dataset:
    """A Dataset shares its context with its parents, so settings must go on a copy."""
    return Dataset.copy(dataset, _deep_copy=True)


@contextmanager
def plain_errors(last_input: Callable[[], str] = str) -> Iterator[None]:
    """Raise our own errors from tasks as themselves, without Ray's pages of logging."""
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, OSError):
            raise SourceError(
                f"{error.cause}. Check the file and its disk, then run again."
            ) from None
        if not isinstance(error.cause, OclOpsError):
            raise
        notes = getattr(error.cause, "__notes__", [])  # Ray adds advice on retrying.
        error.cause.__notes__ = [note for note in notes if note.startswith("Traceback")]
        raise error.cause from None
    except _CRASHES as error:
        if getattr(error, "actor_init_failed", False):  # An exception, which Ray quotes.
            raise
        raise _crash_error(error, last_input()) from error
    finally:
        logger.setLevel(level)
