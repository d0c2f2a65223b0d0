"""From what a model says of a batch's pixels, to the same on the original images."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ocl_ops.arrays import Size
from ocl_ops.errors import FieldError, SettingError
from ocl_ops.fields import Keypoints
from ocl_ops.fields.kinds import IGNORE, KEY
from ocl_ops.models.objects import Batch


def restore_predictions(
    batch: Batch, predictions: Iterable[Mapping[str, Any]], *, flip_pairs: Any = None
) -> list[dict[str, Any]]:
    """Undo `augment` and padding, on one dict of tensors for each sample of the batch.

    These entries move, and others, such as scores, stay as they are:

    - `boxes`: (N,4) x1,y1,x2,y2 in pixels. They are clipped to the image.
    - `points`: (...,2) x and y, measured as boxes are.
    - `keypoints`: (N,P,2 or more), measured as the batch's are. A third value of 0 means none.
    - `masks`, `logits`, `class_map`: (...,h,w), which is the sample's `image_size`, or else covers
      the padded batch at any scale. Floats are interpolated. What a crop hid becomes 0, or 255 in
      a `class_map`.

    Args:
        flip_pairs: The keypoints that change places, if `augment` mirrors images.
    """
    predictions, sizes = list(predictions), batch["image_size"].tolist()
    if len(predictions) != len(sizes) or not all(isinstance(p, Mapping) for p in predictions):
        raise SettingError(f"Give a list of {len(sizes)} dicts, one for each sample of the batch.")
    if batch["original_size"].shape != (len(sizes), 2):
        raise FieldError("The store has its own `original_size`. Leave it out of `fields`.")
    matrices = batch["image_transform"].cpu().double()
    canvas = batch["image"].shape[-2:] if "image" in batch else None
    restored = []
    for b, (height, width) in enumerate(batch["original_size"].tolist()):
        matrix, found = matrices[b], dict(predictions[b])
        if matrix.isnan().any():
            raise SettingError(
                f"Sample {batch[KEY][b]!r}: a transform that is not ours may have moved it, in a "
                "way that cannot be undone. Evaluate with steps from ocl_ops.augment."
            )
        inverse = matrix.inverse()
        if "boxes" in found:
            corners = _project(inverse, found["boxes"][..., [[0, 1], [2, 1], [2, 3], [0, 3]]])
            boxes = torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)
            found["boxes"] = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
        if "points" in found:
            found["points"] = _project(inverse, found["points"])
        if "keypoints" in found:
            found["keypoints"] = _keypoints(found["keypoints"], inverse, flip_pairs)
        for name in found.keys() & {"masks", "logits", "class_map"}:
            size, fill = (sizes[b][0], sizes[b][1]), IGNORE if name == "class_map" else 0
            covered = size if found[name].shape[-2:] == size else canvas or size
            found[name] = _planes(found[name], matrix, (height, width), size, covered, fill)
        restored.append(found)
    return restored


def _project(matrix: Tensor, points: Tensor) -> Tensor:
    """(...,2) -> float32. Without a matrix product, which autocast would round."""
    x, y = points.float().unbind(-1)
    moved_x, moved_y, depth = (a * x + b * y + c for a, b, c in matrix.tolist())
    return torch.stack([moved_x / depth, moved_y / depth], dim=-1)


def _keypoints(points: Tensor, inverse: Tensor, flip_pairs: Any) -> Tensor:
    rest = points[..., 2:]
    moved = torch.cat([_project(inverse, points[..., :2].float() + 0.5) - 0.5, rest], dim=-1)
    moved = moved.masked_fill((rest[..., :1] == 0).any(dim=-1, keepdim=True), 0)
    if inverse.det() > 0 or points.shape[-2] < 2:
        return moved
    if flip_pairs is None:
        raise SettingError("`augment` mirrored these keypoints. Pass flip_pairs=, or [] for none.")
    numbers = torch.arange(points.shape[-2]).numpy()[:, None]
    return moved[..., Keypoints(flip_pairs=flip_pairs).swap_sides(numbers)[:, 0].tolist(), :]


def _planes(
    planes: Tensor, matrix: Tensor, original: Size, size: Size, covered: Size, fill: int
) -> Tensor:
    """(...,h,w) that lie on `covered` pixels, of which `size` show the image -> (...,H,W)."""
    *leading, height, width = planes.shape
    y, x = (torch.arange(side, device=planes.device) + 0.5 for side in original)
    places = _project(matrix, torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1))
    limits, whole = places.new_tensor(size[::-1]), places.new_tensor(covered[::-1])
    shown = ((places >= 0) & (places <= limits)).all(dim=-1)
    shares = places.clamp(min=0.5).minimum(limits - 0.5) / whole
    flat = planes.reshape(-1, height, width)
    if planes.is_floating_point() and len(flat):
        moved = functional.grid_sample(
            flat[None].float(), 2 * shares[None] - 1, padding_mode="border", align_corners=False
        )[0].to(planes.dtype)
    else:
        moved = flat[:, (shares[..., 1] * height).long(), (shares[..., 0] * width).long()]
    return moved.masked_fill(~shown, fill).reshape(*leading, *original)
