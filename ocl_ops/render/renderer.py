"""Turn views and the compact samples that they show into one padded batch of arrays."""

from collections.abc import Collection, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.arrays import Array, Sample, Size
from ocl_ops.augment.view import View
from ocl_ops.errors import SettingError
from ocl_ops.fields import ImageKind, Masks
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.limits import MAX_PIXELS
from ocl_ops.ragged.stacking import pad_stack
from ocl_ops.render.buffers import Buffers
from ocl_ops.render.collator import BatchCollator, Staging, Task
from ocl_ops.render.composer import Composer, Samples
from ocl_ops.render.normalization import Normalization
from ocl_ops.render.objects import count_objects
from ocl_ops.sampling.budget import Padding

_MOST_PADDING = 4  # Times its pixels, for a batch of more than MAX_PIXELS.


class PendingBatch(NamedTuple):
    """A batch whose pixels are filled in by `tasks`, in any order and in any threads."""

    batch: dict[str, Any]
    tasks: Sequence[Task]

    def finish(self) -> dict[str, Any]:
        _run_all(self.tasks)
        return self.batch


class Renderer:
    """Lays batches out. Threads can share one.

    Args:
        kinds: Of every field that the samples hold.
        fields: Those to put in the batch.
        composer: By default, one that moves every field with the view.
        optional: Those that some samples lack. Each gets a (B,) bool `<name>_present`.
        masks: "index" for one map of object numbers; otherwise `padding` says.
        frame_index: Whether to add the numbers of the frames that clips show.
    """

    def __init__(
        self,
        kinds: Kinds,
        fields: Sequence[str],
        *,
        composer: Composer | None = None,
        optional: Collection[str] = (),
        normalize: Normalization | None = None,
        padding: Padding | None = None,
        masks: str = "",
        pixel_mask: bool = False,
        frame_index: bool = False,
    ) -> None:
        self._kinds, self._fields, self._optional = kinds, fields, optional
        self.composer = composer or Composer(kinds)
        self._padding, self._pixel_mask = padding or Padding(), pixel_mask
        self._masks = masks or ("packed" if self._padding.packed else "padded")
        self._frame_index = frame_index
        self._levels = {
            name: normalize.levels_for(kind)
            for name, kind in kinds.items()
            if normalize and name in fields and isinstance(kind, ImageKind)
        }
        self._per_instance = {name: kind for name, kind in kinds.items() if kind.per_instance}
        self._buffers: dict[tuple[str, str], Buffers] = {}

    def __call__(
        self, views: Sequence[View], samples: Samples, staging: Staging = "none"
    ) -> PendingBatch:
        """Arrays with a leading axis of B, and lists for text; docs/streaming.md has the shapes.

        `staging` says what to leave for `render.device` to finish.
        """
        tasks: list[tuple[int, Task]] = []
        if not views[0].groups:
            batch = self._lay_out("", views, samples, staging, tasks)
            return PendingBatch(batch, [task for _, task in tasks])
        batch = {}
        for name in views[0].groups:
            by_number = zip(*(view.groups[name] for view in views if view.groups), strict=True)
            rows = [view for same_number in by_number for view in same_number]
            batch[name] = self._lay_out(name, rows, samples, staging, tasks)
        batch[KEY] = [samples[view.sources[0]][KEY] for view in views]
        # One thread takes all views of a sample, so that it is decoded once.
        by_sample: list[list[Task]] = [[] for _ in views]
        for row, task in tasks:
            by_sample[row % len(views)].append(task)
        return PendingBatch(batch, [partial(_run_all, own) for own in by_sample])

    def _lay_out(
        self,
        group: str,
        views: Sequence[View],
        samples: Samples,
        staging: Staging,
        tasks: list[tuple[int, Task]],
    ) -> dict[str, Any]:
        padding, sizes = self._padding, [view.size for view in views]
        size = padding.canvas(_largest(sizes))
        if len(views) * prod(size) > MAX_PIXELS:
            _check_padding(views, samples, size)
        rows = [self.composer(view, samples) for view in views]
        keys = [row.get(KEY, "") for row in rows]
        counts = [count_objects(row, self._per_instance) for row in rows]
        objects = padding.rows(max(counts))

        batch: dict[str, Any] = {}
        for name in self._fields:
            kind, canvas = self._kinds[name], size
            if name in self.composer.own_frames:
                own_sizes = [row[f"{name}_size"] for row in rows]
                batch[f"{name}_size"] = np.array(own_sizes, np.int64)
                canvas = padding.round_up(_largest(own_sizes))
            buffers = self._buffers.get((group, name))
            buffers = buffers or self._buffers.setdefault((group, name), Buffers())
            collator = BatchCollator(
                canvas, objects, keys, counts, self._masks, self._levels.get(name), staging, buffers
            )
            batch[name] = kind.collate([row.get(name) for row in rows], collator)
            tasks += collator.tasks
            collator.tasks = []  # They refer to it, and a cycle would keep the batch's memory.
            if name in self._optional:
                batch[f"{name}_present"] = np.array([name in row for row in rows])
            if kind.per_instance:
                batch.setdefault("instance_valid", None)
                if self._masks == "packed" and isinstance(kind, Masks):
                    batch["instance_count"] = np.array(counts, np.int64)
        if "instance_valid" in batch:
            batch["instance_valid"] = _leading(counts, objects)
        return batch | self._extents(views, rows, size)

    def _extents(self, views: Sequence[View], rows: Sequence[Sample], size: Size) -> dict[str, Any]:
        """The fields that tell pixels and frames from padding."""
        sizes = np.array([view.size for view in views], np.int64)
        fields: dict[str, Array] = {"image_size": sizes}
        if self._pixel_mask:
            heights, widths = (_leading(sizes[:, axis], size[axis]) for axis in (0, 1))
            fields["pixel_mask"] = heights[:, :, None] & widths[:, None]
        if "image" in self._fields and self._kinds["image"].ndim == 4:
            lengths = [len(row.get("image", ())) for row in rows]
            fields["frame_valid"] = _leading(lengths, max(lengths))
        if self._frame_index and "frame_index" not in self._fields:
            fields["frame_index"] = pad_stack([np.array(view.stored_frames) for view in views], -1)
        return fields


def _check_padding(views: Sequence[View], samples: Samples, size: Size) -> None:
    """Refuse a huge batch that one sample's odd shape is the cause of."""
    areas = [prod(view.size) for view in views]
    if max(areas) > MAX_PIXELS or len(views) * prod(size) > _MOST_PADDING * sum(areas):
        view = max(views, key=lambda view: max(view.size))
        raise SettingError(
            f"Sample {samples[view.sources[0]].get(KEY)!r} comes to {view.size} as (height, "
            f"width), so its batch would be {len(views)} x {size[0]:,} x {size[1]:,} pixels. Give "
            "Resize a max_size, or the Stream max_pixels, or drop the sample."
        )


def _largest(sizes: Sequence[Size]) -> Size:
    heights, widths = zip(*sizes, strict=True)
    return max(heights), max(widths)


def _leading(counts: Sequence[int] | Array, length: int) -> Array:
    """(B,length) bool, true in each row's first `count` places."""
    return np.arange(length) < np.asarray(counts)[:, None]


def _run_all(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()
