"""Which loops move an image's pixels."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


@cache
def pixel_kernels(dtype: np.dtype[Any], bands: int) -> Any:
    """The module for such pixels. It is imported only now, since that loads Numba."""
    is_rgb = dtype == np.uint8 and bands == 3
    return import_module(f"ocl_ops.transforms.{'rgb' if is_rgb else 'native'}_pixels")
