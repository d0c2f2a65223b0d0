"""Build one sample from its image, XML and mask files."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from ocl_ops.arrays import Array, Sample, Size
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import IGNORE, KEY
from ocl_ops.io.folder import Folder
from ocl_ops.sources.boxes import BoxFormat, repair_boxes
from ocl_ops.sources.files import parse_only_file, settle_with_masks
from ocl_ops.sources.voc.annotation import Annotation, parse_annotation
from ocl_ops.sources.voc.classes import UNKNOWN, Classes
from ocl_ops.sources.voc.layout import Entry
from ocl_ops.sources.voc.masks import match_masks, read_class_map, read_instances


@dataclass(frozen=True)
class SampleLoader:
    """Where a dataset has masks or class maps at all, every sample gets those fields."""

    folder: Folder
    image_folder: str
    classes: Classes
    with_masks: bool
    with_class_maps: bool

    def __call__(self, entry: Entry, repairs: Counter[str]) -> Sample:
        image = parse_only_file(self.folder, entry.images, EncodedImage.from_file)
        if image is None:
            labels = [*entry.annotations, *entry.instance_maps, *entry.class_maps]
            detail = f"{labels[0] if labels else 'the split list'} names it"
            expected = self.folder / self.image_folder / entry.key
            raise BadSample("missing image", detail, str(expected))
        read_xml = partial(parse_annotation, repairs=repairs)
        read_classes = partial(read_class_map, colours=self.classes.colours)
        annotation = parse_only_file(self.folder, entry.annotations, read_xml)
        class_map = parse_only_file(self.folder, entry.class_maps, read_classes)
        instances = parse_only_file(self.folder, entry.instance_maps, read_instances)

        drawn = {}
        if class_map is not None:
            drawn[self.folder / entry.class_maps[0]] = class_map.shape
        if instances:
            drawn[self.folder / entry.instance_maps[0]] = instances[0].shape
        image = settle_with_masks(image, drawn, annotation.size if annotation else None, repairs)
        size = image.height, image.width

        if annotation:
            _count_header_faults(annotation, entry, size, repairs)
        elif not drawn:
            repairs["image without labels, kept with no objects"] += 1
        objects = self._objects(annotation, size, repairs)
        if instances:
            objects = _join_masks(objects, *instances, class_map, self.classes, repairs)
        elif self.with_masks:
            objects["instance_mask"] = RunLengthMask.full(
                (len(objects["instance_bbox"]), *size, 1), 0
            )
        sample = {KEY: entry.key, "image": image} | objects
        if self.with_class_maps:
            sample["class_map"] = (
                RunLengthMask.full((*size, 1), IGNORE) if class_map is None else class_map
            )
        return sample

    def _objects(self, annotation: Annotation | None, size: Size, repairs: Counter[str]) -> Sample:
        objects = annotation.objects if annotation else []
        written = np.array([each.corners for each in objects])
        boxes, kept = repair_boxes(written, size, repairs, BoxFormat(), first_pixel=1)
        ids = self.classes.ids
        return {
            "instance_bbox": boxes[kept],
            "instance_category": np.array([ids[each.name] for each in objects], np.int64)[kept],
            "instance_difficult": np.array([each.difficult for each in objects], bool)[kept],
            "instance_has_mask": np.zeros(kept.sum(), bool),
        }


def _count_header_faults(
    annotation: Annotation, entry: Entry, size: Size, repairs: Counter[str]
) -> None:
    if annotation.size != size:
        repairs["<size> absent or wrong, taken from the image"] += 1
    if annotation.filename.replace("\\", "/").split("/")[-1] != entry.images[0].split("/")[-1]:
        repairs["<filename> absent or wrong, image found by the XML's name"] += 1


def _join_masks(
    objects: Sample,
    masks: RunLengthMask,
    ids: Array,
    class_map: RunLengthMask | None,
    classes: Classes,
    repairs: Counter[str],
) -> Sample:
    """Give each object its mask. A mask that is no object's becomes one, boxed by its bounds."""
    bounds = masks.bounds()
    painted = np.zeros(len(masks), int) if class_map is None else masks.majority(class_map)[0]
    categories = painted.astype(int) if classes.in_class_maps else np.zeros(len(masks), int)
    matches = match_masks(
        objects["instance_bbox"], objects["instance_category"], bounds, categories, ids
    )
    under_boxes = np.append(painted, 0)[matches]
    differing = (under_boxes != 0) & (under_boxes != objects["instance_category"])
    repairs["object whose id in the class map differs; a labelmap.txt may help"] += int(
        differing.sum()
    )
    extra = np.setdiff1d(np.arange(len(masks)), matches)
    categories[categories == 0] = classes.ids.get(UNKNOWN, 0)
    repairs["mask with neither a box nor a class, dropped"] += int((categories[extra] == 0).sum())
    extra = extra[categories[extra] != 0]
    repairs["mask without a box, boxed by its bounds"] += len(extra)
    repairs["object without a mask in an image with masks"] += int((matches < 0).sum())

    planes = np.concatenate([matches, extra])
    added = {
        "instance_bbox": bounds[extra],
        "instance_category": categories[extra],
        "instance_difficult": np.zeros(len(extra), bool),
    }
    joined = {name: np.concatenate([objects[name], more]) for name, more in added.items()}
    return joined | {"instance_has_mask": planes >= 0, "instance_mask": masks.take(planes)}
