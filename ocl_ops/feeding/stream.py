"""An epoch of padded batches from a store, rendered ahead in threads."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from ocl_ops.augment.geometry import Geometry
from ocl_ops.augment.transforms import Augmentation, draw_geometry
from ocl_ops.batching.normalization import Normalization
from ocl_ops.batching.plan import group_by_shape
from ocl_ops.batching.render import Renderer, instance_locators
from ocl_ops.engine.files import PathLike
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.feeding.windows import WINDOW_BYTES, Piece, plan_windows
from ocl_ops.fields.arrow import Rows
from ocl_ops.fields.kinds import KEY, SPATIAL_ROLES
from ocl_ops.ops.base import names_of
from ocl_ops.store.manifest import Store

Batch = dict[str, Any]
Placed = tuple[Rows, int, Geometry]

# Each thread holds a batch, and beyond this many the GIL leaves little to gain.
_MOST_DEFAULT_THREADS = 16


class Stream:
    """Padded batches of torch tensors. Each loop over it is an epoch, with every sample once.

    Args:
        source: A store. It is read in this process, so no cluster is needed.
        batch_size: Samples in a batch; one batch an epoch may have fewer.
        augment: Steps from `ocl_ops.augment`, drawn anew for each sample and epoch.
        field_augment: Field -> the steps to take for it instead, from the field's own size.
        normalize: (mean, std), such as `ocl_ops.IMAGENET`, for float32 images; None for uint8.
        fields: The fields to put in a batch; by default, all.
        shuffle: If False, every epoch has the same order: by window, then largest first.
        seed: With the epoch's number, fixes the order and the augmentations.
        pad_to_multiple: Rounds a batch's height and width up.
        device: Where to move the tensors.
        threads: By default, one more than the cores that the process may use, up to 16.
        window_bytes: About the most compact data to sort at once. Two windows are in memory.
    """

    def __init__(
        self,
        source: PathLike | Store,
        *,
        batch_size: int,
        augment: Augmentation | Iterable[Augmentation] | None = None,
        field_augment: Mapping[str, Iterable[Augmentation]] | None = None,
        normalize: Any = None,
        fields: str | Iterable[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        pad_to_multiple: int = 1,
        device: str | torch.device | None = None,
        threads: int | None = None,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        self.store = Store.open(source)
        self._batch_size = whole_number("batch_size", batch_size)
        self._augment = _augmentations(augment)
        self._shuffle, self._seed = shuffle, whole_number("seed", seed, minimum=0)
        try:
            self._device = None if device is None else torch.device(device)
        except RuntimeError as error:
            raise SettingError(f"device={device!r} is not one of torch's. Try 'cuda'.") from error
        self._threads = None if threads is None else whole_number("threads", threads)
        self._window_bytes = whole_number("window_bytes", window_bytes)
        self._epoch = 0

        wanted = _wanted_fields(self.store, fields)
        self._sizing = _sizing_field(self.store, wanted)
        columns = [*wanted, self._sizing, *_locating_fields(self.store, wanted)]
        self._kinds = {name: self.store.kinds[name] for name in columns}
        self._field_augment = _field_steps(self.store, wanted, self._augment, field_augment or {})
        self._renderer = Renderer(
            self._kinds,
            wanted,
            optional={name for name in wanted if self.store.counts[name] < len(self.store)},
            normalize=None if normalize is None else Normalization.of(normalize),
            pad_to_multiple=whole_number("pad_to_multiple", pad_to_multiple),
        )

    @property
    def class_names(self) -> dict[int, str]:
        return self.store.class_names

    def __len__(self) -> int:
        """Batches in an epoch."""
        return -(-len(self.store) // self._batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Without this, loops count up from 0."""
        self._epoch = whole_number("epoch", epoch, minimum=0)

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def _batches(self, epoch: int) -> Iterator[Batch]:
        threads = self._threads or min(_usable_cores() + 1, _MOST_DEFAULT_THREADS)
        pool = ThreadPoolExecutor(threads, thread_name_prefix="ocl-ops-stream")
        try:
            jobs = (pool.submit(self._render, group, epoch) for group in self._groups(epoch, pool))
            ahead = deque(islice(jobs, threads + 1))
            while ahead:
                ahead.extend(islice(jobs, 1))
                yield self._to_device(ahead.popleft().result())
        finally:
            pool.shutdown(cancel_futures=True)

    def _groups(self, epoch: int, pool: ThreadPoolExecutor) -> Iterator[list[Placed]]:
        """The samples of each batch. The next window loads during this one's last batches."""
        rng = np.random.default_rng([self._seed, epoch]) if self._shuffle else None
        windows = plan_windows(self.store, self._batch_size, self._window_bytes, rng)

        def begin(pieces: list[Piece]) -> list[Future[list[Placed]]]:
            return [pool.submit(self._load, piece, epoch) for piece in pieces]

        loading = begin(windows[0])
        for following in (*windows[1:], []):
            groups = self._plan([placed for job in loading for placed in job.result()], rng)
            loading = []
            while groups:
                # A few pieces after each batch, so that the batches keep coming meanwhile.
                due = len(following) - 2 * (len(groups) - 1)
                loading += begin(following[len(loading) : max(due, 0)])
                yield groups.popleft()

    def _load(self, piece: Piece, epoch: int) -> list[Placed]:
        table = self.store.read_row_group(piece.file, piece.group, list(self._kinds))
        rows = Rows(table)
        read_key, read_frame = rows.columns[KEY], rows.columns[self._sizing]
        placed = []
        for row in range(piece.start, piece.stop):
            geometry = self._draw(self._augment, read_frame(row), read_key(row), epoch)
            placed.append((rows, row, geometry))
        return placed

    def _plan(self, window: list[Placed], rng: np.random.Generator | None) -> deque[list[Placed]]:
        if rng:
            window = [window[index] for index in rng.permutation(len(window))]
        sizes = np.array([geometry.size for _, _, geometry in window])
        batches = group_by_shape(sizes, self._batch_size, None)
        if rng:
            batches = [batches[index] for index in rng.permutation(len(batches))]
        else:
            batches.sort(key=lambda batch: -len(batch) * sizes[batch].max(axis=0).prod())
        return deque([window[index] for index in batch] for batch in batches)

    def _draw(self, steps: Sequence[Augmentation], frame: Any, key: str, epoch: int) -> Geometry:
        try:
            return draw_geometry(steps, frame.shape[-3:-1], f"{self._seed}/{epoch}/{key}")
        except SettingError as error:
            raise SettingError(f"Sample {key!r}: {error}") from None

    def _render(self, group: list[Placed], epoch: int) -> Batch:
        samples = [rows[row] for rows, row, _ in group]
        own_geometries = {}
        for name, steps in self._field_augment.items():
            framing = name if self.store.kinds[name].role in SPATIAL_ROLES else self._sizing
            own_geometries[name] = [
                self._draw(steps, each.get(framing, each[self._sizing]), each[KEY], epoch)
                for each in samples
            ]
        arrays = self._renderer(samples, [geometry for _, _, geometry in group], own_geometries)
        return {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in arrays.items()
        }

    def _to_device(self, batch: Batch) -> Batch:
        if self._device is None:
            return batch
        return {
            name: value.to(self._device) if isinstance(value, torch.Tensor) else value
            for name, value in batch.items()
        }


