"""Draw masks, dense maps and flow into their place in a batch, by the nearest pixel."""

from math import prod
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, edges_of
from ocl_ops.codecs.run_length import as_bits
from ocl_ops.jit import kernel
from ocl_ops.render.column import Column
from ocl_ops.render.placement import Placement
from ocl_ops.render.vectors import LINE, clear_line

_NO_SPANS = np.empty((3, 0), np.int64)


class Masks:
    """A batch's runs, end to end, and where their planes go in an array of this shape."""

    def __init__(self, column: Column, shape: tuple[int, ...], *, packed: bool) -> None:
        self.shape, self.dtype, self.fill = shape, column.dtype, column.kind.fill
        self.sample_count, area = len(column.values), shape[-2] * shape[-1]
        present, run_counts, leading = [], [], []
        for runs, geometry in zip(column.values, column.placement.geometries, strict=True):
            if runs is not None:
                geometry.check_source(runs.shape)
                present.append(runs)
            run_counts.append(0 if runs is None else len(runs.lengths))
            # The first axis says whether there are any planes.
            leading.append((0,) * (column.kind.ndim - 2) if runs is None else (1, *runs.shape[:-3]))
        plane_edges, places, canvas_edges = _places(np.array(leading), column, shape[:-2], packed)
        edges = edges_of(run_counts), plane_edges, column.placement.edges, canvas_edges * area
        lengths = np.concatenate([np.empty(0, np.uint32), *(each.lengths for each in present)])
        values = np.concatenate([np.empty(0, self.dtype), *(each.values for each in present)])
        self._arguments = (
            np.array(edges),
            places * area,
            lengths,
            as_bits(values.astype(self.dtype, copy=False)),
            column.placement.stages,
            as_bits(np.array([self.fill], self.dtype))[0],
            shape[-1],
            column.kind.role == "masks" and not self.fill,
        )

    def draw(self, batch: Array, first: int, stop: int) -> None:
        """Fill all of these samples' parts of the batch."""
        _paint_samples(as_bits(batch).reshape(-1), _NO_SPANS, first, stop, *self._arguments)

    def spans(self) -> Array:
        """What `draw` would paint over the fill: (3,N) flat starts, stops and values' bits."""
        nowhere = as_bits(np.empty(0, self.dtype))
        arguments = 0, self.sample_count, *self._arguments
        spans = np.empty((3, _paint_samples(nowhere, _NO_SPANS, *arguments)), np.int64)
        _paint_samples(nowhere, spans, *arguments)
        return spans


def _places(
    leading: Array, column: Column, shape: tuple[int, ...], packed: bool
) -> tuple[Array, Array, Array]:
    """From (B,D) numbers of planes along each axis, those planes' places in a batch of `shape`.

    Gives (B+1,) edges of the samples' planes, each plane's place or -1, and (B+1,) edges of the
    samples' places.
    """
    counts, objects = leading.prod(axis=1), column.objects
    edges, owners = edges_of(counts), np.repeat(np.arange(len(counts)), counts)
    rest, places, stride = np.arange(edges[-1]) - edges[owners], np.zeros_like(owners), 1
    for axis in range(-1, -leading.shape[1] + (objects is not None), -1):
        rest, index = np.divmod(rest, leading[owners, axis])
        places, stride = places + index * stride, stride * shape[axis]
    if objects and packed:
        canvas_edges = objects.kept_before[objects.edges] * stride
    else:
        canvas_edges = np.arange(len(counts) + 1) * prod(shape[1:])
    places = places + canvas_edges[owners]
    if objects:  # What is left of a plane's number is that of its object.
        firsts = objects.edges[owners]
        rows = objects.kept_before[firsts + rest] - objects.kept_before[firsts]
        places = np.where(objects.kept[firsts + rest], places + rows * stride, -1)
    return edges, places, canvas_edges


