"""Masks after they have moved, in the form that is quickest to paint."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, edges_of
from ocl_ops.codecs.run_length import RunLengthMask, as_bits


class MaskSpans:
    """An (...,H,W,1) array that holds `background`, except on spans of its rows.

    Attributes:
        spans: (N,5) int32: a plane, a row, the first column, one past the last, and a place in
            `values`. No two overlap.
    """

    __slots__ = ("background", "shape", "spans", "values")

    def __init__(self, shape: tuple[int, ...], spans: Array, values: Array, background: int):
        self.shape, self.spans, self.values, self.background = shape, spans, values, background

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "MaskSpans":
        """Distinct entries of the first axis."""
        planes = np.arange(prod(self.shape[:-3])).reshape(self.shape[:-3])
        chosen, places = planes[rows], np.full(planes.size, -1)
        places[chosen.ravel()] = np.arange(chosen.size)
        return self._renumbered(places, chosen.shape)

    @classmethod
    def join(cls, parts: Sequence["MaskSpans"], *, stacked: bool) -> "MaskSpans":
        """One after another along the first axis if `stacked`; otherwise side by side."""
        if not stacked:
            return cls.at_planes(parts, [0] * len(parts), parts[0].shape[:-1])
        firsts = edges_of([prod(part.shape[:-3]) for part in parts])[:-1]
        return cls.at_planes(parts, firsts, (sum(map(len, parts)), *parts[0].shape[1:-1]))

    @classmethod
    def at_planes(cls, parts: Sequence[Any], firsts: Any, shape: tuple[int, ...]) -> "MaskSpans":
        """One (...,H,W) in which each part's planes begin at its number in `firsts`."""
        spans, counts = np.concatenate([p.spans for p in parts]), [len(p.spans) for p in parts]
        spans[:, 4] += edges_of([len(part.values) for part in parts])[:-1].repeat(counts)
        spans[:, 0] += np.repeat(firsts, counts)
        values = np.concatenate([part.values for part in parts])
        return cls((*shape, 1), spans, values, parts[0].background)

    def padded(self, leading: tuple[int, ...]) -> "MaskSpans":
        """The same planes, at the start of longer leading axes."""
        own = self.shape[:-3]
        if own[1:] == leading[1:]:
            return self
        places = np.arange(prod(leading)).reshape(leading)[tuple(map(slice, own))]
        return self._renumbered(places.ravel(), leading)

    def without(self, hidden: Array) -> "MaskSpans":
        """With background on an (H,W) bool."""
        from ocl_ops.transforms.span_kernels import subtract

        spans = subtract(self.spans, hidden)
        return MaskSpans(self.shape, spans, self.values, self.background)

    def bounds(self) -> Array:
        """(...,4) int64 x1,y1,x2,y2 around each plane's spans; 0 if it has none."""
        from ocl_ops.transforms.span_kernels import bounds

        return bounds(self.spans, prod(self.shape[:-3])).reshape(*self.shape[:-3], 4)

    def areas(self) -> Array:
        """(...) the pixels in each plane's spans."""
        planes, _, starts, stops, _ = self.spans.T
        return np.bincount(planes, stops - starts, prod(self.shape[:-3])).reshape(self.shape[:-3])

    def union(self) -> Array:
        """(H,W) bool: the pixels that any plane has a span on."""
        spans, canvas = self.spans.copy(), np.empty(self.shape[-3:-1], bool)
        spans[:, 0] = 0
        MaskSpans(self.shape[-3:], spans, np.ones(len(self.values), bool), 0).paint(canvas)
        return canvas

    def paint(self, canvas: Array, *, is_sparse: bool = False) -> None:
        """Fill all of a contiguous (...,H,W) that is at least as large, but for its middle axes."""
        from ocl_ops.transforms.span_kernels import paint

        planes = as_bits(canvas).reshape(-1, *canvas.shape[-2:])
        values = as_bits(self.values.astype(canvas.dtype))
        fill = as_bits(np.array([self.background], canvas.dtype))[0] if self.background else 0
        paint(planes, self.spans, values, planes.dtype.type(fill), is_sparse)

    def flat_ranges(self, height: int, width: int) -> tuple[Array, Array, Array]:
        """Each span's start and stop in flat planes of this size, and its value."""
        planes, rows, starts, stops, runs = self.spans.T.astype(np.int64)
        firsts = (planes * height + rows) * width
        return firsts + starts, firsts + stops, self.values[runs]

    def to_runs(self, dtype: Any) -> RunLengthMask:
        starts, stops, values = self.flat_ranges(*self.shape[-3:-1])
        area = prod(self.shape[-3:])
        edges = np.unique(np.concatenate([starts, stops, np.arange(0, prod(self.shape) + 1, area)]))
        painted = np.full(len(edges) - 1, self.background, dtype)
        painted[np.searchsorted(edges, starts)] = values
        return RunLengthMask(self.shape, np.diff(edges).astype(np.uint32), painted)

    def _renumbered(self, places: Array, leading: tuple[int, ...]) -> "MaskSpans":
        from ocl_ops.transforms.span_kernels import renumber

        spans = renumber(self.spans, places)
        return MaskSpans((*leading, *self.shape[-3:]), spans, self.values, self.background)
