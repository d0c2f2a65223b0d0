"""Bring fields of any name and layout into the form that the rest of the package expects."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ocl_ops.errors import BadSample, FieldError, SourceError
from ocl_ops.fields.image import EncodedImage
from ocl_ops.fields.kinds import (
    CANONICAL,
    KEY,
    RUN_ROLES,
    Kind,
    Kinds,
    is_per_instance,
    merge_kinds,
)
from ocl_ops.fields.layout import conform, present
from ocl_ops.fields.runs import Runs
from ocl_ops.fields.types import Array, Sample
from ocl_ops.limits import check_bytes
from ocl_ops.ops.boxes import convert_boxes
from ocl_ops.ragged.stacking import pad_stack
from ocl_ops.sources.black_and_white import are_black_and_white, as_two_classes
from ocl_ops.sources.boxes import repair_boxes
from ocl_ops.sources.containers.guessing import as_pixels, guess_kind, main_picture, pixel_scale
from ocl_ops.sources.files import check_mask_size, settle_image

_AXES = {"masks": 4, "boxes": 2, "keypoints": 3}
_BATCH_FIELDS = (
    *("image_size", "instance_valid", "instance_count", "frame_valid"),
    *("pixel_mask", "loss_weight", "global_batch_size"),
)


@dataclass(frozen=True)
class Fitting:
    """What a few samples have shown about all of a dataset's.

    Attributes:
        picture: The field that gives the others their size, if there is one.
        scales: For pictures that are not uint8, what to multiply them by.
        moved: New names, for fields whose own are kept for something else.
        black_and_white: The label maps in which 255 marks the object.
    """

    kinds: Kinds
    picture: str | None
    scales: Mapping[str, int]
    moved: Mapping[str, str]
    black_and_white: tuple[str, ...] = ()

    @classmethod
    def of(cls, samples: Sequence[Sample], declared: Kinds, where: str) -> "Fitting":
        """Boxes that are `declared` in another format become pixel x1,y1,x2,y2."""
        moved = {
            name: f"source_{name}"
            for name in dict.fromkeys(name for sample in samples for name in sample)
            if not any(_may_be_called(name, each[name]) for each in samples if name in each)
        }
        # An empty list shows neither a dtype nor a shape, so it counts only if there is no other.
        filled = {name for each in samples for name, value in each.items() if not _is_empty(value)}
        samples = [
            _renamed({n: v for n, v in each.items() if not (n in filled and _is_empty(v))}, moved)
            for each in samples
        ]
        picture = next(filter(None, map(main_picture, samples)), None)
        kinds = {moved.get(name, name): _in_pixels(kind) for name, kind in declared.items()}
        for sample in sorted(samples, key=lambda sample: picture not in sample):
            shape = _rgb_shape(sample[picture].shape) if picture in sample else ()
            kinds = {name: guess_kind(name, v, shape) for name, v in sample.items()} | kinds
        scales = {
            name: pixel_scale(values)
            for name, kind in kinds.items()
            if kind.role == "image"
            if (values := [v for each in samples if isinstance(v := each.get(name), np.ndarray)])
        }

        draft = cls(kinds, picture, scales, {})
        found: Kinds = {}
        framed: set[str] = set()
        for _, own in first_good(samples, lambda each: draft._fit(each, Counter(), where), where):
            found = merge_kinds(found, {n: k for n, k in own.items() if _agrees(k, found.get(n))})
            framed |= {n for n, k in own.items() if k.role in RUN_ROLES and not k.detached}
        # A mask that fits its image in some samples must in all.
        found |= {name: replace(found[name], detached=False) for name in framed}
        unseen = {
            name: replace(kind, dtype=kind.dtype or "uint8", ndim=_AXES.get(kind.role, 3))
            for name, kind in kinds.items()
            if name not in found and kind.role != "plain"
        }
        white = tuple(
            name
            for name, kind in found.items()
            if kind.role == "label_map" and kind.ndim == 3 and not kind.planar
            if are_black_and_white(np.asarray(each[name]) for each in samples if name in each)
        )
        return cls(found | unseen, picture, scales, moved, white)

    def __call__(self, sample: Sample, repairs: Counter[str], where: str) -> Sample:
        """Raises BadSample for a sample that is unlike the others."""
        sample = _renamed(sample, self.moved)
        for name in (name for name in self.black_and_white if name in sample):
            sample = sample | {
                name: as_two_classes(Runs.of(np.atleast_3d(sample[name])), where, repairs)
            }
        if self.picture in sample and all(map(self._is_as_stored, sample, sample.values())):
            return self._framed(sample, repairs, where)
        for name, kind in self.kinds.items():
            if kind.role == "plain" and kind.ndim > 1 and _is_empty(sample.get(name)):
                sample = sample | {name: _no_rows(kind, ())}
        values, kinds = self._fit(sample, repairs, where)
        for name, kind in kinds.items():
            known = self.kinds.get(name, kind)
            if known == kind:
                continue
            if kind.role in RUN_ROLES and not known.detached and self.picture:
                check_mask_size(values[name].shape, values[self.picture].shape, where)
            if not _agrees(kind, known):
                layouts = [f"{each.dtype} with {each.ndim} axes" for each in (kind, known)]
                detail = f"{name!r} is {layouts[0]} here, and {layouts[1]} elsewhere"
                raise BadSample("field of another layout", detail, where)
        return present(values, kinds)

    def _is_as_stored(self, name: str, value: Any) -> bool:
        """Whether a field needs no checking, as the image and label of most datasets do not."""
        kind = self.kinds.get(name)
        if kind is None or kind.per_instance:
            return False
        if name == self.picture:
            return isinstance(value, EncodedImage) and kind.ndim == 3
        dtype = getattr(value, "dtype", type(value).__name__)
        return not kind.ndim and not getattr(value, "ndim", 0) and str(dtype) == kind.dtype

    def _fit(self, sample: Sample, repairs: Counter[str], where: str) -> tuple[Sample, Kinds]:
        for name, scale in self.scales.items():
            if isinstance(sample.get(name), np.ndarray):
                sample = sample | {name: _rgb(name, sample[name], scale, repairs, where)}
        if self.picture and self.picture not in sample:
            raise BadSample("missing image", f"it has only {list(sample)[1:]}", where)
        sample = self._framed(dict(sample), repairs, where)
        try:
            return conform(sample, self.kinds)
        except FieldError as error:
            if "has no kind" in str(error):  # Its like will be in many samples.
                raise FieldError(f"{where}: {error}") from None
            detail = str(error).partition(": ")[2].partition(". ")[0]
            raise BadSample("fields that do not fit together", detail, where) from None

    def _framed(self, sample: Sample, repairs: Counter[str], where: str) -> Sample:
        """Settle the image's rotation, put boxes in its pixels, and give it its objects."""
        image = sample[self.picture] if self.picture else None
        if isinstance(image, EncodedImage) and self.picture:
            labels = (v for v in sample.values() if isinstance(v, Runs | np.ndarray) and v.ndim > 2)
            drawn: Any = next((v.shape[-3:-1] for v in labels if v.shape[-1] == 1), None)
            image = sample[self.picture] = settle_image(image, drawn, repairs)
        size = None if image is None else image.shape[-3:-1]
        rows = [name for name, kind in self.kinds.items() if is_per_instance(name, kind)]
        if size and rows and not any(name in sample for name in rows):
            return sample | {name: _no_rows(self.kinds[name], size) for name in rows}
        for name, kind in self.kinds.items():
            if kind.role == "boxes" and name in sample:
                boxes = np.asarray(sample[name])
                if boxes.dtype.kind not in "iuf" or boxes.size % 4 or not np.isfinite(boxes).all():
                    raise BadSample("bad box", f"{name!r} is not rows of four numbers", where)
                written = kind.converted_from or "xyxy"
                sample[name] = convert_boxes(boxes.reshape(-1, 4), written, "xyxy", size)
        if size and "instance_bbox" in sample:
            sample["instance_bbox"], kept = repair_boxes(sample["instance_bbox"], size, repairs)
            for name in [] if kept.all() else sample:
                if name in rows or is_per_instance(name):
                    sample[name] = _kept_rows(sample[name], kept)
        return sample


