"""Run batches through the model: rendered ahead, and split when they fail."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from math import ceil, inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_ops.augment.geometry import Geometry
from ocl_ops.batching.render import Renderer
from ocl_ops.engine.execution import trail
from ocl_ops.fields.kinds import CANONICAL
from ocl_ops.fields.types import Size
from ocl_ops.inference.model import Model, ModelError, blaming_model
from ocl_ops.inference.outputs import agree, split_batch
from ocl_ops.inference.settings import MAPS, Settings

_THIN = 64


@dataclass(frozen=True, eq=False)
class Piece:
    """One input of the model: an image, or a tile of one. `image` is an EncodedImage."""

    key: str
    image: Any
    geometry: Geometry


Batch = Sequence[Piece]


def render_images(renderer: Renderer, batch: Batch, device: torch.device) -> Tensor:
    """(B,3,H,W) float32 on the device, with zeros at the bottom and right. Threads call this."""
    arrays = renderer([{"image": piece.image} for piece in batch], [p.geometry for p in batch])
    return torch.from_numpy(arrays["image"]).to(device)


class Runner:
    """Gives each piece's part of the model's result, whatever its companions in a batch."""

    def __init__(self, model: Model, settings: Settings, threads: int) -> None:
        self._model, self._settings, self._threads = model, settings, threads
        renderer = Renderer({"image": CANONICAL["image"]}, ["image"], normalize=settings.normalize)
        self._render = partial(render_images, renderer, device=model.device)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="ocl-ops-predict")
        self._most_pixels = inf  # Falls when a batch fails, so that the next need not.
        self._known_independent = settings.padding
        self._map_size = cache(self._measure_map)

    def __call__(self, batches: Iterable[Batch]) -> Iterator[tuple[Piece, Any]]:
        """In the order given. A result may be overwritten once the next is asked for."""
        fitting = (part for batch in batches for part in self._fitting(batch))
        jobs = ((batch, self._pool.submit(self._render, batch)) for batch in fitting)
        ahead = deque(islice(jobs, self._threads))
        working_on = trail()
        while ahead:
            ahead.extend(islice(jobs, 1))
            working_on(", ".join(dict.fromkeys(piece.key for piece in ahead[0][0])))
            yield from self._run(*ahead.popleft())

    def _fitting(self, batch: Batch) -> list[Batch]:
        count = max(int(min(len(batch), self._most_pixels / _padded_area(batch))), 1)
        return [batch[first : first + count] for first in range(0, len(batch), count)]

    def _run(self, batch: Batch, rendered: Future[Tensor] | None) -> Iterator[tuple[Piece, Any]]:
        def render() -> Tensor:
            return rendered.result() if rendered else self._render(batch)

        if len(batch) == 1:
            yield batch[0], self._alone(batch[0], render)
            return
        results = self._together(batch, render) if len(self._fitting(batch)) == 1 else None
        if results is not None:
            yield from zip(batch, results, strict=True)
            return
        rendered = None  # It takes memory, and the model may have written to it.
        for part in self._fitting(batch):
            yield from self._run(part, None)

    def _alone(self, piece: Piece, render: Callable[[], Tensor]) -> Any:
        height, width = piece.geometry.size
        with blaming_model(f"The model failed on {piece.key!r}, at {height} x {width}"):
            try:
                return self._forward(render(), [piece.geometry.size])[0]
            except torch.OutOfMemoryError:
                raise ModelError(
                    f"The model ran out of memory on {piece.key!r} alone, at {height} x {width}. "
                    "Pass tile=, or a smaller one, or shrink images with augment=[Resize(...)]."
                ) from None

    def _together(self, batch: Batch, render: Callable[[], Tensor]) -> list[Any] | None:
        """None if the batch must be split, in which case the limit has been lowered."""
        sizes = [piece.geometry.size for piece in batch]
        try:
            if self._known_independent:
                return self._forward(render(), sizes)
            return self._forward_checked(render(), sizes)
        except Exception:
            # Out of memory, exported for one image, or a bad image that is still to be named.
            self._most_pixels = len(batch) // 2 * _padded_area(batch)
            return None

    def _forward_checked(self, images: Tensor, sizes: list[Size]) -> list[Any] | None:
        """Also see whether images affect each other, as batch statistics make them do."""
        middle = len(images) // 2
        strangers = torch.rand_like(images)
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
            if results[0].shape[1:] != padded:  # Only the model knows how it rounds sizes.
                results = [each.clone() for each in results]
                sizes = [
                    (self._map_size(h, _THIN)[0], self._map_size(_THIN, w)[1]) for h, w in sizes
                ]
            return [each[:, :h, :w] for each, (h, w) in zip(results, sizes, strict=True)]
        for found, (height, width) in zip(results, sizes, strict=True):
            if (masks := found.get("masks")) is not None:
                rows, columns = (
                    masks.shape[1] * height / padded[0],
                    masks.shape[2] * width / padded[1],
                )
                found["masks"] = masks[:, : ceil(rows), : ceil(columns)]
        return results

    def _measure_map(self, height: int, width: int) -> Size:
        blank = torch.zeros(1, 3, height, width, device=self._model.device)
        _, rows, columns = self._forward(blank, [(height, width)])[0].shape
        return rows, columns


def _padded_area(batch: Batch) -> int:
    return int(np.max([piece.geometry.size for piece in batch], axis=0).prod())


def _pixel_mask(sizes: list[Size], padded: Size, device: torch.device) -> Tensor:
    """(B,H,W) int64: 1 on the image and 0 on padding, as DETR takes it."""
    heights, widths = torch.tensor(sizes, device=device).T[..., None, None]
    rows, columns = (torch.arange(length, device=device) for length in padded)
    return ((rows[:, None] < heights) & (columns < widths)).long()


def _snapshot(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.clone()
    return {name: _snapshot(value) for name, value in result.items()}
