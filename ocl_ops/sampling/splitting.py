"""The loop that splits samples in two, again and again, where the least padding results."""

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.jit import kernel


@kernel
def split_by_shape(
    sizes: Array, orders: Array, batch_size: int, max_pixels: int, noise: Array, starts: Array
) -> None:
    """Rearrange `orders` into batches, and set the (N,) `starts` where one begins.

    Args:
        sizes: (N,3) int64 frames, heights and widths.
        orders: (3,N) the samples, sorted along each axis.
        noise: Factors for the padding of the cuts that are weighed, used in turn.
    """
    count, axes = sizes.shape
    pending = np.empty((count + 1, 2), np.int64)
    heads, tails = np.empty((2, count), np.int64), np.empty((2, count), np.int64)
    goes_first, moved = np.empty(count, np.bool_), np.empty(count, np.int64)
    pending[0, 0], pending[0, 1], waiting, weighed = 0, count, 1, 0
    while waiting:
        waiting -= 1
        low, high = pending[waiting, 0], pending[waiting, 1]
        length, least, best_axis, cut = high - low, np.inf, -1, 0
        room = _room(_pixels(sizes, orders[0, low]), batch_size, max_pixels)
        for axis in range(axes):
            order = orders[axis, low:high]
            if sizes[order[0], axis] == sizes[order[-1], axis]:
                continue
            unpadded = _grow(sizes, order, batch_size, max_pixels, heads)
            room = heads[1, length - 1]
            if length <= room:
                break
            _grow(sizes, order[::-1], batch_size, max_pixels, tails)
            for before in range(1, length):
                after, head_room = length - before, heads[1, before - 1]
                padding = before * heads[0, before - 1] + after * tails[0, after - 1] - unpadded
                if padding >= least:
                    continue
                # One side must be whole batches. The longest head that fits in one always is.
                fits, fits_more = before <= head_room, before < heads[1, before]
                whole = before % head_room == 0 or after % tails[1, after - 1] == 0
                if whole or (fits and not fits_more):
                    weighed = (weighed + 1) % len(noise)
                    if padding * noise[weighed] < least:
                        least, best_axis, cut = padding * noise[weighed], axis, before
        if best_axis < 0:
            for start in range(low, high, room):
                starts[start] = True
            continue
        for place in range(low, high):
            goes_first[orders[best_axis, place]] = place < low + cut
        for axis in range(axes):
            _partition(orders[axis, low:high], goes_first, moved)
        pending[waiting, 1] = pending[waiting + 1, 0] = low + cut
        pending[waiting + 1, 1] = high
        waiting += 2


@kernel
def split_in_order(sizes: Array, batch_size: int, max_pixels: int, starts: Array) -> None:
    """Set the (N,) `starts` so that each batch takes the next samples for as long as they fit."""
    largest, held = np.empty((1, sizes.shape[1]), np.int64), 0
    for sample in range(len(sizes)):
        for axis in range(sizes.shape[1]):
            largest[0, axis] = max(largest[0, axis], sizes[sample, axis])
        if not held or held >= _room(_pixels(largest, 0), batch_size, max_pixels):
            starts[sample], held = True, 0
            for axis in range(sizes.shape[1]):
                largest[0, axis] = sizes[sample, axis]
        held += 1


@kernel
def _grow(sizes: Array, order: Array, batch_size: int, max_pixels: int, out: Array) -> int:
    """For each prefix of `order`, put its padded size and how many of that fit in `out`'s rows.

    Returns the pixels of all, without padding.
    """
    frames = height = width = padded = room = unpadded = 0
    for place in range(len(order)):
        sample = order[place]
        frames = max(frames, sizes[sample, 0])
        height, width = max(height, sizes[sample, 1]), max(width, sizes[sample, 2])
        if frames * height * width != padded:
            padded = frames * height * width
            room = _room(padded, batch_size, max_pixels)
        out[0, place], out[1, place] = padded, room
        unpadded += _pixels(sizes, sample)
    return unpadded


@kernel
def _partition(order: Array, goes_first: Array, moved: Array) -> None:
    first = second = 0
    for place in range(len(order)):
        sample = order[place]
        order[first] = moved[second] = sample
        first += goes_first[sample]
        second += 1 - goes_first[sample]
    for place in range(second):
        order[first + place] = moved[place]


@kernel
def _pixels(sizes: Array, sample: int) -> int:
    pixels: int = sizes[sample, 0] * sizes[sample, 1] * sizes[sample, 2]
    return pixels


@kernel
def _room(pixels: int, batch_size: int, max_pixels: int) -> int:
    return min(max(max_pixels // pixels, 1), batch_size)
