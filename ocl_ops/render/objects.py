"""The objects of a batch: which of them the crops leave, and their rows once padded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, Sample, edges_of
from ocl_ops.fields.kinds import Kinds
from ocl_ops.render.placement import Placement


class Objects:
    """All samples' objects, end to end.

    Attributes:
        given, counts: (B,) how many each sample has before and after its crop.
        kept: (N,) bool.
    """

    def __init__(self, given: Sequence[int], kept: Array | None = None) -> None:
        self.given = np.array(given, np.int64)
        self.edges = edges_of(self.given)
        self.kept = np.ones(self.edges[-1], bool) if kept is None else kept
        self.kept_before = edges_of(self.kept)
        self.counts = np.diff(self.kept_before[self.edges])

    def kept_of(self, sample: int) -> Array | None:
        """The numbers of a sample's objects that are left, unless that is all of them."""
        if self.counts[sample] == self.given[sample]:
            return None
        return np.flatnonzero(self.kept[self.edges[sample] : self.edges[sample + 1]])


def objects_left(
    samples: Sequence[Sample], kinds: Kinds, placements: Mapping[str, Placement]
) -> Objects:
    """Those that no crop cuts away, by the first of the `instance_locators` that a sample has."""
    given = [0] * len(samples)
    for name in (name for name, kind in kinds.items() if kind.per_instance):
        given = [
            count or len(each.get(name, ())) for count, each in zip(given, samples, strict=True)
        ]
        if all(name in each for each in samples):
            break
    kept, undecided = None, list(range(len(samples)))
    for name in instance_locators(kinds):
        geometries = placements[name].geometries
        cropped = [b for b in undecided if name in samples[b] and geometries[b].hides_pixels]
        undecided = [b for b in undecided if name not in samples[b]]
        if not cropped:
            continue
        located: Any = [samples[b][name] for b in cropped]
        is_masks = kinds[name].role == "masks"
        before = np.concatenate([each.bounds() for each in located] if is_masks else located)
        chosen = np.bincount(cropped, minlength=len(samples)) > 0
        after = placements[name].move_boxes(before, chosen * given)
        kept = np.ones(sum(given), bool) if kept is None else kept
        # What had no area was not cut away.
        kept[chosen.repeat(given)] = _has_area(after) | ~_has_area(before)
    return Objects(given, kept)


def instance_locators(kinds: Kinds) -> list[str]:
    """The fields that can tell whether a crop cuts an object away, best first."""
    names = [
        name
        for name, kind in kinds.items()
        if kind.per_instance and not kind.detached
        if (kind.role, kind.ndim) in (("boxes", 2), ("masks", 4))
    ]
    return sorted(names, key=lambda name: (kinds[name].role != "boxes", name != "instance_bbox"))


def leading(counts: Sequence[int] | Array, length: int) -> Array:
    """(B,length) bool, true in each row's first `count` places."""
    return np.arange(length) < np.asarray(counts)[:, None]


def _has_area(boxes: Array) -> Array:
    positive: Array = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return positive