def first_good(items: Iterable[Any], load: Callable[[Any], Any], where: str) -> list[Any]:
    """What `load` makes of those items that it can read. It is an error if there are none."""
    good, bad = [], []
    for item in items:
        try:
            good.append(load(item))
        except BadSample as error:
            bad.append(error)
    if not good:
        if bad:
            raise SourceError(f"{bad[0]}. None of the {len(bad)} samples tried can be read.")
        raise SourceError(f"{where} holds no samples. Check the path, and what wrote the files.")
    return good


def padded_rows(name: str, rows: Sequence[Array]) -> Sample:
    """N arrays of different lengths as one, padded with zeros, and `<name>.lengths`, (N,)."""
    longest = map(max, zip(*(row.shape for row in rows), strict=True))
    check_bytes(len(rows) * prod(longest) * rows[0].itemsize)
    return {name: pad_stack(rows), f"{name}.lengths": np.array([len(row) for row in rows])}


def _is_empty(value: Any) -> bool:
    return isinstance(value, list) and not value


def _renamed(sample: Sample, names: Mapping[str, str]) -> Sample:
    return {names.get(name, name): value for name, value in sample.items()} if names else sample


def _may_be_called(name: str, value: Any) -> bool:
    """Whether a value is what its name promises, where the name has a fixed meaning."""
    if name == "image":
        return getattr(value, "ndim", 0) > 1 and value.dtype != np.uint16
    if name in _BATCH_FIELDS:
        return False
    try:
        if name in CANONICAL or is_per_instance(name):
            conform({KEY: "", name: value}, {})
    except FieldError:
        return False
    return True


