"""Turn compact samples and their geometry into one padded batch of arrays."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.augment.geometry import Geometry
from ocl_ops.batching.buffers import Buffers
from ocl_ops.batching.normalization import Normalization
from ocl_ops.batching.pixels import draw_image
from ocl_ops.fields.image import EncodedImage
from ocl_ops.fields.kinds import SPATIAL_ROLES, TEXT_DTYPES, Kind, Kinds
from ocl_ops.fields.run_kernels import paint
from ocl_ops.fields.runs import as_bits
from ocl_ops.fields.types import Array, Sample
from ocl_ops.fields.video import EncodedVideo
from ocl_ops.ragged.stacking import pad_stack


class _Column(NamedTuple):
    """One field of a batch. `kept` numbers the rows that each crop leaves, or is None for all."""

    kind: Kind
    values: Sequence[Any]
    geometries: Sequence[Geometry]
    kept: Sequence[Array | None]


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
        pad_to_multiple: int = 1,
    ) -> None:
        self._kinds, self._fields, self._optional = kinds, fields, optional
        self._multiple, self._buffers = pad_to_multiple, Buffers()
        self._instance_fields = [name for name, kind in kinds.items() if kind.per_instance]
        self._locators = instance_locators(kinds)
        self._image_dtype = np.dtype(np.float32 if normalize else np.uint8)
        self._levels = np.array([[1, 1, 1], [0, 0, 0]], np.float32)
        if normalize:
            mean, std = np.array(normalize)
            self._levels[:] = 1 / (255 * std), -mean / std

    def __call__(
        self,
        samples: Sequence[Sample],
        geometries: Sequence[Geometry],
        own_geometries: Mapping[str, Sequence[Geometry]] | None = None,
    ) -> dict[str, Any]:
        """Arrays with a leading axis of B, and lists for text; docs/streaming.md has the shapes.

        `own_geometries` replaces `geometries` for the fields that it names.
        """
        placings = dict.fromkeys(self._kinds, geometries) | dict(own_geometries or {})
        values = {name: [sample.get(name) for sample in samples] for name in self._kinds}
        for name, kind in self._kinds.items():
            if kind.role == "boxes" and not kind.detached:
                pairs = zip(values[name], placings[name], strict=True)
                values[name] = [b if b is None else place.move_boxes(b) for b, place in pairs]
        counts, kept = zip(
            *(self._instances(sample, b, values, placings) for b, sample in enumerate(samples)),
            strict=True,
        )

        batch: dict[str, Any] = {}
        for name in self._fields:
            kind = self._kinds[name]
            rows = max(counts) if kind.per_instance else None
            own_kept = kept if kind.per_instance else [None] * len(samples)
            column = _Column(kind, values[name], placings[name], own_kept)
            render = self._spatial if kind.role in SPATIAL_ROLES else _padded
            batch[name] = render(column, rows)
            if name in self._optional:
                batch[f"{name}_present"] = np.array([name in sample for sample in samples])
        batch["image_size"] = np.array([geometry.size for geometry in geometries], np.int64)
        if any(self._kinds[name].per_instance for name in self._fields):
            batch["instance_valid"] = _leading(counts)
        if "image" in batch and batch["image"].ndim == 5:
            batch["frame_valid"] = _leading([len(sample.get("image", ())) for sample in samples])
        return batch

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

    def _spatial(self, column: _Column, rows: int | None) -> Array:
        """(B,...,3,H,W) for images, (B,...,C,H,W) for dense maps and (B,...,H,W) for runs."""
        kind = column.kind
        present = [value.shape for value in column.values if value is not None]
        largest = [max(lengths) for lengths in zip((0,) * kind.ndim, *present, strict=True)]
        leading = largest[:-3] if rows is None else [rows, *largest[1:-3]]
        channels = {"image": [3], "dense": largest[-1:]}.get(kind.role, [])
        sides = zip(*(geometry.size for geometry in column.geometries), strict=True)
        size = [-(-max(lengths) // self._multiple) * self._multiple for lengths in sides]
        dtype = self._image_dtype if kind.role == "image" else _holding(kind)
        batch = self._buffers.empty((len(column.values), *leading, *channels, *size), dtype)

        draw = {"image": self._draw_frames, "dense": _draw_dense}.get(kind.role, _draw_runs)
        for canvas, value, geometry, kept in zip(batch, *column[1:], strict=True):
            if not isinstance(value, EncodedImage):
                canvas.fill(kind.fill)  # Sample by sample, so that drawing finds it in the cache.
            if value is not None:
                draw(canvas, value, geometry, kept, kind.fill)
        return batch

    def _draw_frames(
        self, canvas: Array, value: Any, geometry: Geometry, kept: Array | None, _fill: int
    ) -> None:
        if isinstance(value, EncodedImage):
            draw_image(canvas, value.decode(), geometry, self._levels)
            return
        if isinstance(value, EncodedVideo):
            for position, pixels in (value if kept is None else value[kept]).decode():
                draw_image(canvas[position], pixels, geometry, self._levels)
            return
        frames = np.ascontiguousarray(value if kept is None else value[kept])
        for frame in np.ndindex(frames.shape[:-3]):
            draw_image(canvas[frame], frames[frame], geometry, self._levels)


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


def _leading(counts: Sequence[int]) -> Array:
    """(B, the largest count) bool, true in each row's first `count` places."""
    return np.arange(max(counts)) < np.array(counts)[:, None]


