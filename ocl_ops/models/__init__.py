"""From a Stream's batch to what detectors take, and back. It needs no library of models."""

from ocl_ops.models.adapters import to_detr, to_torchvision
from ocl_ops.models.restoring import restore_predictions
from ocl_ops.models.ssd import default_anchors, ssd_targets

__all__ = ["default_anchors", "restore_predictions", "ssd_targets", "to_detr", "to_torchvision"]
