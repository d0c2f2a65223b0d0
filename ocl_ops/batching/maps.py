"""Draw masks, dense maps and flow into their place in a batch, by the nearest pixel."""

from math import prod

import numpy as np

from ocl_ops.augment.geometry import Geometry
from ocl_ops.fields.run_kernels import paint
from ocl_ops.fields.runs import Runs, as_bits
from ocl_ops.fields.types import Array

_NO_SPANS = np.empty((3, 0), np.int64)


def draw_runs(canvas: Array, runs: Runs, geometry: Geometry, kept: Array | None, fill: int) -> None:
    """Onto (...,h,w), which already holds `fill`. `kept` chooses among the first axis."""
    arguments = _painting(canvas.shape, canvas.dtype, runs, geometry, kept, fill)
    paint(as_bits(canvas).reshape(-1), _NO_SPANS, *arguments)


def run_spans(
    shape: tuple[int, ...],
    dtype: np.dtype,
    runs: Runs,
    geometry: Geometry,
    kept: Array | None,
    fill: int,
) -> Array:
    """What `draw_runs` would paint on such a canvas: (3,N) flat starts, stops and values' bits."""
    arguments, nowhere = (
        _painting(shape, dtype, runs, geometry, kept, fill),
        as_bits(np.empty(0, dtype)),
    )
    spans = np.empty((3, paint(nowhere, _NO_SPANS, *arguments)), np.int64)
    paint(nowhere, spans, *arguments)
    return spans


def _painting(
    shape: tuple[int, ...],
    dtype: np.dtype,
    runs: Runs,
    geometry: Geometry,
    kept: Array | None,
    fill: int,
) -> tuple[Array, Array, Array, int, int, Array, Array]:
    geometry.check_source(runs.shape)
    leading, starts = runs.shape[:-3], np.arange(prod(shape[:-2])) * (shape[-2] * shape[-1])
    if kept is not None or len(leading) > 1:
        places = starts.reshape(shape[:-2])
        rows = np.arange(leading[0]) if kept is None else kept
        starts = np.full(leading, -1)
        starts[rows] = places[tuple(map(slice, (len(rows), *leading[1:])))]
    values = as_bits(runs.values.astype(dtype, copy=False))
    background = as_bits(np.array([fill], dtype))[0]
    return starts.ravel(), runs.lengths, values, background, shape[-1], *geometry.pixel_edges()


def draw_dense(canvas: Array, value: Array, geometry: Geometry, *, is_flow: bool) -> None:
    """(...,H,W,C) onto (...,C,h,w). Flow's vectors stretch and turn as the image does."""
    (top, rows), (left, columns) = map(_sources, geometry.pixel_edges())
    moved = value.take(rows, -3).take(columns, -2)
    if is_flow:
        moved *= np.array(geometry.scales(), np.float32)
    moved = np.moveaxis(moved, -1, -3)
    canvas[..., top:, left:][tuple(map(slice, moved.shape))] = moved


def _sources(edges: Array) -> tuple[int, Array]:
    """The first output pixel that shows the source, and the source pixel of each from there."""
    pixels = np.repeat(np.arange(len(edges) - 1), np.abs(np.diff(edges)))
    return int(edges.min()), pixels if edges[0] <= edges[-1] else pixels[::-1]