@kernel
def _paint_samples(
    flat: Array,
    spans: Array,
    first: int,
    stop: int,
    edges: Array,
    starts: Array,
    lengths: Array,
    values: Array,
    stages: Array,
    fill: int,
    stride: int,
    is_sparse: bool,
) -> int:
    """Fill and paint a flat canvas, or note what to paint in (3,N) `spans`. Gives N.

    Either may be empty. The (4,B+1) `edges` share runs, planes, stages and canvas among samples.
    """
    count: Any = np.int64(0)  # Numba would compile a call anew for each literal number.
    for b in range(first, stop):
        runs, planes = slice(edges[0, b], edges[0, b + 1]), slice(edges[1, b], edges[1, b + 1])
        own, canvas = stages[edges[2, b] : edges[2, b + 1]], flat[edges[3, b] : edges[3, b + 1]]
        if is_sparse:
            _clear(canvas)
        else:  # Most of it is about to be painted, and is best found in the cache.
            canvas[:] = fill
        if edges[0, b] < edges[0, b + 1]:
            rows, columns = _pixel_edges(own[:, 0]), _pixel_edges(own[:, 1])
            count = _paint(
                flat,
                spans,
                count,
                starts[planes],
                lengths[runs],
                values[runs],
                fill,
                stride,
                rows,
                columns,
            )
    return int(count)


@kernel
def _clear(flat: Array) -> None:
    step = LINE // flat.itemsize
    first = min(int(-np.int64(flat.ctypes.data) % LINE) // flat.itemsize, len(flat))
    stop = len(flat) - (len(flat) - first) % step
    flat[:first], flat[stop:] = 0, 0
    for at in range(first, stop, step):
        clear_line(flat, at)


@kernel
def _paint(
    flat: Array,
    spans: Array,
    count: int,
    starts: Array,
    lengths: Array,
    values: Array,
    background: int,
    stride: int,
    row_edges: Array,
    column_edges: Array,
) -> int:
    """One sample's planes of H x W runs, but for runs of `background`.

    Plane p begins at starts[p], or nowhere if that is negative, and its rows are `stride` apart.
    """
    height, width = len(row_edges) - 1, len(column_edges) - 1
    plane = y = x = 0
    for run in range(len(lengths)):
        value = values[run]
        left: Any = np.int64(lengths[run])
        shows = value != background and starts[plane] >= 0
        if not shows and left > 4 * width:
            y, x, left = y + (x + left) // width, (x + left) % width, 0
        while left:  # One row at a time, which is quicker than dividing.
            stop = min(x + left, width)
            a, b = column_edges[x], column_edges[stop]
            if shows and a != b:
                top, bottom = row_edges[y], row_edges[y + 1]
                for row in range(min(top, bottom), max(top, bottom)):
                    first = starts[plane] + row * stride + min(a, b)
                    flat[first : first + abs(b - a)] = value
                    if count < spans.shape[1]:
                        spans[0, count], spans[1, count] = first, first + abs(b - a)
                        spans[2, count] = value
                    count += 1
            left, x = left - (stop - x), stop
            if x == width:
                y, x = y + 1, 0
        if y == height:
            plane, y = plane + 1, 0
    return count


@kernel
def _pixel_edges(spans: Array) -> Array:
    """Where nearest-exact sampling puts each edge of the source, from (S,6) spans of one axis."""
    length = spans[0, 0]
    edges = np.arange(length + 1)
    for span in spans:
        source, new_length, sign, offset, low, high = span
        for i in range(len(edges)):
            edge = edges[i]
            if source != length:  # The first resized pixel whose centre is at or past the edge.
                edge = (2 * source * edge + length - 1) // (2 * length)
            edges[i] = min(max(sign * edge + offset, low), high)
        length = new_length
    return edges


def draw_dense(canvas: Array, value: Array, placement: Placement, b: int, *, is_flow: bool) -> None:
    """Sample b's (...,H,W,C) onto (...,C,h,w). Flow's vectors stretch and turn with the image."""
    stages = placement.stages_of(b)
    (top, rows), (left, columns) = (_sources(_pixel_edges(stages[:, axis])) for axis in (0, 1))
    moved = value.take(rows, -3).take(columns, -2)
    if is_flow:
        moved *= np.array(placement.geometries[b].scales(), np.float32)
    moved = np.moveaxis(moved, -1, -3)
    canvas[..., top:, left:][tuple(map(slice, moved.shape))] = moved


def _sources(edges: Array) -> tuple[int, Array]:
    """The first output pixel that shows the source, and the source pixel of each from there."""
    pixels = np.repeat(np.arange(len(edges) - 1), np.abs(np.diff(edges)))
    return int(edges.min()), pixels if edges[0] <= edges[-1] else pixels[::-1]
