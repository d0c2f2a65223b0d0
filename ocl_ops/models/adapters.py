"""Batches as torchvision's detectors and Hugging Face's DETR take them."""

from typing import Any

import torch
from torch import Tensor

from ocl_ops.errors import FieldError
from ocl_ops.models.objects import Batch, Classes, labels_of, trainable
from ocl_ops.render.normalization import IMAGENET, Normalization


def to_torchvision(
    batch: Batch, *, classes: Classes = None, masks: bool = False, normalize: Any = None
) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Unpadded (3,h,w) float32 images in 0..1, and a target for each, without crowds.

    A target has (N,4) `boxes`, (N,) `labels` from 1 and, if the batch has them, `keypoints`.

    Args:
        classes: The source's class ids, to renumber them from 1.
        masks: Add (N,h,w) uint8 0/1 `masks`.
        normalize: What the Stream was given, if anything. It is undone: the models normalise.
    """
    pixels, kept = _unit_pixels(batch, normalize), trainable(batch)
    fields = {"boxes": batch["instance_bbox"], "labels": labels_of(batch, kept, classes, first=1)}
    if "instance_keypoints" in batch:
        fields["keypoints"] = batch["instance_keypoints"]
    planes, images, targets = _masks(batch, kept) if masks else None, [], []
    for b, (height, width) in enumerate(batch["image_size"].tolist()):
        images.append(pixels[b, :, :height, :width])
        targets.append({name: values[b, kept[b]] for name, values in fields.items()})
        if planes:
            targets[-1]["masks"] = planes[b][:, :height, :width].to(torch.uint8)
    return images, targets


def to_detr(
    batch: Batch, *, classes: Classes = None, masks: bool = False, normalize: Any = None
) -> dict[str, Any]:
    """Keyword arguments for the model: `pixel_values`, `pixel_mask` and, given boxes, `labels`.

    Boxes are centre, width and height as shares of the unpadded image. Crowds are left out.

    Args:
        classes: The source's class ids, to renumber them from 0.
        masks: Add (N,H,W) float32 0/1 `masks`, padded as the images are.
        normalize: What the Stream was given, if anything.
    """
    sizes, pixels = batch["image_size"], batch["image"]
    rows, columns = (torch.arange(n, device=sizes.device) for n in pixels.shape[-2:])
    valid = (rows < sizes[:, :1])[:, :, None] & (columns < sizes[:, 1:])[:, None]
    if normalize is None or Normalization.of(normalize) != IMAGENET or pixels.dtype == torch.uint8:
        mean, std = _statistics(IMAGENET, pixels)
        pixels = (_unit_pixels(batch, normalize) - mean) / std * valid[:, None]
    inputs: dict[str, Any] = {"pixel_values": pixels, "pixel_mask": valid.long()}
    if "instance_bbox" not in batch:
        return inputs

    kept = trainable(batch)
    labels = labels_of(batch, kept, classes, first=0)
    planes = _masks(batch, kept) if masks else None
    low, high = (batch["instance_bbox"] / sizes.flip(1).repeat(1, 2)[:, None]).split(2, dim=-1)
    boxes = torch.cat([(low + high) / 2, high - low], dim=-1)
    inputs["labels"] = [
        {"class_labels": labels[b, own], "boxes": boxes[b, own]}
        | ({"masks": planes[b].float()} if planes else {})
        for b, own in enumerate(kept)
    ]
    return inputs


def _unit_pixels(batch: Batch, normalize: Any) -> Tensor:
    """(B,3,H,W) float32 in 0..1. Values alone cannot show how floats were normalised."""
    pixels: Tensor = batch["image"]
    if pixels.ndim != 4:
        raise FieldError(f"A detector takes images, and these are clips: {tuple(pixels.shape)}.")
    if pixels.dtype == torch.uint8:
        return pixels / 255
    if normalize is None:
        raise FieldError(
            "The batch's images are floats, and would be normalised twice. Leave `normalize` out "
            "of the Stream, or pass normalize=stream.normalize here too."
        )
    mean, std = _statistics(Normalization.of(normalize), pixels)
    return torch.addcmul(mean, pixels, std).clamp_(0, 1)


def _statistics(normalize: Normalization, beside: Tensor) -> Tensor:
    return torch.tensor(normalize, device=beside.device)[..., None, None]


def _masks(batch: Batch, kept: Tensor) -> list[Tensor]:
    """Each sample's (N,H,W) bool, from padded or packed masks."""
    if "instance_mask" not in batch:
        raise FieldError("The batch has no 'instance_mask'. Add it to `fields`, or omit masks=.")
    if (lacking := kept & ~batch.get("instance_has_mask", kept)).any():
        key = batch["__key__"][int(lacking.nonzero()[0, 0])]
        raise FieldError(
            f"Sample {key!r} has an object without a mask, which would be learnt as empty. Read a "
            "split that has masks, or filter on 'instance_has_mask'."
        )
    planes = batch["instance_mask"]
    if "instance_count" in batch:
        planes = planes.split(batch["instance_count"].tolist())
    return [own[rows[: len(own)]] != 0 for own, rows in zip(planes, kept, strict=True)]
