"""Label maps in which white marks the object, rather than pixels to ignore."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import IGNORE

_MAPS_TO_JUDGE_BY = 16


def are_black_and_white(maps: Iterable[Array]) -> bool:
    """From the values of a dataset's maps, of which it takes only as many as it needs."""
    marked = 0
    for values in maps:
        if not np.isin(values, (0, IGNORE)).all():
            return False
        if (marked := marked + bool(values.any())) == _MAPS_TO_JUDGE_BY:
            break
    return marked > 0


def as_two_classes(runs: RunLengthMask, file: str, repairs: Counter[str]) -> RunLengthMask:
    if len(others := np.setdiff1d(runs.values, (0, IGNORE))):
        detail = f"it holds {others[0]}, where the other label maps hold only 0 and 255"
        raise BadSample("label map unlike the others", detail, file)
    repairs["black-and-white label map, read as the classes 0 and 1"] += 1
    return runs.relabel((runs.values > 0).astype(np.uint8))