def _agrees(kind: Kind, known: Kind | None) -> bool:
    try:
        merge_kinds({"": known or kind}, {"": kind})
    except FieldError:
        return False
    return True


def _in_pixels(kind: Kind) -> Kind:
    written = kind.box_format + "_unit" * (kind.box_units == "unit")
    if kind.role != "boxes" or written == "xyxy":
        return kind
    return replace(kind, box_format="xyxy", box_units="pixels", converted_from=written)


def _rgb_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > 2 and shape[-1] in (1, 3, 4):
        return (*shape[:-1], 3)
    return (*shape[:-3], *shape[-2:], 3) if len(shape) == 2 or shape[-3] in (1, 3) else (*shape, 3)


def _rgb(name: str, value: Array, scale: int, repairs: Counter[str], where: str) -> Array:
    """Grey, RGB or RGBA numbers, with channels first or last -> (...,H,W,3) uint8."""
    if value.ndim < 2 or value.dtype.kind not in "biuf" or not value.size:
        raise BadSample("corrupt image", f"{name!r} is {value.dtype} {value.shape}", where)
    if value.dtype != np.uint8:
        value, rounded = as_pixels(name, value, scale, where)
        repairs["image whose numbers are not whole grey levels, rounded"] += rounded
    if value.ndim == 2 or value.shape[-1] not in (1, 3, 4):
        planar = value.ndim > 2 and value.shape[-3] in (1, 3)
        value = np.moveaxis(value, -3, -1) if planar else value[..., None]
    if value.shape[-1] == 4:
        repairs["image with a fourth channel, taken for alpha and left out"] += 1
    return value.repeat(3, axis=-1) if value.shape[-1] == 1 else value[..., :3]


def _no_rows(kind: Kind, size: tuple[int, ...]) -> Any:
    if kind.dtype in ("str", "unknown"):
        return []
    if kind.role == "masks":
        return np.zeros((0, *size) if kind.planar else (0, *size, 1), kind.dtype or "uint8")
    trailing = {"boxes": (4,), "keypoints": (0, 3)}.get(kind.role, (0,) * max(kind.ndim - 1, 0))
    return np.zeros((0, *trailing), kind.dtype) if kind.dtype else None


def _kept_rows(value: Any, kept: Array) -> Any:
    if np.isscalar(value) or not getattr(value, "ndim", 1) or len(value) != len(kept):
        return value  # `conform` will say so.
    if isinstance(value, list):
        return [item for item, keep in zip(value, kept, strict=True) if keep]
    return value.take(np.flatnonzero(kept)) if isinstance(value, Runs) else value[kept]
