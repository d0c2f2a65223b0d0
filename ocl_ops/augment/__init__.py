"""Per-epoch geometry for a Stream: image, boxes and masks move together."""

from ocl_ops.augment.geometry import Geometry
from ocl_ops.augment.transforms import (
    Augmentation,
    CenterCrop,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "Augmentation",
    "CenterCrop",
    "Geometry",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
]
