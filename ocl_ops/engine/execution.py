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
from ocl_ops.errors import OclOpsError, SettingError
from ocl_ops.fields.kinds import Kinds

_ORIGIN, _RUN = "ocl_ops.origin", "ocl_ops.run"


@dataclass(frozen=True)
class Origin:
    """What a reader knows of its Dataset. It travels in the DataContext, to derived ones too."""

    count: int | None = None
    kinds: Kinds = field(default_factory=dict)
    ledger: Ledger | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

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
        dataset.context.set_config(_ORIGIN, self)
        return dataset


def current_run() -> str | None:
    """Inside a task: the id of the Run that will collect its report, if there is one."""
    run: str | None = DataContext.get_current().get_config(_RUN)
    return run


class Run:
    """One execution of a Dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.origin, self._id = dataset, Origin.of(dataset), uuid.uuid4().hex

    def tables(self, stage: Callable[[pa.Table], pa.Table]) -> Iterator[pa.Table]:
        """What `stage` makes of each of the Dataset's blocks, in tasks and in order."""
        # A Dataset shares its context with its parents, so the settings go on a copy's.
        dataset = Dataset.copy(self._dataset, _deep_copy=True)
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
        ledger = self.origin.ledger
        return ledger.collect(self.origin.id, self._id) if ledger else Report()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise our own errors from tasks as themselves, without Ray's pages of logging."""
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except RayTaskError as error:
        if not isinstance(error.cause, OclOpsError):
            raise
        notes = getattr(error.cause, "__notes__", [])  # Ray adds advice on retrying.
        error.cause.__notes__ = [note for note in notes if note.startswith("Traceback")]
        raise error.cause from None
    finally:
        logger.setLevel(level)
