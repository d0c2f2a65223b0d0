"""Turn compact samples and their geometry into one padded batch of arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.arrays import Sample
from ocl_ops.augment.draw import Colour
from ocl_ops.augment.geometry import Geometry
from ocl_ops.fields.kinds import SPATIAL_ROLES, Kinds
from ocl_ops.render.canvas import Painter, Staging, Task
from ocl_ops.render.column import Column, padded
from ocl_ops.render.normalization import Normalization
from ocl_ops.render.objects import leading, objects_left
from ocl_ops.render.placement import Placement
from ocl_ops.sampling.budget import Padding


class PendingBatch(NamedTuple):
    """A batch whose pixels are drawn by `tasks`, in any order and in any threads."""

    batch: dict[str, Any]
    tasks: Sequence[Task]

    def finish(self) -> dict[str, Any]:
        for task in self.tasks:
            task()
        return self.batch


class Renderer:
    """Lays batches out. Threads can share one.

    Args:
        kinds: Of every field that the samples hold.
        fields: Those to put in the batch.
        optional: Those that some samples lack. Each gets a (B,) bool `<name>_present`.
    """

    def __init__(
        self,
        kinds: Kinds,
        fields: Sequence[str],
        *,
        optional: Collection[str] = (),
        normalize: Normalization | None = None,
        padding: Padding | None = None,
        pixel_mask: bool = False,
    ) -> None:
        self._kinds, self._fields, self._optional = kinds, fields, optional
        self._padding, self._pixel_mask = padding or Padding(), pixel_mask
        self._painters = {name: Painter(normalize) for name in fields}

    def __call__(
        self,
        samples: Sequence[Sample],
        geometries: Sequence[Geometry],
        own_geometries: Mapping[str, Sequence[Geometry]] | None = None,
        colours: Sequence[Colour] | None = None,
        staging: Staging = "none",
    ) -> PendingBatch:
        """Arrays with a leading axis of B, and lists for text; docs/streaming.md has the shapes.

        `own_geometries` replaces `geometries` for the fields that it names. `colours`
        are `image`'s. `staging` says what to leave for `batching.device` to finish.
        """
        shared, padding = Placement(geometries), self._padding
        placements = dict.fromkeys(self._kinds, shared)
        placements |= {name: Placement(own) for name, own in (own_geometries or {}).items()}
        objects = objects_left(samples, self._kinds, placements)
        size, most = padding.canvas(shared.largest), padding.rows(int(objects.counts.max()))
        valid = leading(objects.counts, most)

        batch: dict[str, Any] = {}
        tasks: list[Task] = []
        for name in self._fields:
            kind, placement = self._kinds[name], placements[name]
            values = [sample.get(name) for sample in samples]
            column = Column(kind, values, placement, objects if kind.per_instance else None)
            if kind.role in SPATIAL_ROLES:
                batch[name], drawing = self._painters[name](
                    column,
                    size if placement is shared else padding.round_up(placement.largest),
                    None if self._packs(name) else most,
                    colours if colours and name == "image" else [()] * len(samples),
                    staging,
                )
                tasks += drawing
            else:
                batch[name] = padded(column, valid)
            if name in self._optional:
                batch[f"{name}_present"] = np.array([name in sample for sample in samples])

        batch["image_size"] = sizes = np.array(shared.sizes, np.int64)
        if self._pixel_mask:
            heights, widths = (leading(sizes[:, axis], size[axis]) for axis in (0, 1))
            batch["pixel_mask"] = heights[:, :, None] & widths[:, None]
        if any(self._kinds[name].per_instance for name in self._fields):
            batch["instance_valid"] = valid
        if any(map(self._packs, self._fields)):
            batch["instance_count"] = objects.counts
        if "image" in batch and len(batch["image"].shape) == 5:
            lengths = [len(sample.get("image", ())) for sample in samples]
            batch["frame_valid"] = leading(lengths, max(lengths))
        return PendingBatch(batch, tasks)

    def _packs(self, name: str) -> bool:
        kind = self._kinds[name]
        return self._padding.packed and kind.per_instance and kind.role == "masks"
