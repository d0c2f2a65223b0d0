"""One field that lies on pixels, for a whole batch: drawn here, or staged for a device."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from ocl_ops.augment.draw import Colour
from ocl_ops.augment.geometry import Geometry
from ocl_ops.batching.buffers import Buffers
from ocl_ops.batching.maps import draw_dense, draw_runs, run_spans
from ocl_ops.batching.normalization import Normalization
from ocl_ops.batching.pixels import draw_image, reduction_for
from ocl_ops.batching.staged import Place, StagedImages, StagedMasks
from ocl_ops.fields.image import EncodedImage, may_name_a_turn
from ocl_ops.fields.kinds import RUN_ROLES, Kind
from ocl_ops.fields.types import Array, Size
from ocl_ops.fields.video import EncodedVideo

# What is left to the device: nothing; padding, normalising and painting; or JPEG decoding too.
Staging = Literal["none", "pixels", "jpeg"]

_UNCHANGED = np.array([[1, 1, 1], [0, 0, 0]], np.float32)


class Column(NamedTuple):
    """One field of a batch. `kept` numbers the rows that each crop leaves, or is None for all."""

    kind: Kind
    values: Sequence[Any]
    geometries: Sequence[Geometry]
    kept: Sequence[Array | None]


class Painter:
    """For one field, makes (B,...,3,H,W) of images, (B,...,C,H,W) of dense maps or (B,...,H,W)."""

    def __init__(self, normalize: Normalization | None) -> None:
        self._buffers, self._levels = Buffers(), None
        if normalize:
            mean, std = np.array(normalize)
            self._levels = np.array([1 / (255 * std), -mean / std], np.float32)

    def __call__(
        self,
        column: Column,
        size: Size,
        rows: int | Sequence[int] | None,
        colours: Sequence[Colour],
        staging: Staging,
    ) -> Any:
        """`rows` is None, a padded count of objects, or each sample's count, to pack masks."""
        kind = column.kind
        present = [value.shape for value in column.values if value is not None]
        largest = [max(lengths) for lengths in zip((0,) * kind.ndim, *present, strict=True)]
        channels = [] if kind.role in RUN_ROLES else [3] if kind.role == "image" else largest[-1:]
        shape, places = (len(column.values), *largest[:-3], *channels, *size), None
        if isinstance(rows, int):
            shape = (shape[0], rows, *shape[2:])
        elif rows is not None:
            shape, places = (sum(rows), *shape[2:]), list(accumulate(rows, initial=0))
        if kind.role == "image" and staging == "none":
            return self._images(column, shape, colours)
        if kind.role == "image":
            return self._stage(column, shape, colours, staging)

        dtype, edges = holding(kind), places or range(len(column.values) + 1)
        if kind.role in RUN_ROLES and staging != "none":
            spans = [np.empty((3, 0), np.int64)]
            for b, (value, geometry, kept) in enumerate(zip(*column[1:], strict=True)):
                if value is not None:
                    own = (edges[b + 1] - edges[b], *shape[1:]) if places else shape[1:]
                    spans.append(run_spans(own, dtype, value, geometry, kept, kind.fill))
                    spans[-1][:2] += edges[b] * prod(shape[1:])
            return StagedMasks(shape, dtype, kind.fill, np.concatenate(spans, axis=1))

        batch = self._buffers.empty(shape, dtype)
        for b, (value, geometry, kept) in enumerate(zip(*column[1:], strict=True)):
            canvas = batch[edges[b] : edges[b + 1]] if places else batch[b]
            canvas.fill(kind.fill)  # Sample by sample, so that drawing finds it in the cache.
            if value is not None and kind.role in RUN_ROLES:
                draw_runs(canvas, value, geometry, kept, kind.fill)
            elif value is not None:
                chosen = value if kept is None else value[kept]
                is_flow = kind.role == "flow" and not kind.is_coded_flow
                draw_dense(canvas, chosen, geometry, is_flow=is_flow)
        return batch

    def _images(self, column: Column, shape: tuple[int, ...], colours: Sequence[Colour]) -> Array:
        batch = self._buffers.empty(shape, np.uint8 if self._levels is None else np.float32)
        levels = _UNCHANGED if self._levels is None else self._levels
        for canvas, value, geometry, kept, colour in zip(batch, *column[1:], colours, strict=True):
            if kept is not None or getattr(value, "shape", (0,) * 4)[:-3] != shape[1:-3]:
                canvas.fill(column.kind.fill)  # Some of its frames or objects will not be drawn.
            for place, pixels, reduction in _pictures(value, geometry, kept, colour):
                draw_image(canvas[place], pixels, geometry, levels, reduction)
        return batch

    def _stage(
        self, column: Column, shape: tuple[int, ...], colours: Sequence[Colour], staging: Staging
    ) -> StagedImages:
        staged, at = (
            StagedImages(shape, self._levels, self._buffers.empty((prod(shape),), np.uint8)),
            0,
        )
        for b, (value, geometry, kept, colour) in enumerate(zip(*column[1:], colours, strict=True)):
            is_jpeg = isinstance(value, EncodedImage) and value.codec == "jpeg"
            # The device's decoder would follow the file's own orientation, not the store's.
            if (
                staging == "jpeg"
                and is_jpeg
                and not colour
                and not may_name_a_turn(data := bytes(value.data))
            ):
                staged.jpegs.append(((b,), data, geometry))
                continue
            leading = () if value is None else value.shape[:-3]
            leading = leading if kept is None else (len(kept), *leading[1:])
            own = (*leading, 3, *geometry.size)
            if value is not None:
                canvas, at = staged.pixels[at : at + prod(own)].reshape(own), at + prod(own)
                staged.drawn += [((b, *place), geometry.size) for place in np.ndindex(leading)]
                for place, pixels, reduction in _pictures(value, geometry, kept, colour):
                    draw_image(canvas[place], pixels, geometry, _UNCHANGED, reduction)
        staged.pixels = staged.pixels[:at]
        return staged


def _pictures(
    value: Any, geometry: Geometry, kept: Array | None, colour: Colour
) -> Iterator[tuple[Place, Array, int]]:
    """Each (H,W,3) of an image, a clip or an array of them, with its place and its reduction."""
    if value is None:
        return
    value, most = value if kept is None else value[kept], reduction_for(geometry)
    pictures: Any
    if isinstance(value, EncodedImage):
        pictures = [((), *value.decode_reduced(most))]
    elif isinstance(value, EncodedVideo):
        pictures = (((position,), *frame) for position, *frame in value.decode(most))
    else:
        pictures = ((at, np.ascontiguousarray(value[at]), 1) for at in np.ndindex(value.shape[:-3]))
    for place, pixels, reduction in pictures:
        if colour:
            from ocl_ops.batching.colour import recolour

            pixels = recolour(pixels, colour)
        yield place, pixels, reduction


def holding(kind: Kind) -> np.dtype[Any]:
    """The field's dtype, widened if its padding value does not fit."""
    dtype = np.dtype(kind.dtype)
    return np.promote_types(dtype, np.min_scalar_type(kind.fill)) if kind.fill else dtype
