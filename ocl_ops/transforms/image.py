"""An image that is on its way: nothing is decoded until its place in a batch is known."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.errors import FieldError
from ocl_ops.transforms.base import Decoded, Transform
from ocl_ops.transforms.warp import Warp

UNCHANGED = np.array([[1, 1, 1], [0, 0, 0]], np.float32)

# Changes (3,h,w) uint8 planes in place.
Edit = Callable[[Array], None]


class PendingImage:
    """An (...,H,W,C) image, clip or array of them, to be moved and then edited.

    Attributes:
        source: Pixels, encoded ones, or another PendingImage.
        fill: (C,) for the pixels that show no source; None is black.
    """

    __slots__ = ("_window", "edits", "fill", "shape", "source", "transform")

    def __init__(self, source: Any, transform: Transform) -> None:
        shape = source.shape
        transform.check_source(shape)
        self.source, self.transform = source, transform
        self.shape = (*shape[:-3], *transform.size, shape[-1])
        self.fill: Array | None = None
        self.edits: tuple[Edit, ...] = ()
        # Decoding empties the processor's caches, so Python is quickest before the first image.
        self._window = transform.source_window

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> "PendingImage":
        return PendingImage(self.source[rows], self.transform)

    def add_beside(self, other: "PendingImage") -> None:
        """Also show another, on the pixels where that shows its source."""
        self.edits += (other._paint_on,)

    def add_above(self, other: "PendingImage", opacity: float, cover: Array | None) -> None:
        """Blend another in or, on an (h,w) bool `cover`, show it instead."""
        self.edits += (partial(other._blend_into, opacity, cover),)

    def render(self, canvas: Array, levels: Array = UNCHANGED) -> None:
        """Fill (...,C,H,W), as `Transform.render` does. Frames that this lacks are left alone."""
        for place, decoded in self._decode():
            target = canvas[place] if place else canvas
            if not self.edits:
                self.transform.render(target, decoded, levels, self.fill)
                continue
            from ocl_ops.transforms.warp_kernels import normalize

            shape = (3, *self.transform.size)
            in_place = target.shape == shape and target.dtype == np.uint8
            planes = target if in_place else np.empty(shape, np.uint8)
            self.transform.render(planes, decoded, UNCHANGED, self.fill)
            for edit in self.edits:
                edit(planes)
            if not in_place:
                normalize(target, planes, levels)

    def to_planes(self) -> Array:
        """(...,C,h,w), in the source's dtype."""
        planes = np.empty((*self.shape[:-3], 3, *self.transform.size), np.uint8)
        self.render(planes)
        return planes

    def _paint_on(self, planes: Array) -> None:
        for _, decoded in self._decode():
            Warp.of(self.transform).paint(planes, decoded, UNCHANGED)

    def _blend_into(self, opacity: float, cover: Array | None, planes: Array) -> None:
        from ocl_ops.transforms.warp_kernels import blend_planes

        if cover is None:
            blend_planes(planes, self.to_planes(), np.float32(opacity))
        elif cover.any():
            np.copyto(planes, self.to_planes(), where=cover)

    def _decode(self) -> Iterable[tuple[tuple[int, ...], Decoded]]:
        """Each (H,W,C) of the source, with its place along the leading axes."""
        source = self.source
        if isinstance(source, EncodedVideo):
            frames = source.decode(*self._window)
            return ((frame[:1], self._checked(*frame[1:])) for frame in frames)
        if hasattr(source, "decode_region"):
            return [((), self._checked(*source.decode_region(*self._window)))]
        places = np.ndindex(source.shape[:-3])
        if isinstance(source, PendingImage):
            from ocl_ops.transforms.warp_kernels import interleave

            planes = source.to_planes()
            return ((at, self._checked(interleave(planes[at]))) for at in places)
        return ((at, self._checked(np.ascontiguousarray(source[at]))) for at in places)

    def _checked(self, pixels: Array, origin: Any = (0, 0), reduction: int = 1) -> Decoded:
        """The loops check no bounds, and a damaged store may misstate a size."""
        (top, left, bottom, right), _ = self._window
        (y, x), (height, width, _) = origin, pixels.shape
        starts = y * reduction <= top and x * reduction <= left
        if not (starts and bottom <= (y + height) * reduction and right <= (x + width) * reduction):
            raise FieldError(
                f"An image shaped {pixels.shape} is recorded as {self.transform.source_size}. "
                "Write the store again."
            )
        pixels = pixels.view()
        pixels.setflags(write=False)  # As raw pixels are, so that one compilation serves all.
        return Decoded(pixels, origin, reduction)
