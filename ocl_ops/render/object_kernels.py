"""Tests of each object's (K,T,4) float32 boxes. NumPy's calls would take longer than the work."""

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.jit import short_kernel


@short_kernel
def large_enough(boxes: Array, least_side: float, most_aspect_ratio: float) -> Array:
    """(K,) bool: whether in any frame both sides reach the least, and neither dwarfs the other."""
    passes = np.zeros(len(boxes), np.bool_)
    for k in range(len(boxes)):
        for left, top, right, bottom in boxes[k]:
            short, long = min(right - left, bottom - top), max(right - left, bottom - top)
            passes[k] |= short >= least_side and long / most_aspect_ratio <= short
    return passes


@short_kernel
def all_have_area(boxes: Array, least_side: float) -> bool:
    """For (N,4) boxes of any type."""
    shortest = np.inf
    for left, top, right, bottom in boxes:
        shortest = min(shortest, right - left, bottom - top)
    return shortest >= least_side
