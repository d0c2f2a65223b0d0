"""Type aliases and array helpers for every layer. torch is imported only if a tensor is wanted."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Sample = dict[str, Any]
Size = tuple[int, int]  # Height, width.


def edges_of(counts: Sequence[int] | Array) -> Array:
    """(N,) lengths -> (N+1,) int64 places, from 0, at which they begin and end."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges


def is_tensor(value: object) -> bool:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, loaded.Tensor)


def as_array(value: Any) -> Array:
    """A tensor, compact field or sequence as an array, shared with it where possible."""
    array: Array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
    return array


def as_tensor(value: Any) -> "torch.Tensor":
    """Anything array-like as a tensor. It copies only what torch cannot share."""
    import torch

    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())
