"""A map-style torch Dataset as a Ray Dataset."""

import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import ray
from PIL import Image, UnidentifiedImageError
from ray.data import Dataset

from ocl_ops.arrays import Array, Sample, as_array, is_tensor
from ocl_ops.codecs.image import to_rgb
from ocl_ops.engine.source import read_items
from ocl_ops.engine.startup import start_ray
from ocl_ops.errors import BadSample, FieldError, OclOpsError, OperatorError, SettingError
from ocl_ops.fields.kinds import CANONICAL, KEY, NAMED, Kind, Kinds, parse_kinds
from ocl_ops.fields.layout import validate_and_encode
from ocl_ops.ops.boxes import convert_boxes
from ocl_ops.ops.chain import generators_restored, seed_generators
from ocl_ops.sources.boxes import BoxFormat, repair_objects

# The names in torchvision's detection targets.
_TARGET_FIELDS = {
    "boxes": "instance_bbox",
    "labels": "instance_category",
    "masks": "instance_mask",
    "keypoints": "instance_keypoints",
    "iscrowd": "instance_crowd",
    "area": "instance_area",
}
_ITEMS_TO_TRY = 10


def from_torch(
    dataset: Any,
    convert: Callable[[Any], Sample] | None = None,
    kinds: Mapping[str, Kind | str] | None = None,
) -> Dataset:
    """Each `dataset[i]` once, keyed by its number, with the global generators seeded from that.

    An item is an image; (image, class id); (image, label map); (image, torchvision's detection
    target); or a sample dict. Images are Pillow's, arrays or tensors, in 0..255 or 0..1.

    Args:
        convert: Turns any other item into one of those.
        kinds: Of a dict's own fields, as for `apply`.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or not len(dataset):
        raise SettingError(
            f"from_torch takes a Dataset that has a length above 0 and can be indexed; this "
            f"{type(dataset).__name__} is not one. For an iterable, use ray.data.from_items."
        )
    declared = {"instance_keypoints": NAMED["keypoints"]} | parse_kinds(kinds)
    start_ray()
    loader = _Loader(ray.put([dataset]), convert, declared, len(str(len(dataset) - 1)), Path.cwd())
    with generators_restored():
        first, found = validate_and_encode(_first_good(loader, len(dataset)), declared)
    found = {n: k for n, k in found.items() if n in declared or n in CANONICAL}
    if "label" in found and isinstance(names := getattr(dataset, "classes", None), list | tuple):
        found["label"] = replace(found["label"], class_names=tuple(enumerate(names)))
    size = sum(getattr(value, "nbytes", 8) for value in first.values())
    items = [(index, size) for index in range(len(dataset))]
    fresh = replace(loader)  # Without the dataset that it has cached.
    return read_items("Torch", items, fresh, found, resumable=False)


@dataclass(frozen=True)
class _Loader:
    """The dataset travels once to each node, rather than with every task."""

    reference: Any
    convert: Callable[[Any], Sample] | None
    declared: Kinds
    digits: int
    folder: Path

    @cached_property
    def _dataset(self) -> Any:
        return ray.get(self.reference)[0]

    def __call__(self, index: int, repairs: Counter[str]) -> Sample:
        dataset = self._dataset  # Loading it imports torch, whose generator is seeded next.
        try:
            seed_generators(index)
            with chdir(self.folder if self.folder.is_dir() else "."):  # For its relative paths.
                item = dataset[index]
            sample = _as_sample(self.convert(item) if self.convert else item, repairs)
            if {"image", "instance_bbox"} <= sample.keys():
                size = sample["image"].shape[-3:-1]
                sample = repair_objects(sample, size, self.declared, repairs, BoxFormat())
        except OclOpsError as error:
            raise FieldError(f"dataset[{index}]: {error}") from None
        except Exception as error:
            if isinstance(error, UnidentifiedImageError) or "file is truncated" in str(error):
                raise BadSample("corrupt image", str(error), f"dataset[{index}]") from error
            failure = OperatorError(f"dataset[{index}] failed: {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            raise failure from None
        return {KEY: f"{index:0{self.digits}}"} | sample


def _first_good(loader: _Loader, count: int) -> Sample:
    *earlier, last = range(min(count, _ITEMS_TO_TRY))
    for index in earlier:
        with suppress(BadSample):
            return loader(index, Counter())
    return loader(last, Counter())


def _as_sample(item: Any, repairs: Counter[str]) -> Sample:
    if isinstance(item, Mapping):
        fields = dict(item)
    elif not isinstance(item, tuple | list):
        fields = {"image": item}
    elif len(item) in (1, 2):
        fields = {"image": item[0]} | (_target_fields(item[1]) if item[1:] else {})
    else:
        raise FieldError(f"it has {len(item)} parts. Pass convert= to make a sample dict of it.")
    sample = {}
    for name, value in fields.items():
        name = _TARGET_FIELDS.get(name, name) if fields.keys() & {"boxes", "masks"} else name
        if name == "image":
            value = _pixels(value, repairs)
        elif format_ := getattr(getattr(value, "format", None), "name", None):  # BoundingBoxes.
            value = convert_boxes(as_array(value), format_.lower(), "xyxy")
        elif name == "instance_keypoints" and np.shape(value)[-1] == 2:  # All of them visible.
            value = np.pad(as_array(value), [(0, 0), (0, 0), (0, 1)], constant_values=2)
        elif name == "class_map" and np.shape(value)[:-2] == (1,):
            value = value[0]
        sample[name] = np.asarray(value) if isinstance(value, Image.Image) else value
    return sample


def _target_fields(target: Any) -> Sample:
    if isinstance(target, Mapping) and "annotation" not in target:
        return dict(target)
    if isinstance(target, Integral) or getattr(target, "shape", None) == ():
        return {"label": target}
    if isinstance(target, Image.Image) or len(getattr(target, "shape", ())) in (2, 3):
        return {"class_map": target}
    raise FieldError(
        f"its target is a {type(target).__name__} of an unknown layout. Pass convert= to make a "
        "sample dict of the item, or use torchvision's wrap_dataset_for_transforms_v2."
    )


def _pixels(image: Any, repairs: Counter[str]) -> Array:
    """(...,H,W,3) uint8."""
    if isinstance(image, Image.Image):
        return to_rgb(image)
    pixels = as_array(image)
    if pixels.ndim < 2:
        raise FieldError(f"its image is {image!r:.40}. Pass convert= to make a sample dict of it.")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.shape[-3] in (1, 3) and (is_tensor(image) or pixels.shape[-1] not in (1, 3)):
        pixels = np.moveaxis(pixels, -3, -1)
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1.001:
            raise FieldError(
                f"its image runs from {pixels.min():.3g} to {pixels.max():.3g}, not within 0..1. "
                "Take Normalize out of the dataset's transform, and give the Stream `normalize`."
            )
        levels = pixels * np.float32(255)
        pixels = levels.round().astype(np.uint8)
        repairs["float image, rounded to 8 bits"] += bool(np.abs(levels - pixels).max() > 0.01)
    return np.repeat(pixels, 3, axis=-1) if pixels.shape[-1] == 1 else pixels
