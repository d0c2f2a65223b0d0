"""A batch's geometries as arrays, so that little Python runs for each sample."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ocl_ops.arrays import Array, Size, edges_of
from ocl_ops.augment.geometry import Filter, Geometry, move_boxes

# Interpolation -> how far its weights reach, and whether it samples at a pixel's centre.
_KERNELS = {"nearest": (0, 0), "nearest-exact": (0, 1), "bilinear": (1, 1), "bicubic": (2, 1)}
_NO_RESIZE = Filter("nearest", False)


class Placement:
    def __init__(self, geometries: Sequence[Geometry]) -> None:
        self.geometries = geometries
        self.sizes = [geometry.size for geometry in geometries]
        # Sample b has stages[edges[b] : edges[b + 1]].
        self.edges = edges_of([len(each.rows) for each in geometries]).tolist()

    @property
    def largest(self) -> Size:
        heights, widths = zip(*self.sizes, strict=True)
        return max(heights), max(widths)

    @cached_property
    def stages(self) -> Array:
        """(S,3,6) int64: a Span of rows, one of columns, and the resize that leads to them.

        That last is its radius, whether it samples at centres, whether it antialiases, and zeros.
        """
        numbers: list[int] = []
        for rows, columns, filters in self.geometries:
            for row, column, resize in zip(rows, columns, (_NO_RESIZE, *filters), strict=True):
                numbers += (*row, *column, *_KERNELS[resize[0]], resize[1], 0, 0, 0)
        return np.fromiter(numbers, np.int64, len(numbers)).reshape(-1, 3, 6)

    def stages_of(self, sample: int) -> Array:
        return self.stages[self.edges[sample] : self.edges[sample + 1]]

    def move_boxes(self, boxes: Array, counts: Sequence[int] | Array) -> Array:
        """(N,4): each sample's `count` boxes in turn."""
        return move_boxes(boxes, self._lines.repeat(counts, axis=0))

    @cached_property
    def _lines(self) -> Array:
        numbers = [n for geometry in self.geometries for line in geometry.lines() for n in line]
        return np.fromiter(numbers, float, len(numbers)).reshape(-1, 2, 4)
