"""Per-epoch changes for a Stream: image, boxes, masks, keypoints and flow move together."""

from ocl_ops.augment.content import ColorJitter, RandomClip
from ocl_ops.augment.detection import (
    LargeScaleJitter,
    RandomIoUCrop,
    RandomShortestSize,
    RandomZoomOut,
)
from ocl_ops.augment.draw import Augmentation, Step
from ocl_ops.augment.geometry import Geometry
from ocl_ops.augment.transforms import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize

__all__ = [
    "Augmentation",
    "CenterCrop",
    "ColorJitter",
    "Geometry",
    "LargeScaleJitter",
    "RandomClip",
    "RandomCrop",
    "RandomFlip",
    "RandomIoUCrop",
    "RandomResizedCrop",
    "RandomShortestSize",
    "RandomZoomOut",
    "Resize",
    "Step",
]
