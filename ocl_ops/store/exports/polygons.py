"""Outline a mask exactly."""

from collections.abc import Iterator

import numpy as np

from ocl_ops.arrays import Array


def outline(mask: Array) -> Array:
    """(H,W) bool -> (N,2) x, y of one polygon along pixel edges, which fills to the same mask.

    Holes and separate pieces hang on the largest ring by lines that are walked there and back.
    """
    rings = sorted(_rings(mask), key=len, reverse=True)
    polygon = rings[0] if rings else np.zeros((0, 2), np.int64)
    for ring in rings[1:]:
        # Near enough to the shortest line, without comparing every pair of corners.
        start = _nearest(ring, polygon[_nearest(polygon, ring[0])])
        at = _nearest(polygon, ring[start])
        polygon = np.concatenate([polygon[: at + 1], ring[start:], ring[: start + 1], polygon[at:]])
    return polygon


def _rings(mask: Array) -> Iterator[Array]:
    """An outline turns where an odd number of the four pixels around a point are set.

    Along any row or column, such corners pair off in order, and each pair is one edge.
    """
    rows = np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return
    padded = np.pad(mask[rows[0] : rows[-1] + 1], 1)
    changes = padded[1:] != padded[:-1]
    y, x = np.nonzero(changes[:, 1:] != changes[:, :-1])
    corners, by_column = np.column_stack([x, y + rows[0]]), np.lexsort((y, x))
    below = np.empty_like(by_column)
    below[by_column] = by_column.reshape(-1, 2)[:, ::-1].ravel()
    vertical, seen = below.tolist(), set()
    for first in range(0, len(corners), 2):
        ring, corner = [], first
        while corner // 2 not in seen:
            seen.add(corner // 2)
            ring += [corner, corner ^ 1]
            corner = vertical[corner ^ 1]
        if ring:
            yield corners[ring]


def _nearest(points: Array, point: Array) -> int:
    return int(np.abs(points - point).sum(axis=1).argmin())
