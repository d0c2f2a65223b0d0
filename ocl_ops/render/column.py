"""One field of a batch and, unless it lies on pixels, its padded form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.fields.kinds import TEXT_DTYPES, Kind
from ocl_ops.ragged.stacking import pad_stack
from ocl_ops.render.objects import Objects, leading
from ocl_ops.render.placement import Placement


class Column(NamedTuple):
    """`values` has None where a sample lacks the field. `objects` is for one with a row each."""

    kind: Kind
    values: Sequence[Any]
    placement: Placement
    objects: Objects | None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The field's, widened if its padding value does not fit."""
        dtype, fill = np.dtype(self.kind.dtype), self.kind.fill
        return np.promote_types(dtype, np.min_scalar_type(fill)) if fill else dtype

    def kept_values(self) -> Sequence[Any]:
        """Each sample's array or list, without the rows of objects that were cut away."""
        if self.objects is None:
            return self.values
        values = list(self.values)
        for b in np.flatnonzero(self.objects.counts < self.objects.given).tolist():
            if (value := values[b]) is not None:
                kept: Any = self.objects.kept_of(b)
                is_text = self.kind.dtype in TEXT_DTYPES
                values[b] = [value[k] for k in kept] if is_text else value[kept]
        return values


def padded(column: Column, valid: Array) -> Any:
    """Boxes, keypoints and plain values. `valid` is (B,K), for a field with a row per object."""
    kind, values, placement, objects = column
    if kind.dtype in TEXT_DTYPES:
        return [each and list(each) if kind.ndim else each for each in column.kept_values()]
    if kind.role == "keypoints":
        pairs = zip(values, placement.geometries, strict=True)
        values = [p if p is None else at.move_points(p, kind.point_names) for p, at in pairs]
    if objects is None and kind.role != "boxes":
        return _stacked(column, values)

    if objects is None:
        objects = Objects([0 if each is None else len(each) for each in values])
        valid = leading(objects.counts, objects.counts.max())
    present = [each is not None for each in values]
    if all(present) and (kind.ndim == 1 or len({each.shape[1:] for each in values}) == 1):
        rows = np.concatenate(values)
    else:
        most = objects.given.max()
        rows = _stacked(column, values, most)[leading(objects.given, most)]
    if kind.role == "boxes" and not kind.detached:
        moved = placement.move_boxes(rows, objects.given)
        rows = np.where(np.repeat(present, objects.given)[:, None], moved, rows)
    dtype = np.promote_types(column.dtype, rows.dtype)
    batch = np.full((*valid.shape, *rows.shape[1:]), kind.fill, dtype)
    batch[valid] = rows[objects.kept]
    return batch


def _stacked(column: Column, values: Sequence[Any], rows: int | None = None) -> Array:
    kind = column.kind
    if not kind.ndim and rows is None:
        return np.array([kind.fill if each is None else each for each in values], column.dtype)
    least = [0] * kind.ndim
    if kind.role in ("boxes", "keypoints"):
        least[-2:] = (0, 4) if kind.role == "boxes" else (len(kind.point_names), 3)
    absent = np.full(least if rows is None else [rows, *least[1:]], kind.fill, column.dtype)
    stack: Array = pad_stack([absent, *(absent if v is None else v for v in values)], kind.fill)
    return stack[1:]
