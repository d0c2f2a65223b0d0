"""From what a model returns for a batch, to each image's fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ocl_ops.arrays import Array, Sample, Size
from ocl_ops.augment.geometry import Geometry
from ocl_ops.errors import ModelError
from ocl_ops.fields.kinds import CANONICAL, IGNORE, LABEL_MAP, PER_INSTANCE, PLAIN, Kind, Kinds
from ocl_ops.inference.detections import detection_fields, split_detections
from ocl_ops.inference.inverse import restore_planes
from ocl_ops.inference.settings import Settings

PREDICTION = "prediction"
# The most numbers to enlarge at once: 150 classes of a large image would take gigabytes.
_CHUNK = 1 << 25
_TOLERANCE = 1e-5  # Of the largest output. Rounding alone stays below a tenth of this.


def predicted_kinds(settings: Settings, config: Any = None) -> Kinds:
    """`config` is a Hugging Face model's, whose class names serve unless others were given."""
    names: Any = settings.class_names or getattr(config, "id2label", None) or ()
    if settings.output == "detections":
        return {
            PREDICTION: replace(PER_INSTANCE, detached=True),
            "instance_category": replace(CANONICAL["instance_category"], class_names=names),
            "instance_score": PER_INSTANCE,
        }
    if settings.output == "label_map":
        return {PREDICTION: replace(LABEL_MAP, class_names=names)}
    return {PREDICTION: Kind("dense", planar=True) if settings.output == "dense" else PLAIN}


def split_batch(raw: Any, output: str, sizes: Sequence[Size], config: Any) -> list[Any]:
    """Each image's part of a model's result: a (C,h,w) map, a value, or a dict of detections."""
    if output == "detections":
        return split_detections(raw, sizes, config)
    batch = _only_tensor(raw)
    if len(sizes) == 1 and batch.shape[:1] != (1,):
        batch = batch[None]  # The model squeezed its result.
    if batch.shape[:1] != (len(sizes),) or (output != "value" and batch.ndim not in (3, 4)):
        raise ModelError(
            f"The model returned a tensor shaped {tuple(batch.shape)} for {len(sizes)} image(s), "
            "but maps are (B,C,H,W) or (B,H,W), and values (B,...). Check output=."
        )
    if batch.dtype == torch.bfloat16:  # NumPy has no such type.
        batch = batch.float()
    if output == "value":
        return list(batch.cpu())
    return list(batch if batch.ndim == 4 else batch[:, None])


def agree(first: Any, second: Any) -> bool:
    """Whether two images' results differ by no more than rounding."""
    if isinstance(first, Mapping):
        return all(agree(first[name], second[name]) for name in first)
    if first.shape != second.shape or not second.is_floating_point() or not second.numel():
        return torch.equal(first, second)
    share = max(_TOLERANCE, 4 * torch.finfo(second.dtype).eps)
    limit = share * float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=limit, equal_nan=True)


def fields_of(result: Any, geometry: Geometry, settings: Settings) -> Sample:
    """One image's result as arrays in its own coordinates. None shares the model's memory."""
    if settings.output == "detections":
        return detection_fields(result, geometry, settings.threshold)
    if settings.output == "value":
        return {PREDICTION: result.numpy().copy()}
    if settings.output == "label_map":
        return {PREDICTION: _label_map(result, geometry, settings.threshold)}
    # A strided map stays as small as the model made it, unless it has to be moved.
    spans = geometry.rows + geometry.columns
    moved = any(span.offset or span.length != span.source for span in spans)
    if moved or result.shape[1:] == geometry.size:
        result = restore_planes(result, geometry)
    # The copy is made in the order in which maps are stored.
    stored = result.permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
    return {PREDICTION: stored.cpu().permute(2, 0, 1).numpy()}


def labels_of(scores: Tensor, geometry: Geometry, threshold: float | None) -> Tensor:
    """(C,h,w) scores, or (1,h,w) labels -> (1,H,W) integers on the image's pixels."""
    if not scores.is_floating_point() and len(scores) == 1:
        wide = scores if scores.dtype == torch.uint8 else scores.int()
        return restore_planes(wide, geometry, IGNORE)
    if (len(scores) == 1) != (threshold is not None):
        raise ModelError(
            f"The model gives {len(scores)} score(s) per pixel. A single one needs a threshold: 0 "
            "for logits, or 0.5 for probabilities. Several take none, since the largest wins."
        )
    scores = scores.float()
    if threshold is not None:
        labels = (restore_planes(scores, geometry) > threshold).byte()
    else:
        labels = _largest(scores, geometry).to(
            torch.uint8 if len(scores) <= IGNORE else torch.int32
        )
    if geometry.hides_pixels:
        labels[restore_planes(torch.ones_like(labels[:, :1, :1]), geometry) == 0] = IGNORE
    return labels


def _label_map(result: Tensor, geometry: Geometry, threshold: float | None) -> Array:
    return labels_of(result, geometry, threshold).to("cpu", copy=True).numpy()[0, ..., None]


def _largest(scores: Tensor, geometry: Geometry) -> Tensor:
    step = max(_CHUNK // prod((geometry.rows[0].source, geometry.columns[0].source)), 1)
    best, labels = restore_planes(scores[:step], geometry).max(0, keepdim=True)
    for first in range(step, len(scores), step):
        own, index = restore_planes(scores[first : first + step], geometry).max(0, keepdim=True)
        best, labels = torch.maximum(best, own), torch.where(own > best, index + first, labels)
    return labels


def _only_tensor(raw: Any) -> Tensor:
    if isinstance(raw, Mapping):  # torchvision's segmenters say "out", Hugging Face's "logits".
        raw = next((raw[name] for name in ("out", "logits") if name in raw), list(raw.values()))
    if isinstance(raw, list | tuple) and len(raw) == 1:
        raw = raw[0]
    if not isinstance(raw, Tensor):
        found = f"{len(raw)} results" if isinstance(raw, list | tuple) else type(raw).__name__
        raise ModelError(
            f"The model returned {found}, where one tensor was expected. Wrap it in a module that "
            "returns the one you want or, for a detector, pass output='detections'."
        )
    return raw
