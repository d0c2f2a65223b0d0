"""Cut samples into batches of similar shape, knowing nothing but their sizes."""

import numpy as np
from numpy.typing import ArrayLike

from ocl_ops.arrays import Array
from ocl_ops.errors import SettingError, whole_number

# Larger windows pad less; smaller ones vary a sample's companions more, and take less memory.
WINDOW_ROWS = 6144


def plan_batches(
    sizes: ArrayLike, *, batch_size: int | None = None, max_pixels: int | None = None, seed: int = 0
) -> list[list[int]]:
    """Shuffled batches that need little padding; usable as a DataLoader's `batch_sampler`.

    Args:
        sizes: (N,2) heights and widths.
        batch_size: The most samples in a batch. Without `max_pixels`, at most one has fewer.
        max_pixels: The most pixels in a padded batch. A larger image goes alone.

    Returns:
        Lists of indices into `sizes`, in which each index stands once.
    """
    check_limits(batch_size, max_pixels)
    sides = np.asarray(sizes)
    if sides.size == 0:
        return []
    if sides.ndim != 2 or sides.shape[1] != 2 or not ((sides >= 1) & (sides % 1 == 0)).all():
        raise SettingError("sizes must be (N,2) heights and widths, each a whole number above 0.")

    rng = np.random.default_rng(whole_number("seed", seed, minimum=0))
    count = len(sides)
    edges = window_edges(np.array([count]), np.array([count / WINDOW_ROWS]), batch_size or 1)
    batches = [
        window[batch]
        for window in np.split(rng.permutation(count), edges[1:-1])
        for batch in group_by_shape(sides[window].astype(np.int64), batch_size, max_pixels)
    ]
    return [batches[index].tolist() for index in rng.permutation(len(batches))]


def check_limits(batch_size: int | None, max_pixels: int | None) -> None:
    if batch_size is None and max_pixels is None:
        raise SettingError("Give batch_size, max_pixels or both.")
    for name, limit in (("batch_size", batch_size), ("max_pixels", max_pixels)):
        if limit is not None:
            whole_number(name, limit)


def window_edges(rows: Array, loads: Array, batch_size: int) -> list[int]:
    """Row numbers, from 0 to the end, that cut consecutive groups of rows into even windows.

    Group g has rows[g] rows and fills loads[g] of a window. All but the last window hold whole
    batches.
    """
    row_ends, load_ends = np.cumsum([0, *rows]), np.cumsum([0, *loads])
    even_loads = np.linspace(0, load_ends[-1], int(np.ceil(load_ends[-1])) + 1)[1:-1]
    inner = np.interp(even_loads, load_ends, row_ends).astype(np.int64) // batch_size * batch_size
    return sorted({0, *inner.tolist(), int(row_ends[-1])})


def group_by_shape(sizes: Array, batch_size: int | None, max_pixels: int | None) -> list[Array]:
    """Split (N,D) int64 sizes in two, again and again, where the least padding results.

    Equal sizes keep their order, so shuffle them first.
    """

    def capacity(areas: Array) -> Array:
        most = np.full(len(areas), batch_size or len(sizes))
        return most if max_pixels is None else np.clip(max_pixels // areas, 1, most)

    batches: list[Array] = []
    pending = [np.arange(len(sizes))]
    while pending:
        members = pending.pop()
        own = sizes[members]
        largest = own.max(axis=0)
        room = int(capacity(largest.prod(keepdims=True))[0])
        if len(members) <= room or (own == largest).all():
            batches += np.split(members, range(room, len(members), room))
            continue

        cuts = []
        before = np.arange(1, len(members))
        after = before[::-1]
        for axis in np.flatnonzero((own < largest).any(axis=0)):
            order = np.lexsort((*own.T, own[:, axis]))
            head = np.maximum.accumulate(own[order]).prod(axis=1)[:-1]
            tail = np.maximum.accumulate(own[order[::-1]]).prod(axis=1)[-2::-1]
            head_room = capacity(head)
            # One side must be whole batches. The longest head that fits in one always is.
            allowed = (before % head_room == 0) | (after % capacity(tail) == 0)
            allowed[np.count_nonzero(before <= head_room) - 1] = True
            pixels = np.where(allowed, before * head + after * tail, np.iinfo(np.int64).max)
            best = int(pixels.argmin())
            cuts.append((pixels[best], best + 1, order))
        _, cut, order = min(cuts, key=lambda candidate: int(candidate[0]))
        pending += [members[order[:cut]], members[order[cut:]]]
    return batches
