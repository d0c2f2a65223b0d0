"""Between arrays and torch tensors, without importing torch unless a tensor is wanted."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ocl_ops.fields.types import Array

if TYPE_CHECKING:
    import torch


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
