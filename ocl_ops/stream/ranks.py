"""Which rank this process is, and which device and cores are its own."""

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import distributed

from ocl_ops.errors import SettingError, whole_number

# Beyond this many the GIL leaves little to gain.
_MOST_DEFAULT_THREADS = 16


class Ranks(NamedTuple):
    """`can_talk` says that they are torch's process group, rather than numbers that were given."""

    rank: int
    world_size: int
    can_talk: bool = False

    @classmethod
    def given(cls, rank: int | None, world_size: int | None) -> "Ranks | None":
        if rank is None and world_size is None:
            return None
        if world_size is None or (rank is None and world_size != 1):
            raise SettingError("Give rank and world_size together, or neither.")
        ranks = cls(whole_number("rank", rank or 0, 0), whole_number("world_size", world_size))
        if ranks.rank >= ranks.world_size:
            raise SettingError(f"rank counts from 0, so {rank} is not one of {world_size}.")
        return ranks

    @classmethod
    def found(cls) -> "Ranks":
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), True)
        if context := train_context():
            return cls(context.get_world_rank(), context.get_world_size())
        if _under_torchrun():
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return cls(0, 1)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value or, where they cannot talk, this one's for each."""
        values = [value] * self.world_size
        if self.can_talk and self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values


def train_context() -> Any:
    """Ray Train's context, or None outside its workers."""
    if train := sys.modules.get("ray.train"):
        with suppress(RuntimeError, DeprecationWarning):  # It raises the second under Ray Tune.
            return train.get_context()
    return None


def own_device() -> torch.device:
    """The GPU that Ray Train or torchrun gave this process; otherwise the CPU."""
    if train_context():
        from ray.train.torch import get_device

        device: torch.device = get_device()
        return device
    if _under_torchrun() and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cpu")


def default_threads() -> int:
    """One more than this rank's part of the cores that the process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(-(-cores // neighbours) + 1, _MOST_DEFAULT_THREADS)


def _under_torchrun() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()
