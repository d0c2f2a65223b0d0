"""Cut an epoch into windows: the stretches of a store that are in memory together."""

from typing import NamedTuple

import numpy as np

from ocl_ops.sampling.bucketing import WINDOW_ROWS, window_edges
from ocl_ops.store.store import Store

WINDOW_BYTES = 192 << 20


class Piece(NamedTuple):
    """Rows `start:stop` of one row group of one file."""

    file: str
    group: int
    start: int
    stop: int


def plan_windows(
    store: Store, batch_size: int, window_bytes: int, seed: int | None, epoch: int
) -> list[list[Piece]]:
    """Windows that hold each row once, in the order of shuffled row groups if there is a `seed`."""
    groups = [
        (part.name, index, rows, size * held)
        for part, held in zip(store.parts, _shares_held(store), strict=True)
        for index, (rows, size) in enumerate(part.row_groups)
    ]
    if seed is not None:
        order = np.random.default_rng([seed, epoch]).permutation(len(groups))
        groups = [groups[index] for index in order]
    rows, sizes = np.array([group[2:] for group in groups]).T
    edges = window_edges(
        rows.astype(np.int64), np.maximum(rows / WINDOW_ROWS, sizes / window_bytes), batch_size
    )

    windows: list[list[Piece]] = [[]]
    position = 0
    for file, index, count, _ in groups:
        start = 0
        while start < count:
            if position == edges[len(windows)]:
                windows.append([])
            stop = min(count, start + edges[len(windows)] - position)
            windows[-1].append(Piece(file, index, start, stop))
            position, start = position + stop - start, stop
    return windows


def bytes_held(store: Store) -> int:
    """What windows of the whole store would keep in memory."""
    sizes = (size for part in store.parts for _, size in part.row_groups)
    return sum(sizes) - store.reads_by_page * sum(part.paged_bytes for part in store.parts)


def _shares_held(store: Store) -> list[float]:
    """How much of each part's bytes a window keeps in memory."""
    return [
        1 - store.reads_by_page * part.paged_bytes / sum(size for _, size in part.row_groups)
        for part in store.parts
    ]
