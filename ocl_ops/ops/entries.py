"""Operators that add, drop or rename fields without looking at pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ocl_ops.arrays import Sample
from ocl_ops.fields.kinds import BOXES, CANONICAL, CLASS_MASKS, KEY, PLAIN, Kind, Kinds
from ocl_ops.ops.base import Operator, names_of


@dataclass
class DropEntries(Operator):
    """Remove these fields, where present."""

    keys: str | Sequence[str]

    def __call__(self, sample: Sample) -> Sample:
        dropped = names_of(self.keys)
        return {name: value for name, value in sample.items() if name not in dropped}


@dataclass
class KeepEntries(Operator):
    """Remove all fields but these and the key."""

    keys: str | Sequence[str]

    def __call__(self, sample: Sample) -> Sample:
        kept = (KEY, *names_of(self.keys))
        return {name: value for name, value in sample.items() if name in kept}


@dataclass
class RenameFields(Operator):
    """Give fields new names. A renamed field replaces one that already has its new name."""

    mapping: Mapping[str, str]

    def __call__(self, sample: Sample) -> Sample:
        renamed = {new: sample[old] for old, new in self.mapping.items() if old in sample}
        return {name: value for name, value in sample.items() if name not in self.mapping} | renamed


@dataclass
class AddImageSize(Operator):
    """Add int64 [H, W], from an (H,W,C) or (H,W) field."""

    key: str = "image"
    target_key: str = "image_size"

    def __call__(self, sample: Sample) -> Sample:
        return sample | {self.target_key: np.array(size_of(sample, self.key), np.int64)}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        return {self.target_key: PLAIN}


@dataclass
class AddEmptyMasks(Operator):
    """Give each absent mask field uint8 zeros, (1,H,W,1), sized from an (H,W,C) field."""

    mask_keys: str | Sequence[str]
    take_size_from: str = "image"

    makes_placeholders = True

    def __call__(self, sample: Sample) -> Sample:
        shape = (1, *size_of(sample, self.take_size_from), 1)
        absent = (name for name in names_of(self.mask_keys) if sample.get(name) is None)
        return sample | {name: np.zeros(shape, np.uint8) for name in absent}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        return {
            name: kinds.get(name, CANONICAL.get(name, CLASS_MASKS))
            for name in names_of(self.mask_keys)
        }


@dataclass
class AddEmptyBboxes(Operator):
    """Give each absent box field one float32 row, (1,4), of `empty_value`."""

    keys: str | Sequence[str] = "instance_bbox"
    empty_value: float = -1.0

    makes_placeholders = True

    def __call__(self, sample: Sample) -> Sample:
        absent = (name for name in names_of(self.keys) if sample.get(name) is None)
        return sample | {name: np.full((1, 4), self.empty_value, np.float32) for name in absent}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        return {name: kinds.get(name, BOXES) for name in names_of(self.keys)}


def size_of(sample: Sample, name: str) -> tuple[int, ...]:
    shape = tuple(sample[name].shape)
    if len(shape) not in (2, 3):
        raise ValueError(f"{name!r} must be shaped (H,W,C) or (H,W), not {shape}")
    return shape[:2]
