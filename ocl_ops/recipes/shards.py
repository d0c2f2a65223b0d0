"""OCLF's VOC shards under the names that `read_voc` gives, so that one recipe serves both."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ocl_ops.arrays import Sample
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.fields.kinds import CANONICAL, Kind, Kinds
from ocl_ops.ops import IntegerToOneHotMask
from ocl_ops.ops.base import Operator

_BOXES, _INSTANCES, _CLASSES = "objects.bbox", "segmentation-instance", "segmentation-class"


@dataclass
class FromVocShard(Operator):
    """Mask k + 1 is object k's, as VOC numbers them. A mask past the objects gets its bounds."""

    def __call__(self, sample: Sample) -> Sample:
        made = {"instance_bbox": sample[_BOXES]} if _BOXES in sample else {}
        if _INSTANCES in sample:
            masks = IntegerToOneHotMask()(RunLengthMask.of(sample[_INSTANCES]))
            boxes = made.get("instance_bbox", np.zeros((0, 4), np.float32))
            bounds = masks.bounds().astype(np.float32)
            boxes = np.concatenate([boxes, bounds[len(boxes) :]])
            planes = np.arange(len(boxes))
            planes[len(masks) :] = -1
            drawn = np.append(bounds.any(axis=1), False)[planes]
            kept = boxes.any(axis=1)
            made = {
                "instance_bbox": boxes[kept],
                "instance_mask": masks.take(planes[kept]),
                "instance_has_mask": drawn[kept],
                "class_map": sample[_CLASSES],
            }
        return sample | made

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        names = ["instance_bbox"] * (_BOXES in kinds)
        if _INSTANCES in kinds:
            names = ["instance_bbox", "instance_mask", "instance_has_mask", "class_map"]
        return {name: CANONICAL[name] for name in names}