def _draw_runs(canvas: Array, runs: Any, geometry: Geometry, kept: Array | None, fill: int) -> None:
    geometry.check_source(runs.shape)
    values = as_bits(runs.values.astype(canvas.dtype, copy=False))
    background = as_bits(np.array([fill], canvas.dtype))[0]
    count, leading = prod(canvas.shape[:-2]), runs.shape[:-3]
    targets = np.arange(count)
    if kept is not None or len(leading) > 1:
        places = targets.reshape(canvas.shape[:-2])
        rows = np.arange(leading[0]) if kept is None else kept
        targets = np.full(leading, -1)
        targets[rows] = places[tuple(map(slice, (len(rows), *leading[1:])))]
    planes = as_bits(canvas).reshape(count, *canvas.shape[-2:])
    paint(planes, targets.ravel(), runs.lengths, values, background, *geometry.pixel_edges())


def _draw_dense(
    canvas: Array, value: Any, geometry: Geometry, kept: Array | None, _fill: int
) -> None:
    (top, rows), (left, columns) = map(_sources, geometry.pixel_edges())
    moved = np.moveaxis(
        (value if kept is None else value[kept]).take(rows, -3).take(columns, -2), -1, -3
    )
    canvas[..., top:, left:][tuple(map(slice, moved.shape))] = moved


def _sources(edges: Array) -> tuple[int, Array]:
    """The first output pixel that shows the source, and the source pixel of each from there."""
    pixels = np.repeat(np.arange(len(edges) - 1), np.abs(np.diff(edges)))
    return int(edges.min()), pixels if edges[0] <= edges[-1] else pixels[::-1]


def _padded(column: _Column, rows: int | None) -> Any:
    """Boxes and plain values, without the rows of objects that were cut away."""
    kind, pairs = column.kind, zip(column.values, column.kept, strict=True)
    if kind.dtype in TEXT_DTYPES:
        if not kind.ndim:
            return list(column.values)
        return [v and (list(v) if kept is None else [v[k] for k in kept]) for v, kept in pairs]
    least = [0, 4] if kind.role == "boxes" else [0] * kind.ndim
    absent = np.full(least if rows is None else [rows, *least[1:]], kind.fill, _holding(kind))
    values = [absent if v is None else v if kept is None else v[kept] for v, kept in pairs]
    return pad_stack([absent, *values], kind.fill)[1:]


def _holding(kind: Kind) -> np.dtype[Any]:
    """The field's dtype, widened if its padding value does not fit."""
    dtype = np.dtype(kind.dtype)
    return np.promote_types(dtype, np.min_scalar_type(kind.fill)) if kind.fill else dtype
