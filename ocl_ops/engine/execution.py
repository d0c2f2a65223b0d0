"""Run a Dataset so that its order is fixed, its errors are ours and its report comes back."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import pyarrow as pa
from ray.data import DataContext, Dataset
from ray.exceptions import RayTaskError

from ocl_ops.engine.ledger import Ledger
from ocl_ops.engine.report import Report
from ocl_ops.engine.startup import start_ray
from ocl_ops.errors import FieldError, OclOpsError, SettingError, SourceError
from ocl_ops.fields.kinds import Kinds

_ORIGIN, _RUN = "ocl_ops.origin", "ocl_ops.run"
# Origin id -> the lists of class names that its samples have been given.
_class_names: dict[str, set[Any]] = {}


@dataclass(frozen=True)
class Origin:
    """What a reader knows of its Dataset. It travels in the DataContext, to derived ones too."""

    count: int | None = None
    kinds: Kinds = field(default_factory=dict)
    ledger: Ledger | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def begin(cls, count: int | None, kinds: Kinds) -> "Origin":
        """For a reader. This connects to Ray."""
        start_ray()
        return cls(count, kinds, Ledger.of_this_driver())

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
        names = {kind.class_names for kind in self.kinds.values() if kind.class_names}
        _class_names.setdefault(self.id, set()).update(names)
        dataset = _with_own_context(dataset)
        dataset.context.set_config(_ORIGIN, self)
        return dataset

    def record(self, task: int, report: Report) -> None:
        """In a read task: tell the driver what became of the task's samples."""
        assert self.ledger
        run = DataContext.get_current().get_config(_RUN)
        self.ledger.record(self.id, task, run, report)
        if run is None:  # Ray's own methods, such as count(), will print no summary.
            for bad in report.set_aside:
                logging.getLogger(__name__).warning("Set aside %s", bad)


class Run:
    """One execution of a Dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.origin, self._id = dataset, Origin.of(dataset), uuid.uuid4().hex

    def tables(self, stage: Callable[[pa.Table], pa.Table]) -> Iterator[pa.Table]:
        """What `stage` makes of each of the Dataset's blocks, in tasks and in order."""
        dataset = _with_own_context(self._dataset)
        context = dataset.context
        context.set_config(_RUN, self._id)
        context.execution_options.preserve_order = True
        context.raise_original_map_exception = True
        context.enable_progress_bars = False
        dataset = dataset.map_batches(stage, batch_format="pyarrow", batch_size=None)
        blocks = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
        with plain_errors(), closing(cast(Any, blocks)):
            yield from blocks

    def report(self) -> Report:
        """Once the tables are consumed. Raises FieldError if sources' class ids got mixed."""
        ledger = self.origin.ledger or Ledger.if_started()
        report, sources = ledger.collect(self.origin.id, self._id) if ledger else (Report(), set())
        # A shuffle after a union would hide this, since Ray keeps only one block's metadata.
        choices = [names for source in sources if (names := _class_names.get(source))]
        if choices and not set.intersection(*choices):
            raise FieldError(
                "The joined Datasets have different class_names, so one id would mean several "
                "things. Give them the same labelmap.txt, or renumber them with `apply` and "
                "kinds={'instance_category': Kind(class_names=...)}."
            )
        return report


def _with_own_context(dataset: Dataset) -> Dataset:
    """A Dataset shares its context with its parents, so settings must go on a copy."""
    return Dataset.copy(dataset, _deep_copy=True)


@contextmanager
def plain_errors() -> Iterator[None]:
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
    finally:
        logger.setLevel(level)
