"""Detectors' results, in torchvision's layout or DETR's, as instance fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_ops.arrays import Sample, Size
from ocl_ops.augment.geometry import Geometry
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import ModelError
from ocl_ops.inference.inverse import restore_boxes, restore_planes

Detections = dict[str, Tensor]

_REQUIRED = ("boxes", "scores", "labels")
_MOST_PAIRS = 100  # COCO's evaluation looks no further.


def split_detections(raw: Any, sizes: Sequence[Size], config: Any) -> list[Detections]:
    """For each image: (K,4) `boxes` in its pixels, (K,) `scores` and `labels`, and any `masks`.

    Those are (K,h,w), in 0..1, and cover the padded batch.
    """
    if isinstance(raw, Mapping) and "pred_boxes" in raw and "logits" in raw:
        return [_from_queries(raw, index, size, config) for index, size in enumerate(sizes)]
    if isinstance(raw, Mapping) and all(name in raw for name in _REQUIRED):
        names = [name for name in (*_REQUIRED, "masks") if name in raw]
        raw = [{name: raw[name][index] for name in names} for index in range(len(raw["boxes"]))]
    if isinstance(raw, tuple) and len(raw) == 2 and isinstance(raw[1], list):
        raw = raw[1]  # A scripted torchvision detector returns its losses first.
    if not isinstance(raw, list | tuple) or len(raw) != len(sizes) or not all(map(_fits, raw)):
        raise ModelError(
            f"The model returned a {type(raw).__name__} that does not hold detections. Return, for "
            "each image, a dict of (K,4) 'boxes', (K,) 'scores' and 'labels', and any (K,H,W) "
            "'masks'; or DETR's 'logits' and 'pred_boxes'."
        )
    split = [{name: each[name] for name in (*_REQUIRED, "masks") if name in each} for each in raw]
    height, width = map(max, zip(*sizes, strict=True))
    for each in (each for each in split if "masks" in each):
        masks = each["masks"] = each["masks"][:, 0] if each["masks"].ndim == 4 else each["masks"]
        if len(masks) and masks.shape[1:] != (height, width):
            raise ModelError(
                f"The model returned masks shaped {tuple(masks.shape)} for an input of {height} x "
                f"{width}. Return them at the input's size: paste each into its box if it shows "
                "only that, and otherwise enlarge it."
            )
    return split


def detection_fields(found: Detections, geometry: Geometry, threshold: float | None) -> Sample:
    """`prediction` is (K,6) float32: x1, y1, x2, y2, score and label."""
    scores = found["scores"].float().cpu().numpy()
    kept = np.arange(len(scores)) if threshold is None else np.flatnonzero(scores > threshold)
    boxes = restore_boxes(found["boxes"].float().reshape(-1, 4).cpu().numpy()[kept], geometry)
    labels = found["labels"].long().cpu().numpy()[kept]
    fields: Sample = {
        "prediction": np.column_stack([boxes, scores[kept], labels]).astype(np.float32),
        "instance_bbox": boxes,
        "instance_category": labels,
        "instance_score": scores[kept],
    }
    if "masks" in found:
        fields["instance_mask"] = _mask_runs([found["masks"][k] for k in kept], geometry)
    return fields


def _fits(found: Any) -> bool:
    if not isinstance(found, Mapping):
        return False
    if not all(isinstance(found.get(name), Tensor) for name in _REQUIRED):
        return False
    count = found["scores"].numel()
    shapes = found["boxes"].numel(), found["scores"].shape, found["labels"].shape
    return (
        shapes == (4 * count, (count,), (count,)) and len(found.get("masks", range(count))) == count
    )


def _from_queries(raw: Mapping[str, Tensor], index: int, size: Size, config: Any) -> Detections:
    logits = raw["logits"][index].float()
    classes = logits.shape[1]
    if getattr(config, "num_labels", None) == classes:
        # Deformable DETR and its heirs have no class for "no object", and score each by itself.
        scores, pairs = logits.sigmoid().flatten().topk(min(_MOST_PAIRS, logits.numel()))
        queries, labels = pairs // classes, pairs % classes
    else:
        scores, labels = logits.softmax(1)[:, :-1].max(1)
        queries = torch.arange(len(logits), device=logits.device)
    # Boxes are shares of the image without its padding.
    centres, sides = raw["pred_boxes"][index, queries].float().chunk(2, dim=1)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
    boxes = corners * corners.new_tensor(size[::-1] * 2)
    found = {"boxes": boxes, "scores": scores, "labels": labels}
    if raw.get("pred_masks") is not None:
        found["masks"] = raw["pred_masks"][index, queries].sigmoid()
    return found


def _mask_runs(masks: Sequence[Tensor], geometry: Geometry) -> RunLengthMask:
    """One mask at a time, since all of a large image's may not fit in memory as planes."""
    plane = geometry.rows[0].source, geometry.columns[0].source, 1
    runs = [RunLengthMask.full((0, *plane), 0)]
    for mask in masks:
        covered = restore_planes(mask[None].float(), geometry) > 0.5
        runs.append(RunLengthMask.of(covered.byte()[..., None]))
    lengths = np.concatenate([each.lengths for each in runs])
    return RunLengthMask(
        (len(masks), *plane), lengths, np.concatenate([each.values for each in runs])
    )
