"""Take tensors through a Geometry, and back, on whichever device they are."""

import torch
from torch import Tensor
from torch.nn import functional

from ocl_ops.arrays import Size
from ocl_ops.transforms.geometry import Geometry, Span


def move_image(image: Tensor, geometry: Geometry) -> Tensor:
    """(3,H,W) uint8 -> (3,h,w), in floats if it was resized."""
    image = _cropped(image, geometry.rows[0], geometry.columns[0])
    steps = zip(geometry.filters, geometry.rows[1:], geometry.columns[1:], strict=True)
    for (mode, antialias), rows, columns in steps:
        size, smooth = (rows.source, columns.source), antialias and "nearest" not in mode
        floats = image.clamp(0, 255) if image.is_floating_point() else image.float()
        resized = functional.interpolate(floats[None], size, mode=mode, antialias=smooth)
        image = _cropped(resized[0], rows, columns)
    return image


def _cropped(image: Tensor, rows: Span, columns: Span) -> Tensor:
    margins: list[int] = []
    for axis, span in ((2, columns), (1, rows)):
        shown = span.high - span.low
        image = image.narrow(axis, span.first if shown else 0, shown)
        image = image.flip(axis) if span.sign < 0 else image
        margins += (span.low, span.length - span.high)
    return functional.pad(image, margins) if any(margins) else image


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
