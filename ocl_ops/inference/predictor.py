"""Tables of images in, tables of predictions out: the work of one actor."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ocl_ops.arrays import Sample
from ocl_ops.augment.draw import draw_geometry
from ocl_ops.augment.geometry import Geometry
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import ModelError
from ocl_ops.fields.arrow import Rows, recover_kinds, to_tables
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.fields.layout import present, validate_and_encode
from ocl_ops.inference.model import Factory, Model
from ocl_ops.inference.outputs import agree, fields_of, labels_of, predicted_kinds
from ocl_ops.inference.probing import is_flat, measure_tiling
from ocl_ops.inference.running import Batch, Piece, Runner
from ocl_ops.inference.settings import Settings
from ocl_ops.inference.tiling import Mosaic, Tile, Tiling
from ocl_ops.sampling.bucketing import group_by_shape

# A GPU needs large batches to be busy. A CPU is slower once they outgrow its caches.
_GPU_PIXELS, _CPU_PIXELS = 1 << 22, 1 << 19
# Images share batches of tiles until they hold this much; their unfinished maps are in memory.
_WINDOW_PIXELS = 1 << 23
_MOST_TIES = 2  # Labels that rounding alone may change in a strip.


class Predictor:
    """Holds the model. `threads` render batches for it."""

    def __init__(
        self, factory: Factory, settings: Settings, device: torch.device, threads: int = 1
    ) -> None:
        model = Model(factory, device)
        self._settings, self._runner = settings, Runner(model, settings, threads)
        self._kinds = predicted_kinds(settings, model.config)
        suitable = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        self._max_pixels = settings.max_pixels or suitable
        self._working_on: Callable[[str], None] | None = None
        self._tiling = None
        if settings.tile:
            given = settings.tile, settings.halo, settings.stride
            self._tiling = measure_tiling(model, *given, blend=settings.blend)

    def __call__(
        self, table: pa.Table, known: Kinds, working_on: Callable[[str], None] | None = None
    ) -> Iterator[pa.Table]:
        """A row for each of the table's, in an order that depends on nothing but the table.

        Ray resumes a killed actor's task by skipping as many blocks as it had given.
        With `working_on`, images run one at a time, and it is told of each beforehand.
        """
        self._working_on = working_on
        kinds = recover_kinds(table, known)
        carried = self._settings.carried
        samples = {self._piece(sample): sample for sample in Rows(table)}
        kinds = {name: kind for name, kind in kinds.items() if name in carried}

        def row(piece: Piece, result: Any) -> tuple[Sample, Kinds]:
            kept = {name: value for name, value in samples[piece].items() if name in carried}
            fields = fields_of(result, piece.geometry, self._settings)
            return validate_and_encode(present(kept, kinds) | fields, kinds | self._kinds)

        if self._tiling:
            for piece in samples:
                if not self._tiling.proven and max(piece.geometry.size) > self._tiling.tile:
                    self._tiling = self._tiling._replace(proven=self._prove(piece, self._tiling))
            results = self._tiled(list(samples), self._tiling)
        else:
            results = self._run(self._batches(list(samples)))
        yield from to_tables(row(*each) for each in results)

    def _piece(self, sample: Sample) -> Piece:
        key, image = sample[KEY], sample["image"]
        return Piece(key, image, draw_geometry(self._settings.augment, image.shape[:2], key))

    def _run(self, batches: Iterable[Batch]) -> Iterator[tuple[Piece, Any]]:
        if self._working_on is None:
            yield from self._runner(batches)
            return
        for piece in chain.from_iterable(batches):
            self._working_on(f"image {piece.key!r}")
            yield from self._runner([[piece]])

    def _batches(self, pieces: Sequence[Piece]) -> Iterator[Batch]:
        """Largest first, so that later batches fit in memory that has been used."""
        groups = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: -prod(piece.geometry.size)):
            groups[None if self._settings.padding else piece.geometry.size].append(piece)
        for group in groups.values():
            sizes = np.array([piece.geometry.size for piece in group])
            for batch in group_by_shape(sizes, self._settings.batch_size, self._max_pixels):
                yield [group[index] for index in batch]

    def _prove(self, image: Piece, tiling: Tiling) -> bool:
        """Compare tiles with the whole on two strips of an image. False if its map is flat too."""
        telling, short, long = False, tiling.tile // 2, 2 * tiling.tile
        size = image.geometry.size
        for limits in ((short, long), (long, short)):
            sides = zip(size, limits, (tiling.rows, tiling.columns), strict=True)
            height, width = (min(n, most + (n - most) % axis.stride) for n, most, axis in sides)
            top, left = (size[0] - height) // 2, (size[1] - width) // 2
            strip = replace(image, geometry=image.geometry.crop(top, left, (height, width)))
            tiled, whole = (
                next(self._tiled([strip], each))[1].to("cpu", copy=True)
                for each in (tiling, tiling._replace(tile=max(height, width)))
            )
            labels = tiled.shape == whole.shape and not whole.is_floating_point()
            if not (agree(tiled, whole) or (labels and (tiled != whole).sum() <= _MOST_TIES)):
                raise ModelError(
                    f"Tiles and the whole disagree on {image.key!r}, so the model sees further "
                    f"than halo={self._settings.halo} or has another stride. Pass a larger halo= "
                    "and its stride=, or return the scores and leave both out."
                )
            telling |= max(height, width) > tiling.tile and not is_flat(whole)
        return telling

    def _tiled(self, images: Sequence[Piece], tiling: Tiling) -> Iterator[tuple[Piece, Any]]:
        places: dict[Piece, tuple[Piece, Mosaic, Tile]] = {}

        def cut(image: Piece) -> Iterator[Piece]:
            mosaic, source = Mosaic(tiling, image.geometry.size), image.image
            if len(mosaic.tiles) > 1:  # Decode it once, and not for each tile.
                source = EncodedImage(source.decode().reshape(-1).data, "raw", *source.shape[:2])
            for rows, columns in mosaic.tiles:
                window = image.geometry.crop(
                    rows.start, columns.start, (rows.length, columns.length)
                )
                piece = replace(image, image=source, geometry=window)
                places[piece] = image, mosaic, (rows, columns)
                yield piece

        batches = (
            batch
            for window in _windows(images)
            for batch in self._batches([piece for image in window for piece in cut(image)])
        )
        for piece, output in self._run(batches):
            image, mosaic, tile = places.pop(piece)
            # Labels take far less memory than scores, and suffice unless those get interpolated.
            final = output.shape[1:] == piece.geometry.size and not image.geometry.filters
            if self._settings.output == "label_map" and final and not tiling.blend:
                unmoved = Geometry.identity(piece.geometry.size)
                output = labels_of(output, unmoved, self._settings.threshold)
            if (whole := mosaic.add(tile, output)) is not None:
                yield image, whole


def _windows(images: Sequence[Piece]) -> Iterator[list[Piece]]:
    """RunLengthMask of images, with equal sizes next to each other."""
    window: list[Piece] = []
    filled = 0
    for image in sorted(images, key=lambda image: image.geometry.size):
        pixels = max(prod(image.geometry.size), prod(image.image.shape[:2]))
        if window and filled + pixels > _WINDOW_PIXELS:
            yield window
            window, filled = [], 0
        window.append(image)
        filled += pixels
    yield window
