"""Operators, under the names that the Object-Centric Learning Framework gives them."""

from ocl_ops.ops.dense_masks import (
    AddSegmentationMaskFromInstanceMask,
    InstanceMasksToDenseMasks,
    IntegerToOneHotMask,
    VOCInstanceMasksToDenseMasks,
    expand_dense_mask,
)
from ocl_ops.ops.entries import (
    AddEmptyBboxes,
    AddEmptyMasks,
    AddImageSize,
    DropEntries,
    RenameFields,
)
from ocl_ops.ops.wrappers import SimpleTransform

__all__ = [
    "AddEmptyBboxes",
    "AddEmptyMasks",
    "AddImageSize",
    "AddSegmentationMaskFromInstanceMask",
    "DropEntries",
    "InstanceMasksToDenseMasks",
    "IntegerToOneHotMask",
    "RenameFields",
    "SimpleTransform",
    "VOCInstanceMasksToDenseMasks",
    "expand_dense_mask",
]
