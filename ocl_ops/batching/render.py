"""Turn compact samples and their geometry into one padded batch of arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ocl_ops.augment.draw import Colour
from ocl_ops.augment.geometry import Geometry
from ocl_ops.batching.budget import Padding
from ocl_ops.batching.canvas import Column, Painter, Staging, holding
from ocl_ops.batching.normalization import Normalization
from ocl_ops.fields.kinds import SPATIAL_ROLES, TEXT_DTYPES, Kinds
from ocl_ops.fields.types import Array, Sample, Size
from ocl_ops.ragged.stacking import pad_stack


class Renderer:
    """Renders batches; the slow steps release the GIL, so threads can share one.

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
        self._instance_fields = [name for name, kind in kinds.items() if kind.per_instance]
        self._locators = instance_locators(kinds)

    def __call__(
        self,
        samples: Sequence[Sample],
        geometries: Sequence[Geometry],
        own_geometries: Mapping[str, Sequence[Geometry]] | None = None,
        colours: Sequence[Colour] | None = None,
        staging: Staging = "none",
    ) -> dict[str, Any]:
        """Arrays with a leading axis of B, and lists for text; docs/streaming.md has the shapes.

        `own_geometries` replaces `geometries` for the fields that it names. `colours`
        are `image`'s. `staging` says what to leave for `batching.device` to finish.
        """
        placings = dict.fromkeys(self._kinds, geometries) | dict(own_geometries or {})
        values = {name: [sample.get(name) for sample in samples] for name in self._kinds}
        for name, kind in self._kinds.items():
            pairs = zip(values[name], placings[name], strict=True)
            if kind.role == "boxes" and not kind.detached:
                values[name] = [b if b is None else place.move_boxes(b) for b, place in pairs]
            elif kind.role == "keypoints":
                names = kind.point_names
                values[name] = [p if p is None else at.move_points(p, names) for p, at in pairs]
        counts, kept = zip(
            *(self._instances(sample, b, values, placings) for b, sample in enumerate(samples)),
            strict=True,
        )

        batch: dict[str, Any] = {}
        size, most = self._padding.canvas(_largest(geometries)), self._padding.rows(max(counts))
        for name in self._fields:
            kind = self._kinds[name]
            rows = most if kind.per_instance else None
            own_kept = kept if kind.per_instance else [None] * len(samples)
            column = Column(kind, values[name], placings[name], own_kept)
            if kind.role in SPATIAL_ROLES:
                follows = column.geometries is geometries
                batch[name] = self._painters[name](
                    column,
                    size if follows else self._padding.round_up(_largest(column.geometries)),
                    counts if self._packs(name) else rows,
                    colours if colours and name == "image" else [()] * len(samples),
                    staging,
                )
            else:
                batch[name] = _padded(column, rows)
            if name in self._optional:
                batch[f"{name}_present"] = np.array([name in sample for sample in samples])

        batch["image_size"] = sizes = np.array([each.size for each in geometries], np.int64)
        if self._pixel_mask:
            heights, widths = (_leading(sizes[:, axis], size[axis]) for axis in (0, 1))
            batch["pixel_mask"] = heights[:, :, None] & widths[:, None]
        if any(self._kinds[name].per_instance for name in self._fields):
            batch["instance_valid"] = _leading(counts, most)
        if any(map(self._packs, self._fields)):
            batch["instance_count"] = np.array(counts, np.int64)
        if "image" in batch and len(batch["image"].shape) == 5:
            lengths = [len(sample.get("image", ())) for sample in samples]
            batch["frame_valid"] = _leading(lengths, max(lengths))
        return batch

    def _packs(self, name: str) -> bool:
        kind = self._kinds[name]
        return self._padding.packed and kind.per_instance and kind.role == "masks"

    def _instances(
        self,
        sample: Sample,
        index: int,
        moved: Mapping[str, Sequence[Any]],
        placings: Mapping[str, Sequence[Geometry]],
    ) -> tuple[int, Array | None]:
        """How many objects the sample's crop leaves and, unless that is all of them, which."""
        count = next((len(sample[n]) for n in self._instance_fields if n in sample), 0)
        name = next((name for name in self._locators if name in sample), None)
        if name is None or not placings[name][index].hides_pixels:
            return count, None
        before, after = sample[name], moved[name][index]
        if self._kinds[name].role == "masks":
            before = before.bounds()
            after = placings[name][index].move_boxes(before)
        shows = _has_area(after)
        if shows.all():
            return count, None
        kept = np.flatnonzero(shows | ~_has_area(before))  # What had no area was not cut away.
        return len(kept), kept


def instance_locators(kinds: Kinds) -> list[str]:
    """The fields that can tell whether a crop cuts an object away, best first."""
    names = [
        name
        for name, kind in kinds.items()
        if kind.per_instance and not kind.detached
        if (kind.role, kind.ndim) in (("boxes", 2), ("masks", 4))
    ]
    return sorted(names, key=lambda name: (kinds[name].role != "boxes", name != "instance_bbox"))


def _has_area(boxes: Array) -> Array:
    positive: Array = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return positive


def _largest(geometries: Sequence[Geometry]) -> Size:
    heights, widths = zip(*(geometry.size for geometry in geometries), strict=True)
    return max(heights), max(widths)


def _leading(counts: Sequence[int] | Array, length: int) -> Array:
    """(B,length) bool, true in each row's first `count` places."""
    return np.arange(length) < np.array(counts)[:, None]


def _padded(column: Column, rows: int | None) -> Any:
    """Boxes and plain values, without the rows of objects that were cut away."""
    kind, pairs = column.kind, zip(column.values, column.kept, strict=True)
    if kind.dtype in TEXT_DTYPES:
        if not kind.ndim:
            return list(column.values)
        return [v and (list(v) if kept is None else [v[k] for k in kept]) for v, kept in pairs]
    least = [0] * kind.ndim
    if kind.role in ("boxes", "keypoints"):
        least[-2:] = (0, 4) if kind.role == "boxes" else (len(kind.point_names), 3)
    absent = np.full(least if rows is None else [rows, *least[1:]], kind.fill, holding(kind))
    values = [absent if v is None else v if kept is None else v[kept] for v, kept in pairs]
    return pad_stack([absent, *values], kind.fill)[1:]
