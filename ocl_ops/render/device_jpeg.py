"""Decode JPEGs on a device, and resize, crop and flip them there."""

from contextlib import suppress
from threading import Lock

import torch
from torch import Tensor
from torch.nn import functional

from ocl_ops.errors import import_extra
from ocl_ops.render.staged import StagedImages
from ocl_ops.transforms.geometry import Geometry, Span

_DECODING = Lock()  # nvJPEG's state serves one thread at a time.


def decode_and_move(staged: StagedImages, device: torch.device) -> Tensor:
    """(J,3,H,W) uint8: each of its `jpegs`, at the top left. Rounding is done for all at once."""
    _, files, geometries = zip(*staged.jpegs, strict=True)
    canvas = torch.zeros(len(files), *staged.shape[-3:], device=device)
    for target, image, geometry in zip(canvas, _decoded(files, device), geometries, strict=True):
        target[:, : geometry.size[0], : geometry.size[1]] = _moved(image, geometry)
    return canvas.round_().clamp_(0, 255).byte()


def _decoded(files: tuple[bytes, ...], device: torch.device) -> list[Tensor]:
    """One file of a subsampling that nvJPEG lacks fails its batch, and is left to the CPU."""
    decode = import_extra("torchcodec.decoders", "gpu").decode_jpeg
    with suppress(RuntimeError), _DECODING:
        return list(decode(list(files), device=device))
    if len(files) == 1:
        return [decode(files[0]).to(device)]
    return _decoded(files[: len(files) // 2], device) + _decoded(files[len(files) // 2 :], device)


def _moved(image: Tensor, geometry: Geometry) -> Tensor:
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
