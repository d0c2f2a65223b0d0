"""The parts of a batch that a device finishes, in the small form in which they cross the bus."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, Size
from ocl_ops.transforms.geometry import Geometry

Place = tuple[int, ...]  # An index into the axes before a batch's (3,H,W).


@dataclass
class StagedImages:
    """Becomes (...,3,H,W) of this shape.

    Attributes:
        levels: (2,3) float32 gain and bias for each channel, or None to stay uint8.
        pixels: uint8: the (3,h,w) of each of `drawn` in turn, without padding.
        jpegs: Files that the device is to decode and move.
    """

    shape: tuple[int, ...]
    levels: Array | None
    pixels: Any
    drawn: list[tuple[Place, Size]] = field(default_factory=list)
    jpegs: list[tuple[Place, bytes, Geometry]] = field(default_factory=list)


@dataclass
class StagedMasks:
    """Becomes an array of this shape that holds `fill`, except in `spans`.

    Attributes:
        spans: (3,N) int64: where each starts and stops in the flat array, and its value's bits.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: int
    spans: Any
