"""One field that lies on pixels, for a whole batch: its memory, and the tasks that fill it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from ocl_ops.arrays import Array, Size
from ocl_ops.augment.draw import Colour
from ocl_ops.codecs.image import EncodedImage, may_name_a_turn
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.fields.kinds import RUN_ROLES
from ocl_ops.render.buffers import Buffers
from ocl_ops.render.column import Column
from ocl_ops.render.maps import Masks, draw_dense
from ocl_ops.render.normalization import Normalization
from ocl_ops.render.pixels import reduction_for, render_image
from ocl_ops.render.staged import Place, StagedImages, StagedMasks

# What is left to the device: nothing; padding, normalising and painting; or JPEG decoding too.
Staging = Literal["none", "pixels", "jpeg"]
Task = Callable[[], object]
Shape = tuple[int, ...]

_UNCHANGED = np.array([[1, 1, 1], [0, 0, 0]], np.float32)
_BYTES_PER_TASK = 4 << 20  # Of masks, which take far less time than decoding does.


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
        rows: int | None,
        colours: Sequence[Colour],
        staging: Staging,
    ) -> tuple[Any, list[Task]]:
        """A field with a row for each object is padded to `rows` or, with None, packed."""
        kind, objects = column.kind, column.objects
        present = [value.shape for value in column.values if value is not None]
        largest = [max(lengths) for lengths in zip((0,) * kind.ndim, *present, strict=True)]
        channels = [] if kind.role in RUN_ROLES else [3] if kind.role == "image" else largest[-1:]
        shape = (len(column.values), *largest[:-3], *channels, *size)
        if objects:
            first = (int(objects.counts.sum()),) if rows is None else (shape[0], rows)
            shape = (*first, *shape[2:])
        if kind.role in RUN_ROLES:
            return self._masks(Masks(column, shape, packed=rows is None), staging)
        if kind.role != "image":
            return self._dense(column, shape)
        if staging == "none":
            return self._images(column, shape, colours)
        return self._staged_images(column, shape, colours, staging)

    def _masks(self, masks: Masks, staging: Staging) -> tuple[Any, list[Task]]:
        if staging != "none":
            staged = StagedMasks(masks.shape, masks.dtype, masks.fill, None)
            return staged, [lambda: setattr(staged, "spans", masks.spans())]
        batch, count = self._buffers.empty(masks.shape, masks.dtype), masks.sample_count
        step = max(count * _BYTES_PER_TASK // max(batch.nbytes, 1), 1)
        firsts = range(0, count, step)
        return batch, [partial(masks.draw, batch, b, min(b + step, count)) for b in firsts]

    def _dense(self, column: Column, shape: Shape) -> tuple[Array, list[Task]]:
        batch, values = self._buffers.empty(shape, column.dtype), column.kept_values()

        def draw(b: int) -> None:
            batch[b] = column.kind.fill
            if values[b] is not None:
                is_flow = column.kind.role == "flow" and not column.kind.is_coded_flow
                draw_dense(batch[b], values[b], column.placement, b, is_flow=is_flow)

        return batch, [partial(draw, b) for b in range(len(batch))]

    def _images(
        self, column: Column, shape: Shape, colours: Sequence[Colour]
    ) -> tuple[Array, list[Task]]:
        batch = self._buffers.empty(shape, np.uint8 if self._levels is None else np.float32)
        images = _Images(column, colours, _UNCHANGED if self._levels is None else self._levels)

        def draw(b: int) -> None:
            if (value := images.values[b]) is None or value.shape[:-3] != shape[1:-3]:
                batch[b] = column.kind.fill  # Some of its frames or objects will not be drawn.
            images.draw(b, batch[b])

        return batch, [partial(draw, b) for b in range(len(batch))]

    def _staged_images(
        self, column: Column, shape: Shape, colours: Sequence[Colour], staging: Staging
    ) -> tuple[StagedImages, list[Task]]:
        pixels, at = self._buffers.empty((prod(shape),), np.uint8), 0
        tasks: list[Task] = []
        staged = StagedImages(shape, self._levels, None)
        images = _Images(column, colours, _UNCHANGED)
        for b, value in enumerate(images.values):
            geometry = column.placement.geometries[b]
            if staging == "jpeg" and not colours[b] and (data := _plain_jpeg(value)):
                staged.jpegs.append(((b,), data, geometry))
            elif value is not None:
                own = (*value.shape[:-3], 3, *geometry.size)
                canvas, at = pixels[at : at + prod(own)].reshape(own), at + prod(own)
                staged.drawn += [((b, *place), geometry.size) for place in np.ndindex(own[:-3])]
                tasks.append(partial(images.draw, b, canvas))
        staged.pixels = pixels[:at]
        return staged, tasks


class _Images:
    """One for a batch, since an object for each sample would keep the garbage collector busy."""

    def __init__(self, column: Column, colours: Sequence[Colour], levels: Array) -> None:
        self.values, self._colours, self._levels = column.kept_values(), colours, levels
        # Decoding empties the processor's caches, so Python is quickest before the first image.
        self._geometries = column.placement.geometries
        self._stages = list(map(column.placement.stages_of, range(len(self.values))))
        self._reductions = list(map(reduction_for, self._geometries))

    def draw(self, b: int, canvas: Array) -> None:
        for place, pixels, reduction in _pictures(self.values[b], self._reductions[b]):
            self._geometries[b].check_source(pixels.shape, reduction)
            if self._colours[b]:
                from ocl_ops.render.colour import recolour

                pixels = recolour(pixels, self._colours[b])
            pixels = pixels.view()
            pixels.setflags(write=False)  # As raw pixels are, so that one compilation serves all.
            render_image(canvas[place], pixels, self._stages[b], self._levels, reduction)


def _pictures(value: Any, most_reduction: int) -> Iterable[tuple[Place, Array, int]]:
    """Each (H,W,3) of an image, a clip or an array of them, with its place and its reduction."""
    if isinstance(value, EncodedImage):
        return [((), *value.decode_region(None, most_reduction)[::2])]
    if isinstance(value, EncodedVideo):
        return (
            ((at,), pixels, reduction)
            for at, pixels, _, reduction in value.decode(None, most_reduction)
        )
    places = () if value is None else np.ndindex(value.shape[:-3])
    return ((place, np.ascontiguousarray(value[place]), 1) for place in places)


def _plain_jpeg(value: Any) -> bytes | None:
    """The device's decoder would follow a file's own orientation, not the store's."""
    if not isinstance(value, EncodedImage) or value.codec != "jpeg":
        return None
    data = bytes(value.data)
    return None if may_name_a_turn(data) else data
