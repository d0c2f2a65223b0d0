"""Finish staged batches in torch: pad, normalise and paint. The same code runs on any device."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ocl_ops.arrays import as_tensor
from ocl_ops.errors import SettingError, import_extra
from ocl_ops.render.staged import StagedImages, StagedMasks
from ocl_ops.transforms.geometry import Geometry, Span

Batch = dict[str, Any]

# Sums in these wrap around, whatever the bits stand for.
_WRAPPING = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DOWNLOAD_BYTES = 256 << 20


def as_device(given: str | torch.device) -> torch.device:
    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise SettingError(f"device={given!r} is not one of torch's. Try 'cuda'.") from error
    return device


def usable(device: torch.device) -> torch.device:
    """In the process that will use it: with its number, since other threads have no current one."""
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise SettingError("device is CUDA, but torch sees no GPU here. Leave it out.")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def to_tensors(rendered: Batch, device: torch.device) -> Batch:
    """A Renderer's arrays as tensors, pinned if they are bound for CUDA. Call it in a thread."""

    def host(array: Any) -> Tensor:
        tensor = as_tensor(array)
        if device.type != "cuda":
            return tensor
        with torch.cuda.device(device):  # Or this thread would open a context on the first GPU.
            return tensor.pin_memory()

    batch = {}
    for name, value in rendered.items():
        if isinstance(value, StagedImages):
            value.pixels = host(value.pixels)
        elif isinstance(value, StagedMasks):
            value.spans = host(value.spans)
        elif isinstance(value, dict):  # A group of views.
            value = to_tensors(value, device)
        batch[name] = host(value) if isinstance(value, np.ndarray) else value
    return batch


def deliver(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Finish each of `to_tensors`' batches. On CUDA, a side stream works one batch ahead."""
    if device.type != "cuda":
        yield from (finish(batch, device) for batch in batches)
        return
    side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def start(batch: Batch) -> tuple[Batch, Any]:
        with torch.cuda.stream(side):
            return finish(batch, device), side.record_event()

    started = map(start, batches)
    ahead = next(started, None)
    while ahead is not None:
        (batch, done), ahead = ahead, next(started, None)
        user = torch.cuda.current_stream(device)
        user.wait_event(done)
        groups = (each.values() for each in batch.values() if isinstance(each, dict))
        for value in chain(batch.values(), *groups):
            if isinstance(value, Tensor):
                value.record_stream(user)  # Or its memory could go to a later batch while in use.
        yield batch


def finish(batch: Batch, device: torch.device) -> Batch:
    finished = {}
    for name, value in batch.items():
        if isinstance(value, StagedImages):
            value = _images(value, device)
        elif isinstance(value, StagedMasks):
            value = _masks(value, device)
        elif isinstance(value, dict):
            value = finish(value, device)
        finished[name] = send(value, device) if isinstance(value, Tensor) else value
    return finished


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device. Unlike `torch.tensor(device=)`, it waits for no work queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def download(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each tensor on the CPU. A GPU is waited for once, or once for every 256 MB."""
    copies: list[Tensor] = []
    room, device = _DOWNLOAD_BYTES, None
    for tensor in tensors:
        if not tensor.is_cuda and not copies:
            yield tensor
            continue
        copies.append(tensor.to("cpu", non_blocking=True))
        room, device = room - tensor.nbytes, tensor.device if tensor.is_cuda else device
        if room <= 0:
            torch.cuda.current_stream(device).synchronize()
            yield from copies
            copies, room = [], _DOWNLOAD_BYTES
    if copies:
        torch.cuda.current_stream(device).synchronize()
        yield from copies


def _images(staged: StagedImages, device: torch.device) -> Tensor:
    pixels, sizes = send(staged.pixels, device), [(3, *size) for _, size in staged.drawn]
    levels = None if staged.levels is None else send(torch.tensor(staged.levels), device)
    dtype = torch.uint8 if levels is None else torch.float32

    def put(target: Tensor, source: Tensor) -> Tensor:
        if levels is None:
            return target.copy_(source)
        return torch.addcmul(levels[1, :, None, None], source, levels[0, :, None, None], out=target)

    if len(pixels) == prod(staged.shape):
        return put(torch.empty(staged.shape, dtype=dtype, device=device), pixels.view(staged.shape))
    canvas = torch.zeros(staged.shape, dtype=dtype, device=device)
    parts = torch.split(pixels, [prod(size) for size in sizes]) if sizes else ()
    images = [
        (place, part.view(3, *size))
        for (place, size), part in zip(staged.drawn, parts, strict=True)
    ]
    if staged.jpegs:
        places, files, geometries = zip(*staged.jpegs, strict=True)
        decoded = import_extra("torchcodec.decoders", "gpu").decode_jpeg(list(files), device=device)
        images += zip(places, map(_moved, decoded, geometries), strict=True)
    for place, image in images:
        put(canvas[place][:, : image.shape[1], : image.shape[2]], image)
    return canvas


def _moved(image: Tensor, geometry: Geometry) -> Tensor:
    """(3,H,W) uint8 -> the same, resized, cropped and flipped."""
    image = _cropped(image, geometry.rows[0], geometry.columns[0])
    steps = zip(geometry.filters, geometry.rows[1:], geometry.columns[1:], strict=True)
    for (mode, antialias), rows, columns in steps:
        size, smooth = (rows.source, columns.source), antialias and "nearest" not in mode
        resized = functional.interpolate(image[None].float(), size, mode=mode, antialias=smooth)
        image = _cropped(resized[0], rows, columns).round().clamp(0, 255).to(torch.uint8)
    return image


def _cropped(image: Tensor, rows: Span, columns: Span) -> Tensor:
    margins: list[int] = []
    for axis, span in ((2, columns), (1, rows)):
        shown = span.high - span.low
        image = image.narrow(axis, span.first if shown else 0, shown)
        image = image.flip(axis) if span.sign < 0 else image
        margins += (span.low, span.length - span.high)
    return functional.pad(image, margins) if any(margins) else image


def _masks(staged: StagedMasks, device: torch.device) -> Tensor:
    """Mark where the value changes, and add the changes up: a few kernels for any batch."""
    bits = _WRAPPING[staged.dtype.itemsize]
    fill = torch.from_numpy(np.array(staged.fill, staged.dtype))
    background = int(fill.view(bits))
    starts, stops, values = send(staged.spans, device)
    changes = (values - background).to(bits)
    flat = torch.zeros(prod(staged.shape) + 1, dtype=bits, device=device)
    flat[starts] = changes
    flat[stops] -= changes
    flat[:1] += background
    return flat.cumsum_(0)[:-1].view(fill.dtype).view(staged.shape)
