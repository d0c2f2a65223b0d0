"""The loops over runs. Values arrive as unsigned integers, whatever they mean."""

import numpy as np

from ocl_ops.fields.jit import kernel
from ocl_ops.fields.types import Array

_BLOCK = 128


@kernel
def find_run_starts(planes: Array) -> Array:
    """(P,A) -> flat int64 positions at which a plane starts or the value changes."""
    count, area = planes.shape
    starts = np.empty(1024, np.int64)
    found = 0
    for index in range(count):
        plane = planes[index]
        for first in range(0, area, _BLOCK):
            if found + _BLOCK + 1 > len(starts):
                starts = np.concatenate((starts, np.empty_like(starts)))
            if first == 0:
                starts[found] = index * area
                found += 1
            block = plane[first : first + _BLOCK + 1]
            # Most blocks hold one value, and this test compiles to a few vector instructions.
            changed = False
            for i in range(len(block) - 1):
                changed |= block[i] != block[i + 1]
            if changed:
                for i in range(len(block) - 1):
                    starts[found] = index * area + first + i + 1
                    found += block[i] != block[i + 1]
    return starts[:found]


@kernel
def fill_runs(flat: Array, starts: Array, lengths: Array, values: Array) -> None:
    """Write each run into a 1-D array, later ones over earlier ones."""
    for run in range(len(starts)):
        flat[starts[run] : starts[run] + lengths[run]] = values[run]


@kernel
def cut_runs(lengths: Array, plane_lengths: Array, planes: int) -> tuple[Array, Array, Array]:
    """Cut the runs of several planes at those of one: new lengths, and both parents of each."""
    most = len(lengths) + planes * len(plane_lengths)
    pieces, own, other = (
        np.empty(most, np.uint32),
        np.empty(most, np.int64),
        np.empty(most, np.int64),
    )
    count, under, room = 0, -1, 0
    for run in range(len(lengths)):
        left = np.int64(lengths[run])
        while left:
            if room == 0:
                under = under + 1 if under + 1 < len(plane_lengths) else 0
                room = plane_lengths[under]
            piece = min(left, room)
            pieces[count], own[count], other[count] = piece, run, under
            count, left, room = count + 1, left - piece, room - piece
    return pieces[:count], own[:count], other[:count]


@kernel
def bound_runs(boxes: Array, lengths: Array, counted: Array, height: int, width: int) -> None:
    """Grow each plane's row of zeroed (P,4) boxes around its counted runs."""
    plane = position = 0
    for run in range(len(lengths)):
        start, position = position, position + lengths[run]
        if counted[run]:
            top, bottom = start // width, (position - 1) // width + 1
            left, right = start - top * width, position - top * width
            if right > width:  # It goes on in the next row, so it touches both sides.
                left, right = 0, width
            box = boxes[plane]
            if box[2] == 0:
                box[0], box[1] = left, top
            box[0], box[2], box[3] = min(box[0], left), max(box[2], right), bottom
        if position == height * width:
            plane, position = plane + 1, 0


@kernel
def paint_runs(
    canvas: Array,
    targets: Array,
    lengths: Array,
    values: Array,
    background: int,
    row_edges: Array,
    column_edges: Array,
) -> None:
    """Paint planes of H x W runs onto (P,h,w), which already holds `background`.

    Plane p goes to canvas[targets[p]], or nowhere if that is negative. The (H+1,) and (W+1,)
    edges say where each pixel boundary lands, which covers resizing, cropping and flipping.
    """
    height, width = len(row_edges) - 1, len(column_edges) - 1
    plane = y = x = 0
    for run in range(len(lengths)):
        value, left = values[run], np.int64(lengths[run])
        shows = value != background and targets[plane] >= 0
        while left:  # One row at a time, which is quicker than dividing.
            stop = min(x + left, width)
            if shows:
                top, bottom = row_edges[y], row_edges[y + 1]
                a, b = column_edges[x], column_edges[stop]
                for row in range(min(top, bottom), max(top, bottom)):
                    canvas[targets[plane], row, min(a, b) : max(a, b)] = value
            left, x = left - (stop - x), stop
            if x == width:
                y, x = y + 1, 0
        if y == height:
            plane, y = plane + 1, 0
