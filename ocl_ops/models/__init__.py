"""From a Stream's batch to what detectors take. None of this needs torchvision or transformers."""

from ocl_ops.models.adapters import to_detr, to_torchvision
from ocl_ops.models.ssd import default_anchors, ssd_targets

__all__ = ["default_anchors", "ssd_targets", "to_detr", "to_torchvision"]
