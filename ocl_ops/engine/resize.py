"""Resize samples once, so that a Stream has nothing left to decode or resize."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.data import Dataset

from ocl_ops.arrays import Sample
from ocl_ops.augment.draw import draw_geometry
from ocl_ops.augment.transforms import Resize, Sides
from ocl_ops.engine.apply import apply
from ocl_ops.errors import FieldError
from ocl_ops.fields.kinds import RUN_ROLES, SPATIAL_ROLES, Kind, Kinds
from ocl_ops.fields.layout import present, validate_and_encode
from ocl_ops.ops.base import Operator


def resize(ds: Dataset, size: Sides | None, **options: Any) -> Dataset:
    """Every field as `augment.Resize(size, **options)` gives it, with images as raw pixels."""
    return apply(ds, _Resized(Resize(size, **options)))


@dataclass
class _Resized(Operator):
    step: Resize

    def __call__(self, sample: Sample) -> Sample:
        return self.in_chain(sample, {})

    def in_chain(self, sample: Sample, kinds: Mapping[str, Kind]) -> Sample:
        from ocl_ops.render.renderer import Renderer

        stored, found = validate_and_encode(sample, kinds)
        moving: Kinds = {n: k for n, k in found.items() if k.role != "plain" and not k.detached}
        sizing = next((name for name, kind in moving.items() if kind.role in SPATIAL_ROLES), None)
        if sizing is None:
            raise FieldError("it has no image or mask to resize.")
        geometry = draw_geometry([self.step], stored[sizing].shape[-3:-1], "")
        batch = Renderer(moving, list(moving))([stored], [geometry]).finish()
        for name, kind in moving.items():
            value = batch[name][0].astype(kind.dtype, copy=False)
            if kind.role in SPATIAL_ROLES:
                value = value[..., None] if kind.role in RUN_ROLES else np.moveaxis(value, -3, -1)
            stored[name] = value
        return present(stored, found)
