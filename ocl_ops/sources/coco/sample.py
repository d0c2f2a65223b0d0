"""Build one sample from its image and its share of the JSON."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from ocl_ops.arrays import Sample, Size
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import CANONICAL, IGNORE, KEY, Kind, Kinds
from ocl_ops.io.folder import Folder
from ocl_ops.sources.coco.annotation import Annotation, join_objects, parse_annotations
from ocl_ops.sources.coco.categories import Categories
from ocl_ops.sources.coco.document import Packed
from ocl_ops.sources.coco.masks import read_masks
from ocl_ops.sources.coco.objects import (
    class_ids,
    instance_fields,
    read_segment_ids,
    segment_planes,
)
from ocl_ops.sources.files import naming, parse_file, settle_with_masks

Role = Literal["objects", "stuff", "panoptic"]


class Labels(NamedTuple):
    """What the JSON file `source` says of one image, and that image's panoptic PNG."""

    role: Role
    source: str
    text: Packed
    picture: Folder | None


@dataclass(slots=True)
class Entry:
    """`size` is as the JSON declares it. `fault` is why the image must be set aside, in detail."""

    key: str
    file: str
    image_id: str
    size: Size | None
    bytes: int
    labels: list[Labels] = field(default_factory=list)
    fault: tuple[str, str] | None = None


@dataclass(frozen=True)
class SampleLoader:
    """Every sample gets every field that the dataset has at all."""

    folder: Folder
    categories: dict[Role, Categories]
    with_masks: bool
    with_class_maps: bool
    with_captions: bool
    with_text_ids: bool

    @property
    def kinds(self) -> Kinds:
        kinds = {name: CANONICAL[name] for name in (KEY, "image")}
        kinds["image_id"] = Kind(dtype="str" if self.with_text_ids else "int64")
        if things := self.categories.get("objects") or self.categories.get("panoptic"):
            names = ["bbox", "category", "crowd", "has_mask", *["mask"] * self.with_masks]
            kinds |= {f"instance_{name}": CANONICAL[f"instance_{name}"] for name in names}
            category = replace(kinds["instance_category"], class_names=things.names)
            kinds["instance_category"] = category
            kinds["instance_area"] = Kind(per_instance=True, dtype="float32", ndim=1)
            if points := things.point_names:
                kinds["instance_keypoints"] = Kind(
                    "keypoints", per_instance=True, point_names=points, dtype="float32", ndim=3
                )
        if stuff := self.categories.get("stuff"):
            kinds["stuff_mask"] = Kind("masks", dtype="uint8", ndim=4)
            kinds["stuff_category"] = Kind(fill=-1, class_names=stuff.names, dtype="int64", ndim=1)
        if self.with_class_maps:
            classes = self.categories["panoptic"].names
            kinds["class_map"] = replace(
                CANONICAL["class_map"], class_names=classes, dtype=self._class_dtype
            )
        if self.with_captions:
            kinds["captions"] = Kind(dtype="str", ndim=1)
        return kinds

    @property
    def _class_dtype(self) -> str:
        ids = (id_ for id_, _ in self.categories["panoptic"].names)
        return "uint8" if all(0 <= id_ < IGNORE for id_ in ids) else "int64"

    def __call__(self, entry: Entry, repairs: Counter[str]) -> Sample:
        with naming(self.folder / entry.file):
            if entry.fault:
                raise BadSample(*entry.fault)
            return self._load(entry, repairs)

    def _load(self, entry: Entry, repairs: Counter[str]) -> Sample:
        image = parse_file(self.folder, entry.file, EncodedImage.from_file)
        objects, captions = _gather(entry.labels)
        pictures = [each.picture for each in entry.labels if each.picture]
        ids = parse_file(pictures[0], "", read_segment_ids) if pictures else None
        everything = [each for group in objects.values() for each in group]
        drawn = {pictures[0]: ids.shape} if ids else {}
        rle_size = next(filter(None, (each.mask_size for each in everything)), None)
        image = settle_with_masks(image, drawn, rle_size or entry.size, repairs)
        size = image.height, image.width
        if entry.size != size:
            if entry.size and everything and not (drawn or rle_size):
                _check_frame(entry.size, size, everything)
            repairs["width or height absent or wrong, taken from the image"] += 1

        id_ = entry.image_id if self.with_text_ids else np.int64(entry.image_id)
        sample = {KEY: entry.key, "image": image, "image_id": id_}
        if "panoptic" in self.categories:
            sample |= self._panoptic(
                ids or RunLengthMask.full((*size, 1), 0), objects["panoptic"], repairs
            )
        if things := self.categories.get("objects"):
            masks = read_masks([each.segmentation for each in objects["objects"]], size, repairs)
            sample |= instance_fields(objects["objects"], *masks, things, repairs)
        if stuff := self.categories.get("stuff"):
            shapes = [each.segmentation for each in objects["stuff"]]
            sample["stuff_mask"] = read_masks(shapes, size, repairs)[0]
            sample["stuff_category"] = class_ids(objects["stuff"], stuff)
        if not self.with_masks:
            sample.pop("instance_mask", None)
        return sample | {"captions": captions} if self.with_captions else sample

    def _panoptic(
        self, ids: RunLengthMask, segments: list[Annotation], repairs: Counter[str]
    ) -> Sample:
        categories, fields = self.categories["panoptic"], {}
        planes = segment_planes(ids, segments, repairs)
        if "objects" not in self.categories:
            masks = ids.relabel(np.ones(len(planes), np.uint8)).split(planes, len(segments))
            drawn = np.isin(np.arange(len(segments)), planes)
            fields = instance_fields(segments, masks, drawn, categories, repairs)
        if self.with_class_maps:
            classes = np.append(class_ids(segments, categories), IGNORE).astype(self._class_dtype)
            fields["class_map"] = ids.relabel(classes[planes])
        return fields


def _gather(labels: list[Labels]) -> tuple[dict[Role, list[Annotation]], list[str]]:
    """The objects for each role, and the captions."""
    objects: dict[Role, list[Annotation]] = {"objects": [], "stuff": [], "panoptic": []}
    captions: list[str] = []
    for role, source, text, picture in labels:
        try:
            annotations = parse_annotations(text.unpack())
        except BadSample as bad:
            raise BadSample(bad.cause, f"in {source}, {bad.detail}") from bad
        captions += [str(each.caption) for each in annotations if each.caption is not None]
        if picture:
            segments = [part for each in annotations for part in each.segments_info or ()]
            objects[role] = objects[role] or segments
        else:
            join_objects(objects[role], [each for each in annotations if each.is_object])
    return objects, captions


def _check_frame(declared: Size, size: Size, objects: list[Annotation]) -> None:
    """A wrong size is harmless unless the labels seem to have been drawn at that size."""
    (height, width), (true_height, true_width) = declared, size
    scaled = abs(height * true_width - width * true_height) <= max(declared)
    boxes = (each.bbox for each in objects if each.bbox and len(each.bbox) == 4)
    if scaled or any(x + w > true_width + 1 or y + h > true_height + 1 for x, y, w, h in boxes):
        detail = f"they are for {declared} but the image is {size}, as (height, width)"
        raise BadSample("labels for another size", detail)
