"""Take a model's outputs back through a Geometry, to the original image."""

import torch
from torch import Tensor
from torch.nn import functional

from ocl_ops.arrays import Array, Size
from ocl_ops.transforms.geometry import Geometry, Span


def restore_boxes(boxes: Array, geometry: Geometry) -> Array:
    """(K,4) x1,y1,x2,y2 in the model's pixels -> in the image's. They are not clipped."""
    restored = boxes.astype(float)
    for axis, spans in enumerate((geometry.columns, geometry.rows)):
        edges, length = restored[:, axis::2], spans[-1].length
        for span in reversed(spans):
            edges = span.sign * (edges[:, :: span.sign] * span.length / length - span.offset)
            length = span.source
        restored[:, axis::2] = edges
    return restored.astype("float32")


def restore_planes(planes: Tensor, geometry: Geometry, fill: float = 0) -> Tensor:
    """(C,h,w), of any size that covers the model's input -> (C,H,W) on the image's pixels.

    Floats are resized bilinearly and others to the nearest. What a crop hid becomes `fill`.
    """
    for rows, columns in zip(geometry.rows[::-1], geometry.columns[::-1], strict=True):
        planes = _resized(planes, (rows.length, columns.length))
        planes = _uncropped(_uncropped(planes, rows, 1, fill), columns, 2, fill)
    return planes


def _resized(planes: Tensor, size: Size) -> Tensor:
    if planes.shape[1:] == size:
        return planes
    if planes.is_floating_point():
        return functional.interpolate(planes[None], size, mode="bilinear")[0]
    for axis, length in enumerate(size, start=1):  # torch's own takes no wide integers.
        centres = 2 * torch.arange(length, device=planes.device) + 1
        planes = planes.index_select(axis, centres * planes.shape[axis] // (2 * length))
    return planes


def _uncropped(planes: Tensor, span: Span, axis: int, fill: float) -> Tensor:
    if span == Span.whole(span.source):
        return planes
    shown = planes.narrow(axis, span.low, span.high - span.low)
    shape = list(planes.shape)
    shape[axis] = span.source
    whole = planes.new_full(shape, fill)
    if span.high > span.low:
        place = whole.narrow(axis, span.first, span.high - span.low)
        place.copy_(shown if span.sign > 0 else shown.flip(axis))
    return whole
