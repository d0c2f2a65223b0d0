"""Inputs and targets for a plain classifier."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ocl_ops.arrays import Sample, as_array
from ocl_ops.errors import whole_number
from ocl_ops.fields import LabelMap
from ocl_ops.fields.kinds import CANONICAL, DETACHED, PLAIN, Kind, Kinds
from ocl_ops.ops.base import Operator


@dataclass
class OneHotLabel(Operator):
    """Add float32 (...,num_classes) rows for integer labels from 0, shaped (...)."""

    num_classes: int
    key: str = "label"
    target_key: str = "label_one_hot"

    def __post_init__(self) -> None:
        whole_number("num_classes", self.num_classes)

    def __call__(self, sample: Sample) -> Sample:
        labels = as_array(sample[self.key])
        rows = labels[..., None] == np.arange(self.num_classes)
        if np.count_nonzero(rows) != labels.size:
            unfit = labels[~rows.any(axis=-1)].flat[0]
            raise ValueError(
                f"{self.key!r} holds {unfit}, not a label from 0 to {self.num_classes - 1}"
            )
        return sample | {self.target_key: rows.astype(np.float32)}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        source = kinds.get(self.key) or CANONICAL.get(self.key, PLAIN)
        if isinstance(source, LabelMap):
            return {self.target_key: DETACHED}
        return {self.target_key: Kind(per_instance=source.per_instance)}


@dataclass
class FlattenImage(Operator):
    """Add the (H,W,C) field `key` as (H*W*C,), in that order and of the same dtype."""

    key: str = "image"
    target_key: str = "image_flat"

    def __call__(self, sample: Sample) -> Sample:
        return sample | {self.target_key: as_array(sample[self.key]).reshape(-1)}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        return {self.target_key: DETACHED}
