"""VOC's mask files, and which object each mask belongs to."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from random import Random

import numpy as np
from PIL import Image

from ocl_ops.arrays import Array, Sample
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import IGNORE
from ocl_ops.io.folder import Folder
from ocl_ops.report import count_fits
from ocl_ops.sources.black_and_white import as_two_classes, is_black_and_white
from ocl_ops.sources.files import open_mask, parse_file
from ocl_ops.sources.voc.classes import UNKNOWN, VOC_COLOURS, VOID_COLOUR, VocClasses, pack_colours

_MOST_MAPS_TRIED = 256
_SAME_CLASS_BONUS, _SAME_NUMBER_BONUS = 0.5, 0.25


def read_class_map(data: bytes, colours: Mapping[int, int] = VOC_COLOURS) -> RunLengthMask:
    """(H,W,1) class ids, uint8 where they fit."""
    return ids_in(open_mask(data), colours)


def ids_in(picture: Image.Image, colours: Mapping[int, int] = VOC_COLOURS) -> RunLengthMask:
    """As `read_class_map`, for an open picture. `colours` maps 0xRRGGBB to ids."""
    labels, coloured = _read_labels(picture)
    if coloured:
        ids = _ids_of_colours(labels.values, colours)
        if ids is None:
            unknown = next(colour for colour in labels.values.tolist() if colour not in colours)
            raise BadSample(
                "unknown mask colour",
                f"#{unknown:06x} is no class; save ids or, for VOC, a labelmap.txt",
            )
        labels = labels.relabel(ids)
    return labels.relabel(labels.values.astype(np.uint8 if labels.values.max() < 256 else np.int32))


def some_maps(folder: Folder, files: list[str], colours: Mapping[int, int]) -> Iterator[Array]:
    """The (H,W,1) ids in files from all over a dataset, until a palette shows that 255 is void."""
    for name in Random(0).sample(files, min(len(files), _MOST_MAPS_TRIED)):
        with suppress(BadSample):
            if (picture := parse_file(folder, name, open_mask)).mode == "P":
                return
            yield np.asarray(ids_in(picture, colours))


def read_instances(
    data: bytes, repairs: Counter[str] | None = None, white: str | None = None
) -> tuple[RunLengthMask, Array]:
    """Binary (K,H,W,1) uint8 masks, none of them empty, and their (K,) ids in the file."""
    picture = open_mask(data)
    labels, coloured = _read_labels(picture)
    ids, void = labels.values, 0 if picture.mode.startswith("I") else IGNORE
    if coloured:
        known = _ids_of_colours(ids, VOC_COLOURS)
        ids, void = (ids, VOID_COLOUR) if known is None else (known, IGNORE)
    greys = labels.relabel(labels.values & 0xFF if coloured else labels.values)
    is_grey = picture.mode != "P" and not (coloured and (labels.values % 0x010101).any())
    if white == "object":
        void = 0
    may_be_one = is_grey and white != "ignore" and greys.values.max() in (255, 65535)
    if may_be_one and is_black_and_white(np.asarray(greys)):  # An object, rather than void.
        ids, void = as_two_classes(greys, "", Counter() if repairs is None else repairs).values, 0
    present, targets = labels.relabel(ids).ranks(0, void)
    return labels.relabel(np.ones(len(ids), np.uint8)).split(targets, len(present)), present


def join_masks(
    objects: Sample,
    masks: RunLengthMask,
    ids: Array,
    class_map: RunLengthMask | None,
    classes: VocClasses,
    folder: Folder,
    repairs: Counter[str],
) -> Sample:
    """Give each object its mask. A mask that is no object's becomes one, boxed by its bounds."""
    bounds = masks.bounds()
    painted = np.zeros(len(masks), int) if class_map is None else masks.majority(class_map)[0]
    categories = painted.astype(int) if classes.in_class_maps else np.zeros(len(masks), int)
    matches = _match_masks(
        objects["instance_bbox"], objects["instance_category"], bounds, categories, ids
    )
    under_boxes = np.append(painted, 0)[matches]
    differing = (under_boxes != 0) & (under_boxes != objects["instance_category"])
    count = int(differing.sum())
    repairs["object whose id in the class map differs; a labelmap.txt may help"] += count
    if classes.in_class_maps:
        fault = (
            f"objects in {folder} have another id in the class map than their name has. List the "
            "classes there in a labelmap.txt, in the order of their ids."
        )
        count_fits(repairs, fault, fitting=int((under_boxes != 0).sum()) - count, misfitting=count)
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


def _match_masks(
    boxes: Array, categories: Array, bounds: Array, mask_categories: Array, mask_ids: Array
) -> Array:
    """(K,) the mask of each of K boxes, or -1, from M masks' (M,4) bounds, classes and ids.

    VOC numbers masks as its XML lists objects, but edited and exported datasets do not. So the
    overlap decides, and the class and the number only tip the balance.
    """
    starts = np.maximum(boxes[:, None, :2], bounds[:, :2])
    stops = np.minimum(boxes[:, None, 2:], bounds[:, 2:])
    overlap = (stops - starts).clip(0).prod(axis=2)
    box_areas, mask_areas = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (boxes, bounds))
    same_class = categories[:, None] == mask_categories
    same_number = np.arange(1, len(boxes) + 1)[:, None] == mask_ids
    iou = overlap / (box_areas[:, None] + mask_areas - overlap)
    scores = iou + _SAME_CLASS_BONUS * same_class + _SAME_NUMBER_BONUS * same_number
    inside = overlap >= mask_areas / 2
    # A mask of another class, which merely lies in the box, is some other object's.
    alike = same_class | (mask_categories == 0) | (iou >= 0.5)
    scores[~((inside & alike) | (same_number & same_class & (overlap > 0)))] = 0

    matches = np.full(len(boxes), -1)
    while scores.any():
        box, mask = np.unravel_index(scores.argmax(), scores.shape)
        matches[box] = mask
        scores[box], scores[:, mask] = 0, 0
    return matches


def _read_labels(picture: Image.Image) -> tuple[RunLengthMask, bool]:
    """(H,W,1) runs, and whether their values are 0xRRGGBB colours rather than ids."""
    if picture.mode not in ("P", "L", "1") and not picture.mode.startswith("I"):
        return RunLengthMask.of(pack_colours(np.asarray(picture.convert("RGB")))[..., None]), True
    labels = RunLengthMask.of(np.asarray(picture)[..., None])
    if picture.mode == "P":
        palette = pack_colours(np.array(picture.getpalette() or (), np.uint8).reshape(-1, 3))
        # PNG optimisers renumber a palette. Void's colour away from 255 gives that away.
        if VOID_COLOUR in palette[:IGNORE] and labels.values.max() < len(palette):
            return labels.relabel(palette[labels.values]), True
    return labels.relabel(labels.values.astype(np.uint8)) if picture.mode == "1" else labels, False


def _ids_of_colours(packed: Array, colours: Mapping[int, int]) -> Array | None:
    """Ids through the table or, for grey saved as RGB, the grey levels. None if neither fits."""
    present, which = np.unique(packed, return_inverse=True)
    if all(colour in colours for colour in present.tolist()):
        return np.array([colours[colour] for colour in present.tolist()])[which]
    return packed & 0xFF if (present % 0x010101 == 0).all() else None
