"""A folder of images as a Ray Dataset."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from ray.data import Dataset

from ocl_ops.arrays import Array, Sample
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.engine.source import read_items
from ocl_ops.errors import BadSample, SourceError
from ocl_ops.fields.kinds import CANONICAL, IGNORE, KEY, Kind
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.sources.black_and_white import are_black_and_white, as_two_classes
from ocl_ops.sources.files import parse_file, parse_only_file, settle_with_masks
from ocl_ops.sources.folders import IMAGE_SUFFIXES
from ocl_ops.sources.images.flow import FLOW_SUFFIXES, read_flow
from ocl_ops.sources.images.layout import Listing, images_and_label_maps
from ocl_ops.sources.labels import Labels, find_classes, only_label
from ocl_ops.sources.splits import keys_in_split
from ocl_ops.sources.voc.masks import read_class_map


def read_images(
    root: PathLike,
    *,
    labels: Labels = "auto",
    label_maps: PathLike | None = None,
    flow: PathLike | None = None,
    split: str | None = None,
) -> Dataset:
    """Every image below `root`, with its `label`, `class_map` or `flow`.

    Args:
        labels: "folders" takes a class from the sub-folder, and "auto" does so if there are
            several. A list of names, or a regular expression, finds it in the file's name.
        label_maps: A folder of class maps that have the images' names.
        flow: A folder of .flo files, or KITTI's PNGs, that have the images' names.
        split: A sub-folder, such as "train". Class ids are those of the whole folder.
    """
    images = Listing.of(Folder.at(root, reading=True), IMAGE_SUFFIXES, "images")
    maps = flows = None
    if label_maps is not None:
        maps = Listing.of(Folder.at(label_maps, reading=True), IMAGE_SUFFIXES, "label maps")
    elif labels == "auto" and flow is None:
        images, maps = images_and_label_maps(images)
    if flow is not None:
        flows = Listing.of(Folder.at(flow, reading=True), FLOW_SUFFIXES, "flow files")
        if any(name.lower().endswith(".flo") for name in flows.sizes):
            flows = Listing.of(flows.folder, (".flo",), "flow files")  # PNGs there are pictures.
    for other in filter(None, (maps, flows)):
        images = images.without(other)
    maps, flows = (each and each.named_as(images) for each in (maps, flows))
    others = [listing for listing in (maps, flows) if listing]
    for other in others:
        _check_names_match(images, other)

    classes = find_classes(images.files, None if others and labels == "auto" else labels)
    kinds = {name: CANONICAL[name] for name in (KEY, "image")} | classes.kinds
    if maps:
        kinds["class_map"] = replace(CANONICAL["class_map"], dtype="uint8")
    if flows:
        kinds["flow"] = Kind("flow", dtype="float32", ndim=3)
        kinds["flow_valid"] = Kind("label_map", dtype="bool", ndim=3)

    choices = classes.choices()
    every_key = sorted({key for each in (images, *others) for key in each.files})
    items = []
    for key in keys_in_split(every_key, split, images.folder):
        files = (each.files.get(key, []) if each else [] for each in (images, maps, flows))
        size = sum(each.bytes(key) for each in (images, *others))
        items.append((_Entry(key, choices.get(key), *files), size))
    loader = _Loader(
        images.folder,
        maps.folder if maps else None,
        flows.folder if flows else None,
        maps is not None and are_black_and_white(_some_maps(maps)),
    )
    return read_items("Images", items, loader, kinds)


class _Entry(NamedTuple):
    key: str
    classes: dict[str, int] | None
    images: list[str]
    maps: list[str]
    flows: list[str]


@dataclass(frozen=True)
class _Loader:
    images: Folder
    maps: Folder | None
    flows: Folder | None
    black_and_white: bool

    def __call__(self, entry: _Entry, repairs: Counter[str]) -> Sample:
        image = parse_only_file(self.images, entry.images, EncodedImage.from_file)
        if image is None:
            detail = f"{[*entry.maps, *entry.flows][0]} has its name"
            raise BadSample("missing image", detail, str(self.images / entry.key))
        sample: Sample = {KEY: entry.key}
        if entry.classes is not None:
            sample["label"] = only_label(entry.classes, str(self.images / entry.images[0]))
        drawn = {}
        if (
            self.maps
            and (runs := parse_only_file(self.maps, entry.maps, read_class_map)) is not None
        ):
            file = self.maps / entry.maps[0]
            sample["class_map"] = (
                as_two_classes(runs, str(file), repairs) if self.black_and_white else runs
            )
            drawn[file] = runs.shape
        if self.flows and (flow := parse_only_file(self.flows, entry.flows, read_flow)):
            sample["flow"], sample["flow_valid"] = flow
            drawn[self.flows / entry.flows[0]] = flow[0].shape

        image = settle_with_masks(image, drawn, None, repairs)
        plane = image.height, image.width, 1
        if self.maps and not entry.maps:
            repairs["image without a label map, kept with every pixel ignored"] += 1
            sample["class_map"] = RunLengthMask.full(plane, IGNORE)
        if self.flows and not entry.flows:
            repairs["image without flow, kept with no pixel valid"] += 1
            sample["flow_valid"] = RunLengthMask.full(plane, False, bool)
        return sample | {"image": image}


def _check_names_match(images: Listing, other: Listing) -> None:
    if not images.files.keys() & other.files.keys():
        found = (
            f"an image is named {next(iter(images.files))!r}" if images.files else "none is left"
        )
        raise SourceError(
            f"No file in {other.folder} has the name of an image in {images.folder}: one is "
            f"{next(iter(other.files))!r}, and {found}. Give each pair one name, in two folders."
        )


def _some_maps(maps: Listing) -> Iterator[Array]:
    for names in Random(0).sample(list(maps.files.values()), len(maps.files)):
        with suppress(BadSample):
            yield parse_file(maps.folder, names[0], read_class_map).values
