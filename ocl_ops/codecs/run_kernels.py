"""The loops over runs. Where only equality matters, values arrive as unsigned integers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from ocl_ops.arrays import Array
from ocl_ops.jit import kernel

_BLOCK = 64


@intrinsic  # type: ignore[untyped-decorator]
def _changes(_: Any, flat: Any, at: Any) -> Any:
    """A uint64 whose bit i says whether flat[at + i] differs from the element after it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(flat)(context, builder, values[0]).data
        block = ir.VectorType(ir.IntType(flat.dtype.bitwidth), _BLOCK).as_pointer()
        places = (builder.gep(data, [builder.add(values[1], values[1].type(i))]) for i in (0, 1))
        here, after = (builder.load(builder.bitcast(place, block), align=1) for place in places)
        return builder.bitcast(builder.icmp_unsigned("!=", here, after), ir.IntType(_BLOCK))

    return types.uint64(flat, at), generate


@kernel
def encode(flat: Array, area: int) -> tuple[Array, Array]:
    """Contiguous planes of `area` elements -> the lengths and values of their runs."""
    ends, count = np.empty(4096, np.int64), 0
    for start in range(0, len(flat), max(area, 1)):
        at, last = start, start + area - 1
        while at <= last:
            if count + 2 * _BLOCK > len(ends):
                ends = np.concatenate((ends, np.empty_like(ends)))
            at, count = _find_ends(flat, at, last, ends, count)
    lengths, values, previous = np.empty(count, np.uint32), np.empty(count, flat.dtype), 0
    for run in range(count):
        lengths[run], values[run], previous = ends[run] - previous, flat[previous], ends[run]
    return lengths, values


@kernel
def _find_ends(flat: Array, at: int, last: int, ends: Array, count: int) -> tuple[int, int]:
    """Note where runs end, up to element `last` or until `ends` is nearly full."""
    while count + 2 * _BLOCK <= len(ends):
        if at + _BLOCK > last:
            for position in range(at, last + 1):
                if position == last or flat[position] != flat[position + 1]:
                    ends[count] = position + 1
                    count += 1
            return last + 1, count
        changes = _changes(flat, at)
        while changes:
            ends[count] = at + np.int64(trailing_zeros(changes)) + 1
            count, changes = count + 1, changes & (changes - np.uint64(1))
        at += _BLOCK
    return at, count


@kernel
def decode(flat: Array, lengths: Array, values: Array) -> None:
    """Write the non-zero runs into zeros."""
    position = 0
    for run in range(len(lengths)):
        value = values[run]
        if value:
            pixels = flat[position : position + lengths[run]]
            for i in range(len(pixels)):
                pixels[i] = value
        position += lengths[run]


@kernel
def planes_of(lengths: Array, area: int) -> Array:
    planes, plane, position = np.empty(len(lengths), np.int64), 0, 0
    for run in range(len(lengths)):
        planes[run], position = plane, position + lengths[run]
        if position == area:
            plane, position = plane + 1, 0
    return planes


@kernel
def split(
    lengths: Array, values: Array, targets: Array, area: int, frames: int, count: int
) -> tuple[Array, Array]:
    """Deal each frame's runs out to its `count` planes, with zeros between them."""
    places = np.zeros(frames * count + 1, np.int64)
    new_lengths, new_values = lengths[:0].copy(), values[:0].copy()
    for writing in (False, True):  # The first pass only counts each plane's runs.
        filled = np.zeros(frames * count, np.int64)
        first = position = 0
        for run in range(len(lengths)):
            if targets[run] >= 0:
                plane = first + targets[run]
                gap, at = position - filled[plane], places[plane]
                if writing:
                    new_lengths[at] = gap
                    new_lengths[at + (gap > 0)] = lengths[run]
                    new_values[at + (gap > 0)] = values[run]
                places[plane], filled[plane] = at + 1 + (gap > 0), position + lengths[run]
            position += lengths[run]
            if position == area:
                first, position = first + count, 0
        total = 0
        for plane in range(frames * count):
            if not writing:
                places[plane], total = total, total + places[plane] + (filled[plane] < area)
            elif filled[plane] < area:
                new_lengths[places[plane]] = area - filled[plane]
        if not writing:
            new_lengths, new_values = np.empty(total, np.uint32), np.zeros(total, values.dtype)
    return new_lengths, new_values


@kernel
def keep_largest(
    largest: Array, winners: Array, lengths: Array, values: Array, count: int, skip_zeros: bool
) -> None:
    """For each frame of `count` planes, put the maximum in zeroed (F,A) `largest`.

    Unless `winners` is empty, it gets the first plane that has that value.
    """
    frame = plane = position = 0
    for run in range(len(lengths)):
        value, stop = values[run], position + lengths[run]
        if value or not skip_zeros:
            best = largest[frame, position:stop]
            if winners.size:
                owners = winners[frame, position:stop]
                for i in range(len(best)):
                    owners[i] = plane if value > best[i] and plane else owners[i]
            for i in range(len(best)):
                best[i] = max(best[i], value) if plane else value
        position = stop
        if position == largest.shape[1]:
            plane, position = plane + 1, 0
            if plane == count:
                frame, plane = frame + 1, 0


@kernel
def cut(lengths: Array, wanted: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Cut the wanted runs of several planes at one's `ends`: new lengths, and both parents."""
    pieces, own, other = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.int64)
    for writing in (False, True):  # The first pass only counts the pieces.
        count = position = under = 0
        for run in range(len(lengths)):
            stop = position + lengths[run]
            while position < stop:
                while wanted[run] and ends[under] <= position:
                    stride = 32 if under + 32 < len(ends) and ends[under + 32] <= position else 1
                    under += stride
                end = min(ends[under], stop) if wanted[run] else stop
                if writing:
                    pieces[count], own[count], other[count] = end - position, run, under
                count, position = count + 1, end
            if position == ends[-1]:
                position = under = 0
        if not writing:
            pieces = np.empty(count, np.uint32)
            own, other = np.empty(count, np.int64), np.empty(count, np.int64)
    return pieces, own, other


@kernel
def vote(votes: Array, lengths: Array, choices: Array, area: int) -> None:
    """Add each run's length to votes[its plane, its choice], unless that is 0."""
    plane = position = 0
    for run in range(len(lengths)):
        if choices[run]:
            votes[plane, choices[run]] += lengths[run]
        position += lengths[run]
        if position == area:
            plane, position = plane + 1, 0


@kernel
def bound(boxes: Array, lengths: Array, counted: Array, height: int, width: int) -> None:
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
