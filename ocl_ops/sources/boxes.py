"""The repairs that boxes get, whatever format they come in."""

from collections import Counter
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, Sample, Size, as_array
from ocl_ops.errors import BadSample
from ocl_ops.fields.clips import length_of, select
from ocl_ops.fields.kinds import PLAIN, Kinds, is_per_instance


def repair_boxes(
    written: Array, size: Size, repairs: Counter[str], *, first_pixel: int = 0
) -> tuple[Array, Array]:
    """(K,4) finite corners -> (K,4) float32 pixel edges in the image, and (K,) bool: keep it?

    `first_pixel` is 1 where corners count from 1 and include the last pixel, as VOC's do.
    """
    corners = np.asarray(written, np.float64).reshape(-1, 2, 2)
    ordered = np.sort(corners, axis=1)
    edges = ordered - [[first_pixel], [0]]
    clipped = edges.clip(0, size[::-1]).astype(np.float32)
    kept: Any = (clipped[:, 1] > clipped[:, 0]).all(axis=1)
    flat = (edges[:, 1] <= edges[:, 0]).any(axis=1)
    moved = (clipped != edges.astype(np.float32)).any(axis=(1, 2))
    faults = {
        "box with swapped corners, put in order": (ordered != corners).any(axis=(1, 2)),
        "box past the image's edge, clipped": kept & moved,
        "box without area, dropped": flat,
        "box outside the image, dropped": ~kept & ~flat,
    }
    repairs.update({cause: int(np.count_nonzero(found)) for cause, found in faults.items()})
    return clipped.reshape(-1, 4), kept


def repair_objects(sample: Sample, size: Size, kinds: Kinds, repairs: Counter[str]) -> Sample:
    """Repair `instance_bbox`. An object whose box is dropped goes from every per-instance field."""
    boxes, kept = repair_boxes(as_array(sample["instance_bbox"]), size, repairs)
    repaired = sample | {"instance_bbox": boxes}
    if kept.all():
        return repaired
    for name, value in repaired.items():
        if value is None or not is_per_instance(name, kinds.get(name, PLAIN)):
            continue
        has_rows = isinstance(value, list | tuple) or getattr(value, "shape", ()) != ()
        if not has_rows or length_of(value) != len(kept):
            detail = f"{name!r} does not have a row for each of the {len(kept)} boxes"
            raise BadSample("fields that do not fit together", detail)
        repaired[name] = select(value, np.flatnonzero(kept).tolist())
    return repaired
