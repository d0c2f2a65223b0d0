"""Which objects a view keeps, and their boxes once they have turned or been covered."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ocl_ops.arrays import Array, Sample
from ocl_ops.augment.view import ObjectFilter
from ocl_ops.fields import Boxes, Kind, Masks, OrientedBoxes
from ocl_ops.fields.clips import select
from ocl_ops.transforms import Transform

_LEAST_SIDE = 1e-3  # In pixels. Less is what rounding leaves of a box that was cut away.


class Locators(NamedTuple):
    """The fields that say where the objects are; "" where there is none.

    Other masks, such as those of parts, may vanish while their objects stay.
    """

    boxes: str
    masks: str
    oriented: str

    @classmethod
    def among(cls, kinds: Mapping[str, Kind], names: Collection[str] | None = None) -> "Locators":
        def first(family: type[Kind], standard: str, *, only_standard: bool = False) -> str:
            found = [
                name
                for name, kind in kinds.items()
                if isinstance(kind, family) and kind.per_instance and not kind.detached
                if not (kind.holds_ids and kind.padding) and (names is None or name in names)
            ]
            return standard if standard in found else "" if only_standard else next(iter(found), "")

        boxes = first(Boxes, "instance_bbox")
        masks = first(Masks, "instance_mask", only_standard=bool(boxes))
        return cls(boxes, masks, first(OrientedBoxes, "instance_obb"))

    def after_moving(
        self,
        kinds: Mapping[str, Kind],
        before: Sample,
        after: Sample,
        transform: Transform,
        rule: ObjectFilter | None,
    ) -> Sample:
        """`after`, with turned boxes made tight, and less the objects that no longer show."""
        bounds = {name: kinds[name].bounds(after[name]) for name in self if name in after}
        if self.oriented in bounds:  # They are not clipped when they move.
            corners = kinds[self.oriented].bounds(before[self.oriented])
            bounds[self.oriented] = _overlap(bounds[self.oriented], transform.move_boxes(corners))
        if self.boxes in bounds and not transform.keeps_boxes_upright:
            for name in (self.oriented, self.masks):
                bounds[self.boxes] = _tightened(bounds[self.boxes], bounds.get(name))
            after[self.boxes] = bounds[self.boxes]
        keep: Any = np.True_
        for name, boxes in bounds.items():
            if not (shows := _have_area(boxes)).all():  # What had no area was not cut away.
                keep = keep & (shows | ~_have_area(kinds[name].bounds(before[name])))
        if rule and self.boxes in bounds:
            sides = bounds[self.boxes][..., 2:] - bounds[self.boxes][..., :2]
            short, long = sides.min(axis=-1), sides.max(axis=-1)
            passes = (short >= rule.min_size) & (long / rule.max_aspect_ratio <= short)
            if rule.min_visibility:
                passes &= transform.visible_shares(before[self.boxes]) >= rule.min_visibility
            keep = keep & _in_any_frame(passes)
        return after if keep.all() else select_objects(after, kinds, keep.nonzero()[0])

    def after_covering(
        self, kinds: Mapping[str, Kind], before: Sample, after: Sample, hidden: Array
    ) -> Sample:
        """`after`, with boxes around what an (h,w) bool leaves of them, and less any it hides."""
        count = count_objects(after, kinds)
        had_mask, keep = np.zeros(count, bool), np.ones(count, bool)
        boxes = after[self.boxes].copy() if self.boxes in after else None
        if self.masks in after:
            kind = kinds[self.masks]
            assert isinstance(kind, Masks)
            was, now = kind.spans(before[self.masks]).areas(), after[self.masks].areas()
            had_mask, keep = was > 0, (now > 0) | (was == 0)
            if boxes is not None:
                boxes[now < was] = after[self.masks].bounds()[now < was]
        if boxes is not None:
            for k in (~had_mask & _have_area(boxes)).nonzero()[0]:
                boxes[k] = _uncovered(boxes[k], hidden)
                keep[k] = boxes[k].any()
            after[self.boxes] = boxes
        return after if keep.all() else select_objects(after, kinds, keep.nonzero()[0])


def count_objects(sample: Sample, kinds: Mapping[str, Kind]) -> int:
    for name, kind in kinds.items():
        if kind.per_instance and name in sample:
            return len(sample[name])
    return 0


def select_objects(sample: Sample, kinds: Mapping[str, Kind], numbers: Array) -> Sample:
    """These rows of every field that has one for each object."""
    rows = numbers.tolist()
    own = (name for name, kind in kinds.items() if kind.per_instance and name in sample)
    return sample | {name: select(sample[name], rows) for name in own}


def _have_area(boxes: Array) -> Array:
    sides = boxes[..., 2:] - boxes[..., :2]
    return _in_any_frame(np.minimum(sides[..., 0], sides[..., 1]) > _LEAST_SIDE)


def _in_any_frame(truths: Array) -> Array:
    return truths if truths.ndim == 1 else np.asarray(truths.any(tuple(range(1, truths.ndim))))


def _overlap(boxes: Array, others: Array) -> Array:
    return boxes.clip(np.tile(others[..., :2], 2), np.tile(others[..., 2:], 2))


def _tightened(boxes: Array, outlines: Array | None) -> Array:
    if outlines is None or outlines.shape != boxes.shape:
        return boxes
    has_outline = (outlines[..., 2:] > outlines[..., :2]).all(axis=-1, keepdims=True)
    return np.where(has_outline, outlines, boxes).astype(np.float32)


def _uncovered(box: Array, hidden: Array) -> Array:
    """The bounds of a box's pixels that are not hidden; zeros if there are none."""
    (left, top), (right, bottom) = box[:2].astype(int), np.ceil(box[2:]).astype(int)
    shown = ~hidden[top:bottom, left:right]
    rows, columns = np.flatnonzero(shown.any(axis=1)), np.flatnonzero(shown.any(axis=0))
    if not len(rows):
        return np.zeros(4)
    found = [left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1]
    return _overlap(np.array(found, np.float32), box)
