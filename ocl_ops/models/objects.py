"""The objects of a batch that a detector should learn from."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ocl_ops.errors import FieldError, SettingError

Batch = Mapping[str, Any]
# The source's class ids, such as `stream.class_names`. A model's labels count through them.
Classes = Collection[int] | None


def trainable(batch: Batch) -> Tensor:
    """(B,K) bool: false for padding, crowds and boxes without area."""
    for name in ("instance_bbox", "instance_category"):
        if name not in batch:
            raise FieldError(f"The batch has no {name!r}, only {list(batch)}. Add it to `fields`.")
    boxes = batch["instance_bbox"]
    kept: Tensor = batch["instance_valid"] & (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)
    return kept & ~batch["instance_crowd"] if "instance_crowd" in batch else kept


def labels_of(batch: Batch, kept: Tensor, classes: Classes, first: int) -> Tensor:
    """(B,K) int64: the source's ids or, given `classes`, their places counted from `first`."""
    ids: Tensor = batch["instance_category"]
    if classes is None:
        labels, wrong = ids, ids < first
        remedy = f"this model's start at {first}. Pass classes=stream.class_names to renumber them"
    else:
        if not all(isinstance(id_, Integral) for id_ in classes):
            raise SettingError("classes takes ids, not names. Pass stream.class_names.")
        known = torch.tensor(sorted(classes), dtype=torch.int64, device=ids.device)
        labels, wrong = torch.searchsorted(known, ids) + first, ~torch.isin(ids, known)
        remedy = "it is not among `classes`. Add it there"
    if (wrong := wrong & kept).any():
        b, k = wrong.nonzero()[0].tolist()
        raise FieldError(f"Sample {batch['__key__'][b]!r} has the class {ids[b, k]}, but {remedy}.")
    return labels
