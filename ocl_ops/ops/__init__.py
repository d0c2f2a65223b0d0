"""Operators, under the names that the Object-Centric Learning Framework gives them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ocl_ops.ops.boxes import (
    AddBBoxFromInstanceMasks,
    AddInstanceBoxes,
    CanonicalizeBboxes,
    ConvertBoxes,
    RescaleBboxes,
    convert_boxes,
)
from ocl_ops.ops.checks import CheckFormat, CheckShape
from ocl_ops.ops.coco import (
    ConvertCocoStuff164kMasks,
    ConvertToCocoSuperclasses,
    DropCrowds,
    MergeCocoThingsAndStuff,
)
from ocl_ops.ops.decoders import DecodeRandomStridedWindow, DecodeRandomWindow, VideoDecoder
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
    KeepEntries,
    RenameFields,
)
from ocl_ops.ops.labels import FlattenImage, OneHotLabel
from ocl_ops.ops.mask_tensors import (
    BinaryMask,
    CompressedMaskToTensor,
    CompressMask,
    DenseMaskToTensor,
    LargestPlaneMask,
    MaskToTensor,
    MultiMaskToTensor,
)
from ocl_ops.ops.resizing import OrigCenterCrop, ResizeNearestExact
from ocl_ops.ops.selection import MaskInstances, RandomSample, SampleFramesUsingIndices
from ocl_ops.ops.slicing import (
    SampleConsecutive,
    SampleSlices,
    SpatialSlidingWindow,
    SplitConsecutive,
)
from ocl_ops.ops.video import FlowToTensor, NormalizeVideo, ToSingleFrameVideo, VideoToTensor
from ocl_ops.ops.wrappers import DuplicateFields, Filter, IsElementOfList, Map, SimpleTransform

if TYPE_CHECKING:
    from ocl_ops.ops.denormalize import Denormalize
    from ocl_ops.ops.joint_crops import JointRandomResizedCropwithParameters, MultiCrop

__all__ = [
    "AddBBoxFromInstanceMasks",
    "AddEmptyBboxes",
    "AddEmptyMasks",
    "AddImageSize",
    "AddInstanceBoxes",
    "AddSegmentationMaskFromInstanceMask",
    "BinaryMask",
    "CanonicalizeBboxes",
    "CheckFormat",
    "CheckShape",
    "CompressMask",
    "CompressedMaskToTensor",
    "ConvertBoxes",
    "ConvertCocoStuff164kMasks",
    "ConvertToCocoSuperclasses",
    "DecodeRandomStridedWindow",
    "DecodeRandomWindow",
    "Denormalize",
    "DenseMaskToTensor",
    "DropCrowds",
    "DropEntries",
    "DuplicateFields",
    "Filter",
    "FlattenImage",
    "FlowToTensor",
    "InstanceMasksToDenseMasks",
    "IntegerToOneHotMask",
    "IsElementOfList",
    "JointRandomResizedCropwithParameters",
    "KeepEntries",
    "LargestPlaneMask",
    "Map",
    "MaskInstances",
    "MaskToTensor",
    "MergeCocoThingsAndStuff",
    "MultiCrop",
    "MultiMaskToTensor",
    "NormalizeVideo",
    "OneHotLabel",
    "OrigCenterCrop",
    "RandomSample",
    "RenameFields",
    "RescaleBboxes",
    "ResizeNearestExact",
    "SampleConsecutive",
    "SampleFramesUsingIndices",
    "SampleSlices",
    "SimpleTransform",
    "SpatialSlidingWindow",
    "SplitConsecutive",
    "ToSingleFrameVideo",
    "VOCInstanceMasksToDenseMasks",
    "VideoDecoder",
    "VideoToTensor",
    "convert_boxes",
    "expand_dense_mask",
]

# Defining these imports torch or torchvision.
_HOMES = {
    "Denormalize": "denormalize",
    "JointRandomResizedCropwithParameters": "joint_crops",
    "MultiCrop": "joint_crops",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
