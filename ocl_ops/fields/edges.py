"""Where each of several things begins, once they are laid end to end."""

from collections.abc import Sequence

import numpy as np

from ocl_ops.fields.types import Array


def edges_of(counts: Sequence[int] | Array) -> Array:
    """(N,) lengths -> (N+1,) int64 places, from 0, at which they begin and end."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges
