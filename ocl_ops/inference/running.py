"""Run batches through the model: rendered ahead, and split when they fail."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from math import ceil, inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_ops.arrays import Size
from ocl_ops.augment.geometry import Geometry
from ocl_ops.errors import ModelError
from ocl_ops.fields.kinds import CANONICAL
from ocl_ops.inference.model import Model, blaming_model
from ocl_ops.inference.outputs import agree, split_batch
from ocl_ops.inference.settings import MAPS, Settings
from ocl_ops.render.canvas import Staging
from ocl_ops.render.device import finish, to_tensors
from ocl_ops.render.renderer import PendingBatch, Renderer
from ocl_ops.stream.ahead import Rendering, render_ahead

# In pixels: the other side of a blank that measures a map along one axis; and how much larger an
# input is made, to see whether its map grows with it.
_THIN, _GROWTH = 64, 64
_STRANGENESS = 100  # Beyond any image's extremes, but not so far that float16 overflows.


@dataclass(frozen=True, eq=False)
class Piece:
    """One input of the model: an image, or a tile of one. `image` is an EncodedImage."""

    key: str
    image: Any
    geometry: Geometry


Batch = Sequence[Piece]


class Runner:
    """Gives each piece's part of the model's result, whatever its companions in a batch."""

    def __init__(self, model: Model, settings: Settings, threads: int) -> None:
        self._model, self._settings, self._threads = model, settings, threads
        kinds = {"image": CANONICAL["image"]}
        self._renderer = Renderer(kinds, ["image"])
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="ocl-ops-predict")
        self._most_pixels = inf  # Falls when a batch fails, so that the next need not.
        self._known_independent = settings.padding
        self._map_size = cache(self._measure_map)
        self._known_resampling = False

    def __call__(self, batches: Iterable[Batch]) -> Iterator[tuple[Piece, Any]]:
        """In the order given. A result may be overwritten once the next is asked for."""
        fitting = (part for batch in batches for part in self._fitting(batch))
        pending: deque[Batch] = deque()

        def rendering(batch: Batch) -> Rendering:
            pending.append(batch)
            return Rendering(partial(self._lay_out, batch), len(batch))

        device, renderings = self._model.device, map(rendering, fitting)
        with suppress(torch.OutOfMemoryError):
            for delivered in render_ahead(renderings, device, self._pool, self._threads):
                yield from self._run(pending.popleft(), delivered.pop("image"))
        for batch in chain(pending, fitting):  # Any that the device had no room to take ahead.
            yield from self._run(batch, None)

    def _lay_out(self, batch: Batch) -> PendingBatch:
        samples, geometries = [{"image": p.image} for p in batch], [p.geometry for p in batch]
        fields, tasks = self._renderer(samples, geometries, staging=_staging(self._model.device))
        return PendingBatch({"image": fields["image"]}, tasks)

    def _fitting(self, batch: Batch) -> list[Batch]:
        count = max(int(min(len(batch), self._most_pixels / _padded_area(batch))), 1)
        return [batch[first : first + count] for first in range(0, len(batch), count)]

    def _run(self, batch: Batch, images: Tensor | None) -> Iterator[tuple[Piece, Any]]:
        results = None
        if len(batch) == 1:
            results = self._alone(batch, images)
        elif len(self._fitting(batch)) == 1:
            try:
                results = self._attempt(batch, images)
            except Exception:
                # Out of memory, exported for one image, or a bad image that is still to be named.
                self._most_pixels = len(batch) // 2 * _padded_area(batch)
        del images  # They take memory, and the model may have written to them.
        if results is not None:
            yield from zip(batch, results, strict=True)
            return
        for part in self._fitting(batch):
            yield from self._run(part, None)

    def _alone(self, batch: Batch, images: Tensor | None) -> list[Any] | None:
        key, (height, width) = batch[0].key, batch[0].geometry.size
        with blaming_model(f"The model failed on {key!r}, at {height} x {width}"):
            try:
                return self._attempt(batch, images)
            except torch.OutOfMemoryError:
                raise ModelError(
                    f"The model ran out of memory on {key!r} alone, at {height} x {width}. "
                    "Pass tile=, or a smaller one, or shrink images with augment=[Resize(...)]."
                ) from None

    def _attempt(self, batch: Batch, images: Tensor | None) -> list[Any] | None:
        """None if the batch must be split, in which case the limit has been lowered."""
        if images is None:
            device = self._model.device
            images = finish(to_tensors(self._lay_out(batch).finish(), device), device)["image"]
        sizes = [piece.geometry.size for piece in batch]
        images = self._scaled(images, sizes)
        if self._known_independent or len(batch) == 1:
            results: list[Any] | None = self._forward(images, sizes)
        else:
            results = self._forward_checked(images, sizes)
        return results and self._usable(batch, results)

    def _usable(self, batch: Batch, results: list[Any]) -> list[Any]:
        """The results, unless they are maps that would give wrong labels or be misplaced."""
        labels = self._settings.output == "label_map"
        if not (labels or (self._settings.output == "dense" and self._settings.augment)):
            return results
        for index, piece in enumerate(batch):
            if labels and results[index].is_floating_point() and results[index].max().isnan():
                raise ModelError(
                    f"The model's scores for {piece.key!r} hold NaN, so no class is the best. "
                    "Check its weights and normalize=, and run it in float32."
                )
            own, size = results[index].shape[1:], piece.geometry.size
            if not self._known_resampling and (own[0] < size[0] or own[1] < size[1]):
                results = [each.clone() for each in results]  # The model is about to run again.
                if self._crops(own, size):
                    raise ModelError(
                        f"The model's map of {piece.key!r} is {own[0]} x {own[1]}, a part of its "
                        f"{size[0]} x {size[1]} input, and it does not say which. Pad the input or "
                        "the map in the model, so that the map covers the image."
                    )
                self._known_resampling = True
        return results

    def _crops(self, own: Size, size: Size) -> bool:
        """Whether a map that is smaller than its input grows with it pixel for pixel."""
        try:
            grown = self._map_size(size[0] + _GROWTH, size[1] + _GROWTH)
        except Exception:  # It takes one size only. Any stride would at least halve that.
            return any(ceil(side / 2) < n < side for n, side in zip(own, size, strict=True))
        sides = zip(own, size, grown, strict=True)
        return any(n < side and more - n == _GROWTH for n, side, more in sides)

    def _scaled(self, pixels: Tensor, sizes: list[Size]) -> Tensor:
        """uint8 -> float32, rounded as torchvision does: deep models amplify the last bit."""
        images = pixels.float().div_(255)
        if self._settings.normalize is not None:
            mean, std = images.new_tensor(self._settings.normalize)[..., None, None]
            for image, (height, width) in zip(images, sizes, strict=True):
                image[:, :height, :width].sub_(mean).div_(std)
        return images

    def _forward_checked(self, images: Tensor, sizes: list[Size]) -> list[Any] | None:
        """Also see whether images affect each other, as batch statistics make them do."""
        middle = len(images) // 2
        extreme = _STRANGENESS * max(float(images.abs().max()), 1)
        strangers = torch.empty_like(images).uniform_(-extreme, extreme)
        strangers[middle] = images[middle]
        among_strangers = _snapshot(self._forward(strangers, sizes)[middle])
        results = self._forward(images, sizes)
        if not agree(results[middle], among_strangers):
            self._most_pixels = 0
            return None
        self._known_independent = True
        return results

    def _forward(self, images: Tensor, sizes: list[Size]) -> list[Any]:
        output, padded = self._settings.output, (images.shape[2], images.shape[3])
        mask = _pixel_mask(sizes, padded, images.device) if self._settings.padding else None
        results = split_batch(self._model(images, mask), output, sizes, self._model.config)
        if all(size == padded for size in sizes) or output == "value":
            return results
        if output in MAPS:
            return self._unpadded_maps(results, sizes, padded)
        for found, (height, width) in zip(results, sizes, strict=True):
            if (masks := found.get("masks")) is not None:
                rows = ceil(masks.shape[1] * height / padded[0])
                columns = ceil(masks.shape[2] * width / padded[1])
                found["masks"] = masks[:, :rows, :columns]
        return results

    def _unpadded_maps(self, maps: list[Tensor], sizes: list[Size], padded: Size) -> list[Tensor]:
        if maps[0].shape[1:] != padded:  # Only the model knows how it rounds sizes.
            maps = [each.clone() for each in maps]  # The model is about to run again.
            sizes = [(self._map_size(h, _THIN)[0], self._map_size(_THIN, w)[1]) for h, w in sizes]
        return [each[:, :h, :w] for each, (h, w) in zip(maps, sizes, strict=True)]

    def _measure_map(self, height: int, width: int) -> Size:
        blank = torch.zeros(1, 3, height, width, device=self._model.device)
        _, rows, columns = self._forward(blank, [(height, width)])[0].shape
        return rows, columns


def _staging(device: torch.device) -> Staging:
    return "pixels" if device.type == "cuda" else "none"


def _padded_area(batch: Batch) -> int:
    return int(np.max([piece.geometry.size for piece in batch], axis=0).prod())


def _pixel_mask(sizes: list[Size], padded: Size, device: torch.device) -> Tensor:
    """(B,H,W) int64: 1 on the image and 0 on padding, as DETR takes it."""
    heights, widths = torch.tensor(sizes, device=device).T[..., None, None]
    rows, columns = (torch.arange(length, device=device) for length in padded)
    return torch.logical_and(rows[:, None] < heights, columns < widths).long()


def _snapshot(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.clone()
    return {name: _snapshot(value) for name, value in result.items()}
