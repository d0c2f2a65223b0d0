"""Ray Train: a Stream as one of a trainer's `datasets`, and checkpoints that hold its state."""

import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch

from ocl_ops.errors import SettingError
from ocl_ops.stream.ranks import Ranks

_FILE = "state.pt"


class TrainerDataset:
    """What Ray Train's DataConfig calls on a Dataset, so that the default one serves."""

    name: str | None = None
    _ranks: Ranks | None

    def set_name(self, name: str) -> None:
        self.name = name

    @property
    def context(self) -> SimpleNamespace:
        return SimpleNamespace()

    @staticmethod
    def copy(stream: Any) -> Any:
        return copy.copy(stream)

    def streaming_split(self, count: int, **_: Any) -> list[Self]:
        """Each copy finds its own rank, once it is in its worker."""
        return [copy.copy(self) for _ in range(count)]

    def iterator(self) -> Self:
        """For a dataset that is not to be split: every worker gets all of it."""
        whole = copy.copy(self)
        whole._ranks = Ranks(0, 1)
        return whole


def save_checkpoint(metrics: Mapping[str, Any], **parts: Any) -> None:
    """Report to Ray Train, with rank 0's `state_dict()` of each part. Every rank must call it."""
    import ray.train

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            states = {name: _unwrapped(part).state_dict() for name, part in parts.items()}
            torch.save(states, Path(folder, _FILE))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(dict(metrics), checkpoint)


def load_checkpoint(checkpoint: Any = None, **parts: Any) -> bool:
    """Restore the parts from a checkpoint, by default the run's latest. False if there is none."""
    import ray.train

    checkpoint = checkpoint or ray.train.get_checkpoint()
    if checkpoint is None:
        return False
    with checkpoint.as_directory() as folder:
        states = torch.load(Path(folder, _FILE), "cpu", weights_only=True)
    for name, part in parts.items():
        if name not in states:
            raise SettingError(f"The checkpoint has no {name!r}. It has {list(states)}.")
        _unwrapped(part).load_state_dict(states[name])
    return True


def _unwrapped(part: Any) -> Any:
    """Without DistributedDataParallel's prefix, a state loads on any number of ranks."""
    return part.module if isinstance(part, torch.nn.parallel.DistributedDataParallel) else part
