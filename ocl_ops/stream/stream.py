"""Epochs of padded batches, shared among ranks, that can stop and resume."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch

from ocl_ops.arrays import Array, Sample, Size
from ocl_ops.augment.step import Augmentation, Step, steps_in
from ocl_ops.errors import SettingError, import_extra, one_of, whole_number
from ocl_ops.fields.kinds import Kind, class_names_in, parse_kinds
from ocl_ops.io.folder import PathLike
from ocl_ops.render.collator import Staging
from ocl_ops.render.device import Batch, as_device, usable
from ocl_ops.render.normalization import Normalization
from ocl_ops.sampling.budget import Budget, Padding
from ocl_ops.sampling.sharding import Position, for_world, read_state, share_out, step_totals
from ocl_ops.store.store import Store
from ocl_ops.stream.ahead import Rendering, render_ahead
from ocl_ops.stream.assembly import Assembler
from ocl_ops.stream.ranks import Ranks, default_threads, own_device
from ocl_ops.stream.ray_train import TrainerDataset
from ocl_ops.stream.settings import Settings
from ocl_ops.stream.stored import StoredEpochs
from ocl_ops.stream.windows import WINDOW_BYTES

if TYPE_CHECKING:
    from ray.data import DataIterator, Dataset

    from ocl_ops.stream.live import LiveEpochs


class Stream(TrainerDataset):
    """Padded batches of torch tensors. Each loop over it is an epoch, with every sample once.

    Args:
        source: A store, which needs no cluster; a Ray Dataset; or a Ray Train shard of one.
        batch_size: The most samples in a batch.
        max_pixels: The most that count x frames x height x width may be, once padded.
        max_mask_pixels: The same for the batch's mask planes.
        augment: Steps from `ocl_ops.augment`, drawn anew for each sample and epoch.
        field_augment: Field -> the steps to take for it instead, from the field's own size.
        operators, kinds: As for `apply`, but run in every epoch, with new random draws.
        normalize: (mean, std), such as `ocl_ops.IMAGENET`, for float32 images; None for uint8.
        fields: The fields to put in a batch; by default, all.
        shuffle: If False, every epoch has the same order, which starts with the largest batch.
        seed: With the epoch's number, fixes the order and the augmentations.
        pad_to_multiple: Rounds a batch's height and width up.
        shapes: The only (height, width) pairs to pad to.
        masks: "packed" gives (all objects,H,W) and `instance_count`, in place of (B,K,H,W).
        pixel_mask: Adds (B,H,W) bool, false on padding.
        device, rank, world_size: By default, those that Ray Train or torch.distributed give.
        remainder: Where batches do not divide among ranks, "split" some, "drop" some, or let
            the steps be "uneven".
        decode_on: "threads" of this process; the "cluster"; or, for JPEGs, the "device".
        threads: By default, one more than this rank's share of the cores, up to 16.
        window_bytes: About the most compact data to sort at once. Two windows are in memory.
    """

    def __init__(
        self,
        source: "PathLike | Store | Dataset | DataIterator",
        *,
        batch_size: int | None = None,
        max_pixels: int | None = None,
        max_mask_pixels: int | None = None,
        augment: Step | Iterable[Step] | None = None,
        field_augment: Mapping[str, Iterable[Augmentation]] | None = None,
        operators: Callable[[Sample], Any] | Iterable[Callable[[Sample], Any]] | None = None,
        kinds: Mapping[str, Kind | str] | None = None,
        normalize: Any = None,
        fields: str | Iterable[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        pad_to_multiple: int = 1,
        shapes: Sequence[Size] | None = None,
        masks: str = "padded",
        pixel_mask: bool = False,
        device: str | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: str = "split",
        decode_on: str = "threads",
        threads: int | None = None,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        packed = one_of("masks", masks, "padded", "packed") == "packed"
        self._settings = Settings(
            Budget(
                batch_size,
                max_pixels,
                max_mask_pixels,
                Padding(pad_to_multiple, shapes or (), packed),
            ),
            steps_in(augment),
            {name: steps_in(own, only_moving=True) for name, own in (field_augment or {}).items()},
            [operators] if callable(operators) else list(operators or ()),
            parse_kinds(kinds),
            None if normalize is None else Normalization.of(normalize),
            None if fields is None else [fields] if isinstance(fields, str) else list(fields),
            bool(pixel_mask),
            bool(shuffle),
            whole_number("seed", seed, minimum=0),
            whole_number("window_bytes", window_bytes),
            one_of("remainder", remainder, "split", "drop", "uneven"),
        )
        self._device = None if device is None else as_device(device)
        self._ranks = Ranks.given(rank, world_size)
        self._decode_on = one_of("decode_on", decode_on, "threads", "cluster", "device")
        if decode_on == "device":
            import_extra("torchcodec.decoders", "gpu")
        self._threads = None if threads is None else whole_number("threads", threads)
        self._epochs = self._open(source)
        # The next loop starts at the first. The second is where the latest stopped, until then.
        self._next: Position = Position(0)
        self._latest: Position | None = None
        self._start = self._next  # Of the running loop.
        self._loaded = self._next  # Until a loop ends.
        self._loop: Callable[[], Any] = _no_loop

    @property
    def store(self) -> Store:
        return self.epochs.store

    @property
    def epochs(self) -> StoredEpochs:
        if not isinstance(self._epochs, StoredEpochs):
            raise AttributeError("This Stream reads a Dataset, not a store.")
        return self._epochs

    @property
    def class_names(self) -> dict[int, str]:
        stored = isinstance(self._epochs, StoredEpochs)
        return class_names_in(self.store.kinds if stored else self._epochs.kinds)  # type: ignore[union-attr]

    @property
    def normalize(self) -> Normalization | None:
        return self._settings.normalize

    @property
    def epoch(self) -> int:
        """That of the running loop or, between loops, of the next."""
        return self._current().epoch

    def __len__(self) -> int:
        """The batches that the running loop or, between loops, the next one gives on this rank."""
        if not isinstance(self._epochs, StoredEpochs):
            raise TypeError("A Stream of a Dataset has no length. Write a store to have one.")
        ranks = self._ranks or Ranks.found()
        position, shares = self._shares(self._epochs, self._current(), ranks)
        return len(shares[ranks.rank][position.step :])

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. That of a loaded state goes on where the state stopped."""
        epoch = whole_number("epoch", epoch, minimum=0)
        self._next = self._loaded if epoch == self._loaded.epoch else Position(epoch)
        if self._loop() is None:
            self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which batches were handed over. Any rank's serves them all."""
        position = asdict(self._latest or self._next)
        return position | {"source": self._epochs.identity(), "settings": self._settings.describe()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop give what was still to come, on however many ranks there are now."""
        self._next = self._loaded = read_state(state, self.state_dict())
        self._latest, self._loop = None, _no_loop

    def __iter__(self) -> Iterator[Batch]:
        ranks, start = self._ranks or Ranks.found(), self._next
        sharing = ranks.world_size, self._settings.remainder
        if isinstance(self._epochs, StoredEpochs):
            start, _ = self._shares(self._epochs, start, ranks)
        elif start.step and (
            self._epochs.is_shard or (start.world_size, start.remainder) != sharing
        ):
            raise SettingError(
                "Within an epoch, a Dataset resumes only on the same number of ranks, and a shard "
                "not at all. Write a store, or go on with set_epoch(stream.epoch + 1)."
            )
        self._start, self._next = (
            replace(start, world_size=sharing[0], remainder=sharing[1]),
            Position(start.epoch + 1),
        )
        self._latest = replace(self._start)
        loop = self._batches(self._latest, ranks)
        self._loop = weakref.ref(loop)
        return loop

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loop": _no_loop, "_latest": self._latest and replace(self._latest)}

    def _open(self, source: Any) -> "StoredEpochs | LiveEpochs":
        data = sys.modules.get("ray.data")
        if data and isinstance(source, data.Dataset | data.DataIterator):
            from ocl_ops.stream.live import LiveEpochs

            if self._decode_on == "cluster":
                raise SettingError(
                    "decode_on='cluster' needs a store. Make one with ocl_ops.write."
                )
            return LiveEpochs(source, self._settings)
        store = Store.open(source)
        complete = {name for name, count in store.counts.items() if count == len(store)}
        return StoredEpochs(store, Assembler(self._settings, store.kinds, complete, store.path))

    def _current(self) -> Position:
        return self._next if self._loop() is None else self._start

    def _shares(
        self, epochs: StoredEpochs, position: Position, ranks: Ranks
    ) -> tuple[Position, list[Array]]:
        edges, remainder = epochs.plan(position.epoch).edges, self._settings.remainder
        position = for_world(edges, position, ranks.world_size, remainder)
        return position, share_out(edges, position)

    def _batches(self, position: Position, ranks: Ranks) -> Generator[Batch]:
        device, threads = usable(self._device or own_device()), self._threads or default_threads()
        staging: Staging = "pixels" if device.type == "cuda" else "none"
        staging = "jpeg" if self._decode_on == "device" else staging

        pool = ThreadPoolExecutor(threads, thread_name_prefix="ocl-ops-stream")
        try:
            with closing(self._stretches(replace(position), ranks, staging, pool)) as stretches:
                for stretch in stretches:
                    for batch in render_ahead(stretch, device, pool, threads):
                        position.step += 1
                        yield batch
        finally:
            pool.shutdown(cancel_futures=True)
            if self._latest is position:
                self._loop = _no_loop
        if self._latest is position:
            self._latest, self._loaded = None, Position(0)

    def _stretches(
        self, start: Position, ranks: Ranks, staging: Staging, pool: ThreadPoolExecutor
    ) -> Generator[Iterable[Rendering]]:
        """The batches still to come, in stretches across which no work may run ahead."""
        epochs, epoch, taken, world = self._epochs, start.epoch, start.step, ranks.world_size
        if not isinstance(epochs, StoredEpochs):
            with closing(epochs.windows(epoch, ranks)) as windows:
                for jobs in windows:
                    yield (job.rendering(epoch, staging, world) for job in jobs[taken:])
                    taken = max(taken - len(jobs), 0)
            return
        _, shares = self._shares(epochs, start, ranks)
        own = shares[ranks.rank]
        errands = epochs.errands(epoch, own[taken:], step_totals(shares)[taken : len(own)])
        if self._decode_on == "cluster":
            from ocl_ops.stream.cluster import rendered_on_cluster

            with closing(rendered_on_cluster(epochs, epoch, errands, staging, world)) as renderings:
                yield renderings
        else:
            with closing(epochs.jobs(epoch, errands, pool)) as planned:
                yield (job.rendering(epoch, staging, world) for job in planned)


def _no_loop() -> None:
    return None
