"""Share a Dataset out among actors, in a way that cannot starve its other steps."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import pyarrow as pa
import ray
import torch
from ray.data import ActorPoolStrategy, Dataset

from ocl_ops.engine.execution import keeps_crashing, trail
from ocl_ops.engine.plans import MOST_ACTOR_RETRIES
from ocl_ops.engine.resources import check_resources
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.inference.loading import Factory
from ocl_ops.inference.predictor import Predictor
from ocl_ops.inference.settings import PredictSettings

# A task's images are sorted into batches together, and are redone if its actor dies.
_CPU_TASK_BYTES, _GPU_TASK_BYTES, _MOST_TASK_ROWS = 16 << 20, 64 << 20, 1024
_ROWS_IF_UNKNOWN = 128
# Torch gains little from more threads on one small batch, but each actor holds a model.
_MOST_CPU_THREADS, _MOST_RENDER_THREADS = 4, 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_KEPT_BYTES = 256 << 20


@dataclass(frozen=True)
class Pool:
    """`size` actors, each with this share of a GPU and this many cores to itself."""

    size: int
    gpus: float
    threads: int

    @classmethod
    def for_cluster(
        cls, actors: int | None, gpus: float | None, images: int | None, taken: float
    ) -> "Pool":
        """`taken` is the number of GPUs that earlier steps of the Dataset will hold."""
        resources = ray.cluster_resources()
        cpus, all_gpus = max(int(resources.get("CPU", 1)), 1), resources.get("GPU", 0)
        gpus = min(all_gpus, 1) if gpus is None else gpus
        if not 0 <= gpus <= 1:
            raise SettingError(f"gpus_per_actor must be from 0 to 1, not {gpus!r}.")
        node_cpus = int(max(1, *_cpus_by_node().values()))
        if gpus:
            per_gpu = int(1 / gpus)  # No actor can use what is left of two GPUs.
            most = min(int((all_gpus - taken) / gpus), int(all_gpus) * per_gpu)
        else:
            cores_each = max(min(node_cpus // 4, _MOST_CPU_THREADS), 1)
            most = cpus // cores_each
        size = max(min(most, images or most), 1) if actors is None else actors
        check_resources(gpus=gpus, count=whole_number("actors", size), what="predict")
        if gpus and taken and size > most:
            raise SettingError(
                "Earlier steps of this Dataset hold the GPUs that predict needs. Write it to a "
                "store first, or give each step a share with actors= and gpus_per_actor=."
            )
        return cls(size, gpus, max(min(cpus // size, node_cpus), 1))

    def rows_per_task(self, images: int | None, size: int | None) -> int:
        """So that each actor gets as many tasks, of a source with this many bytes."""
        if not images or not size:
            return _ROWS_IF_UNKNOWN
        task_bytes = _GPU_TASK_BYTES if self.gpus else _CPU_TASK_BYTES
        rounds = ceil(max(size / task_bytes, images / _MOST_TASK_ROWS) / self.size)
        return ceil(images / (rounds * self.size))

    def run(
        self, ds: Dataset, rows: int, factory: Factory, settings: PredictSettings, known: Kinds
    ) -> Dataset:
        # An actor that reserves no CPU could land on a head node that is meant to do no work.
        idle = [node for node, cpus in _cpus_by_node().items() if not cpus and not self.gpus]
        selector = {"ray.io/node-id": f"!in({','.join(idle)})"} if idle else None
        ds = ds.repartition(target_num_rows_per_block=rows, strict=True)
        with warnings.catch_warnings():  # Ray 2.61 has no other way to bound the retries.
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            return ds.map_batches(
                Predict,
                fn_constructor_args=(factory, settings, known, self.threads),
                batch_format="pyarrow",
                batch_size=rows,
                # A second task in flight keeps a GPU fed, but could leave another actor idle.
                compute=ActorPoolStrategy(
                    size=self.size, max_tasks_in_flight_per_actor=2 if self.gpus else 1
                ),
                num_cpus=0,  # Actors that held the CPUs would wait for ever for the reading tasks.
                num_gpus=self.gpus,
                max_task_retries=MOST_ACTOR_RETRIES,
                label_selector=selector,
            )


def _cpus_by_node() -> dict[str, float]:
    nodes = ray.nodes()
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}


def _keep_freed_memory() -> None:
    """glibc unmaps each large tensor, and faulting its pages in again makes batching a loss."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)


class Predict:
    """The actor. Ray shows this name."""

    def __init__(
        self, factory: Factory, settings: PredictSettings, known: Kinds, threads: int
    ) -> None:
        self._factory, self._settings, self._known = factory, settings, known
        self._threads = threads
        self._predictor: Predictor | None = None

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        if not len(table):
            return
        task = f"predict from {table[KEY][0]}"
        working_on = trail(task)
        if self._predictor is None:  # An error in a constructor would show as a dead actor.
            working_on("the model's start-up, before any image")
            self._predictor = self._start()
        yield from self._predictor(table, self._known, working_on if keeps_crashing(task) else None)

    def _start(self) -> Predictor:
        if not (ray.get_gpu_ids() and torch.cuda.is_available()):
            _keep_freed_memory()
            torch.set_num_threads(self._threads)
            return Predictor(self._factory, self._settings, torch.device("cpu"))
        # With TF32's ten bits, a result would depend on the algorithm chosen for its batch.
        torch.backends.cudnn.allow_tf32 = False
        threads = min(self._threads, _MOST_RENDER_THREADS)
        return Predictor(self._factory, self._settings, torch.device("cuda"), threads)
