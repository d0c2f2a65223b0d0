"""Turn compact samples and their geometry into one padded batch of arrays."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.augment.geometry import Geometry
from ocl_ops.batching.buffers import Buffers
from ocl_ops.batching.normalization import Normalization
from ocl_ops.batching.pixels import draw_image
from ocl_ops.fields.kinds import TEXT_DTYPES, Kind, Kinds
from ocl_ops.fields.run_kernels import paint_runs
from ocl_ops.fields.runs import as_bits
from ocl_ops.fields.types import Array, Sample, Size


class _Item(NamedTuple):
    """A sample's place in a batch. `kept` numbers the instances that its crop leaves."""

    sample: Sample
    geometry: Geometry
    kept: Array
    moved_boxes: dict[str, Array]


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
        self._box_fields = [name for name, kind in kinds.items() if kind.role == "boxes"]
        self._locators = instance_locators(kinds)
        self._image_dtype = np.float32 if normalize else np.uint8
        self._levels = np.array([[1, 1, 1], [0, 0, 0]], np.float32)
        if normalize:
            mean, std = np.array(normalize)
            self._levels[:] = 1 / (255 * std), -mean / std

    def __call__(self, samples: Sequence[Sample], geometries: Sequence[Geometry]) -> dict[str, Any]:
        """Arrays with a leading axis of B, and lists for text; docs/streaming.md has the shapes."""
        items = [self._item(*pair) for pair in zip(samples, geometries, strict=True)]
        sizes = np.array([geometry.size for geometry in geometries], np.int64)
        height, width = (-(-sizes.max(axis=0) // self._multiple) * self._multiple).tolist()
        counts = np.array([len(item.kept) for item in items])

        batch: dict[str, Any] = {}
        for name in self._fields:
            kind = self._kinds[name]
            rows = int(counts.max()) if kind.per_instance else None
            if kind.role == "image":
                batch[name] = self._images(items, name, (height, width))
            elif kind.role in ("masks", "label_map"):
                batch[name] = self._masks(items, name, kind, (height, width), rows)
            elif kind.role == "dense":
                batch[name] = self._dense_maps(items, name, kind, (height, width))
            else:
                batch[name] = _padded(_values(items, name, kind), kind, rows)
            if name in self._optional:
                batch[f"{name}_present"] = np.array([name in sample for sample in samples])
        batch["image_size"] = sizes
        if any(self._kinds[name].per_instance for name in self._fields):
            batch["instance_valid"] = np.arange(counts.max()) < counts[:, None]
        return batch

    def _item(self, sample: Sample, geometry: Geometry) -> _Item:
        moved = {n: geometry.move_boxes(sample[n]) for n in self._box_fields if n in sample}
        for name in self._locators:
            if name in sample:
                before = sample[name] if name in moved else sample[name].bounds()
                after = moved[name] if name in moved else geometry.move_boxes(before)
                shows = _has_area(after)
                if not shows.all():  # One that had no area to begin with was not cut away.
                    shows |= ~_has_area(before)
                return _Item(sample, geometry, shows.nonzero()[0], moved)
        count = next((len(sample[n]) for n in self._instance_fields if n in sample), 0)
        return _Item(sample, geometry, np.arange(count), moved)

    def _images(self, items: Sequence[_Item], name: str, size: Size) -> Array:
        batch = self._buffers.empty((len(items), 3, *size), self._image_dtype)
        for canvas, item in zip(batch, items, strict=True):
            if name in item.sample:
                draw_image(canvas, item.sample[name].decode(), item.geometry, self._levels)
            else:
                canvas.fill(0)
        return batch

    def _masks(
        self, items: Sequence[_Item], name: str, kind: Kind, size: Size, rows: int | None
    ) -> Array:
        """(B,K,H,W) for masks and (B,H,W) for a label map."""
        if kind.role == "label_map":
            rows = 1
        elif rows is None:
            rows = max(len(item.sample.get(name, ())) for item in items)
        dtype = _holding(kind)
        batch = self._buffers.empty((len(items), rows, *size), dtype)
        background = as_bits(np.array([kind.fill], dtype))[0]
        for canvas, item in zip(as_bits(batch), items, strict=True):
            canvas.fill(background)  # Sample by sample, so that painting finds it in the cache.
            runs = item.sample.get(name)
            if runs is None:
                continue
            if kind.per_instance and len(item.kept) < len(runs):
                targets = np.full(len(runs), -1)
                targets[item.kept] = np.arange(len(item.kept))
            else:
                targets = np.arange(rows)
            values = as_bits(runs.values.astype(dtype, copy=False))
            paint_runs(
                canvas, targets, runs.lengths, values, background, *item.geometry.pixel_edges()
            )
        return batch[:, 0] if kind.role == "label_map" else batch

    def _dense_maps(self, items: Sequence[_Item], name: str, kind: Kind, size: Size) -> Array:
        """(B,C,H,W), sampled like masks."""
        channels = max(
            (item.sample[name].shape[2] for item in items if name in item.sample), default=0
        )
        batch = self._buffers.empty((len(items), channels, *size), _holding(kind))
        batch.fill(kind.fill)
        for canvas, item in zip(batch, items, strict=True):
            if name in item.sample:
                (top, rows), (left, columns) = map(_sources, item.geometry.pixel_edges())
                moved = item.sample[name].take(rows, 0).take(columns, 1).transpose(2, 0, 1)
                canvas[: len(moved), top : top + len(rows), left : left + len(columns)] = moved
        return batch


def instance_locators(kinds: Kinds) -> list[str]:
    """The fields that can tell whether a crop cuts an object away, best first."""
    names = [
        n for n, kind in kinds.items() if kind.per_instance and kind.role in ("boxes", "masks")
    ]
    return sorted(names, key=lambda name: (kinds[name].role != "boxes", name != "instance_bbox"))


def _has_area(boxes: Array) -> Array:
    positive: Array = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return positive


def _sources(edges: Array) -> tuple[int, Array]:
    """The first output pixel that shows the source, and the source pixel of each from there."""
    pixels = np.repeat(np.arange(len(edges) - 1), np.abs(np.diff(edges)))
    return int(edges.min()), pixels if edges[0] <= edges[-1] else pixels[::-1]


def _values(items: Sequence[_Item], name: str, kind: Kind) -> list[Any]:
    """Each sample's boxes or plain value, without the rows of objects that were cut away."""
    values = []
    for item in items:
        value = (item.moved_boxes if kind.role == "boxes" else item.sample).get(name)
        if value is not None and kind.per_instance and len(item.kept) < len(value):
            value = [value[k] for k in item.kept] if isinstance(value, list) else value[item.kept]
        values.append(value)
    return values


def _padded(values: list[Any], kind: Kind, rows: int | None) -> Any:
    if kind.dtype in TEXT_DTYPES:
        return [list(value) if isinstance(value, list) else value for value in values]
    least = (0, 4) if kind.role == "boxes" else (0,) * kind.ndim
    shapes = [least, *(value.shape for value in values if value is not None)]
    shape = [max(lengths) for lengths in zip(*shapes, strict=True)]
    if rows is not None:
        shape[0] = rows
    batch = np.full((len(values), *shape), kind.fill, _holding(kind))
    for index, value in enumerate(values):
        if value is not None:
            corner: Any = (index, *map(slice, value.shape))
            batch[corner] = value
    return batch


def _holding(kind: Kind) -> np.dtype[Any]:
    """The field's dtype, widened if its padding value does not fit."""
    dtype = np.dtype(kind.dtype)
    return np.promote_types(dtype, np.min_scalar_type(kind.fill)) if kind.fill else dtype