def _augmentations(given: Any) -> Sequence[Augmentation]:
    steps = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for step in steps:
        if not isinstance(step, Augmentation):
            raise SettingError(
                f"augment takes steps from ocl_ops.augment, not {step!r}. Run other operators "
                "with ocl_ops.apply, before writing the store."
            )
    return steps


def _wanted_fields(store: Store, fields: str | Iterable[str] | None) -> list[str]:
    # The renderer makes these two for every batch, from the geometry.
    names = names_of(store.kinds if fields is None else fields)
    wanted = [n for n in dict.fromkeys([KEY, *names]) if n not in ("image_size", "instance_valid")]
    for name in wanted:
        if name not in store.kinds:
            raise SettingError(f"{store.path} has no field {name!r}. It has {list(store.kinds)}.")
    return wanted


def _field_steps(
    store: Store, wanted: list[str], augment: Sequence[Augmentation], given: Mapping[str, Any]
) -> dict[str, Sequence[Augmentation]]:
    """The steps of each field that does not simply follow the image."""
    steps = {name: _augmentations(own) for name, own in given.items()}
    for name in _wanted_fields(store, steps)[1:]:
        kind = store.kinds[name]
        movable = kind.role in SPATIAL_ROLES or (kind.role == "boxes" and not kind.detached)
        if name == "image" or (steps[name] and not movable):
            raise SettingError(f"field_augment cannot move {name!r}. Leave it out, or give it [].")
    for name in wanted:
        if store.kinds[name].detached and name not in steps:
            if augment:
                raise SettingError(
                    f"{name!r} is not in the image's frame, so `augment` cannot move the two "
                    f"together. Leave it out of `fields`, or pass field_augment={{{name!r}: []}}."
                )
            steps[name] = []
    return steps


def _sizing_field(store: Store, wanted: list[str]) -> str:
    frames = [name for name, kind in store.kinds.items() if kind.role in SPATIAL_ROLES]
    whole = [
        name
        for name in frames
        if store.counts[name] == len(store) and not store.kinds[name].detached
    ]
    if not whole:
        raise SettingError(
            f"{store.path} has no image or mask that every sample has, so it cannot be batched by "
            "size. Keep the image, or read it with ocl_ops.samples."
        )
    # Any of them gives the size, and masks are far less to read than images.
    return min(whole, key=lambda name: (name not in wanted, store.kinds[name].role == "image"))


def _locating_fields(store: Store, wanted: list[str]) -> list[str]:
    """What must be read to know which objects a crop cuts away."""
    if not any(store.kinds[name].per_instance for name in wanted):
        return []
    locators = instance_locators(store.kinds)
    return locators[:1] if locators and store.counts[locators[0]] == len(store) else locators


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
