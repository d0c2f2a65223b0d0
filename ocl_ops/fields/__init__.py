"""The kinds of field that a sample holds, and their Arrow columns. Subclass `Kind` to add one."""

from ocl_ops.fields.base import Collator, Kind, Overlay
from ocl_ops.fields.boxes import Boxes, OrientedBoxes
from ocl_ops.fields.features import Features
from ocl_ops.fields.image import ImageKind
from ocl_ops.fields.keypoints import Keypoints
from ocl_ops.fields.labels import SoftLabel
from ocl_ops.fields.maps import Dense, Flow, PixelKind
from ocl_ops.fields.masks import LabelMap, Masks

__all__ = [
    "Boxes",
    "Collator",
    "Dense",
    "Features",
    "Flow",
    "ImageKind",
    "Keypoints",
    "Kind",
    "LabelMap",
    "Masks",
    "OrientedBoxes",
    "Overlay",
    "PixelKind",
    "SoftLabel",
]
