"""Which rank this process is, and which device and cores are its own."""

import os
import sys
from contextlib import nullcontext, suppress
from math import ceil, inf
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from ocl_ops.errors import SettingError, whole_number

# Beyond this many the GIL leaves little to gain.
_MOST_DEFAULT_THREADS = 16
_CGROUP = Path("/sys/fs/cgroup")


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
            # NCCL gathers on the current GPU, which under torchrun is the first until it is set.
            on_gpus = "nccl" in distributed.get_backend() and not torch.cuda.current_device()
            with torch.cuda.device(own_device().index) if on_gpus else nullcontext():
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
    return min(own_cores() + 1, _MOST_DEFAULT_THREADS)


def own_cores() -> int:
    """This rank's part of the cores that the process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return ceil(min(cores, _cpu_quota()) / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _cpu_quota() -> float:
    """The cores' worth of time that a container gets, under either version of cgroups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No limit is "max", or -1.
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return quota / period
    return inf


def _under_torchrun() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()
