"""Cut an image into overlapping tiles, and stitch the model's maps of them."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ocl_ops.arrays import Size

# A sliver at the border could be less than the model takes.
_SHORTEST = 64


class Cut(NamedTuple):
    """A tile along one axis. Its output begins at cell `origin`, and is exact on cells `own`."""

    start: int
    length: int
    origin: int
    own: slice


@dataclass(frozen=True)
class Axis:
    """How a model's output cells follow its input's pixels, along one axis.

    Attributes:
        stride, cells: Moving the input by `stride` pixels just moves the output, by `cells`.
        before, after: How many cells at a tile's start and end depend on pixels outside it.
    """

    stride: int
    cells: int
    before: int
    after: int

    @property
    def overlap(self) -> int:
        """Pixels that neighbouring tiles share, at least; a multiple of the stride."""
        return -(-(self.before + self.after) // self.cells) * self.stride

    @property
    def smallest_tile(self) -> int:
        return self.overlap + 2 * self.stride - 1

    def cuts(self, size: int, tile: int, *, equal: bool = False) -> list[Cut]:
        """Tiles of at most `tile` pixels. Unless they must be `equal`, the last may be short.

        Each starts on the stride and has the image's remainder by it, so that every layer rounds
        sizes as it would for the whole image.
        """
        if size <= tile:
            return [Cut(0, size, 0, slice(0, None))]
        length = tile - (tile - size) % self.stride
        step = length - length % self.stride - self.overlap
        starts = list(range(0, size - length + step, step))
        ends = [self._cell(start) + self.before for start in starts[1:]]
        shortest = length if equal else min(length, max(2 * self.stride, _SHORTEST))
        starts[-1] = min(starts[-1], (size - shortest) // self.stride * self.stride)
        return [
            Cut(start, min(length, size - start), self._cell(start), slice(first, end))
            for start, first, end in zip(starts, [0, *ends], [*ends, None], strict=True)
        ]

    def total_cells(self, size: int, cut: Cut, own_cells: int) -> int:
        """The length of the whole image's output, from that of any one tile."""
        return self._cell(size - cut.length) + own_cells

    def _cell(self, pixel: int) -> int:
        return pixel // self.stride * self.cells


Tile = tuple[Cut, Cut]


class Tiling(NamedTuple):
    """`blend` fades tiles into each other, for a model that cannot be tiled exactly.

    It is not `proven` if the model's map of the probe was flat, so that any tiles would agree.
    """

    tile: int
    rows: Axis
    columns: Axis
    blend: bool = False
    proven: bool = True


class Stitcher:
    """One image's `tiles`, and the map that their outputs fill, on the CPU."""

    def __init__(self, tiling: Tiling, size: Size) -> None:
        self._axes, self._blend, self._size = (tiling.rows, tiling.columns), tiling.blend, size
        rows, columns = (
            axis.cuts(length, tiling.tile, equal=tiling.blend)
            for axis, length in zip(self._axes, size, strict=True)
        )
        self.tiles: list[Tile] = list(product(rows, columns))
        self._missing = len(self.tiles)
        self._canvas = self._weights = torch.empty(0)

    def add(self, tile: Tile, output: Tensor) -> Tensor | None:
        """Take a tile's (C,h,w) output. The last one to come gives the whole (C,H,W) map."""
        if len(self.tiles) == 1:
            return output
        blend = self._blend and output.is_floating_point()  # Labels have no average.
        if self._missing == len(self.tiles):
            shape = list(map(Axis.total_cells, self._axes, self._size, tile, output.shape[1:]))
            self._canvas = torch.zeros(len(output), *shape, dtype=output.dtype)
            self._weights = torch.zeros(shape if blend else 0)
        (rows, columns), (_, height, width) = tile, output.shape
        if blend:
            place = slice(rows.origin, rows.origin + height)
            across = slice(columns.origin, columns.origin + width)
            weights = torch.outer(*map(_ramp, self._axes, (height, width)))
            self._canvas[:, place, across] += output.cpu() * weights
            self._weights[place, across] += weights
        else:
            self._canvas[:, rows.own, columns.own] = output[:, _inside(rows), _inside(columns)]
        self._missing -= 1
        if self._missing:
            return None
        whole, self._canvas = self._canvas, torch.empty(0)
        return whole.div_(self._weights) if blend else whole


def _inside(cut: Cut) -> slice:
    return slice(
        cut.own.start - cut.origin, None if cut.own.stop is None else cut.own.stop - cut.origin
    )


def _ramp(axis: Axis, length: int) -> Tensor:
    """(length,) weights in (0,1] that rise across the overlap, from both ends."""
    inward = torch.arange(1, length + 1)
    return (torch.minimum(inward, inward.flip(0)) / (axis.before + axis.after + 1)).clamp(max=1)
