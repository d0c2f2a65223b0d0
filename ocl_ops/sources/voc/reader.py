"""Pascal VOC as a Ray Dataset."""

from dataclasses import replace

import ray
from ray.data import Dataset

from ocl_ops.engine.execution import plain_errors
from ocl_ops.engine.source import read_items
from ocl_ops.engine.startup import start_ray
from ocl_ops.fields.kinds import CANONICAL, KEY, Kinds
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.io.progress import progress_bar
from ocl_ops.sources.voc.classes import find_classes, names_in
from ocl_ops.sources.voc.layout import Entry, Layout, find_layout
from ocl_ops.sources.voc.sample import SampleLoader
from ocl_ops.sources.voc.splits import split_keys

_FILES_PER_SCAN = 500


def read_voc(root: PathLike, split: str | None = None) -> Dataset:
    """Images with their boxes, classes, difficult flags and, where there are any, masks.

    Args:
        root: The folder above `VOCdevkit`, `VOCdevkit`, or one year's folder.
        split: None for every image; "train" for that list in `ImageSets/Main`; or another list
            under `ImageSets`, such as "Segmentation/val".
    """
    layout = find_layout(Folder.at(root, reading=True))
    entries = layout.entries
    keys = list(entries) if split is None else sorted(split_keys(layout, split))
    loader = SampleLoader(
        layout.folder,
        layout.image_folder,
        find_classes(layout, _class_names_used(layout)),
        with_masks=any(entry.instance_maps for entry in entries.values()),
        with_class_maps=any(entry.class_maps for entry in entries.values()),
    )
    chosen = (entries.get(key) or Entry(key) for key in keys)
    return read_items("VOC", [(entry, entry.bytes) for entry in chosen], loader, _kinds(loader))


def _class_names_used(layout: Layout) -> set[str]:
    """Ids must not depend on the split, so tasks look through all of the XML first."""
    start_ray()
    files = [file for entry in layout.entries.values() for file in entry.annotations]
    chunks = [files[at : at + _FILES_PER_SCAN] for at in range(0, len(files), _FILES_PER_SCAN)]
    scan = ray.remote(names_in)
    scans = [scan.remote(layout.folder, chunk) for chunk in chunks]
    names: set[str] = set()
    with plain_errors(), progress_bar("Finding classes", len(files), "files") as bar:
        for chunk, pending in zip(chunks, scans, strict=True):
            names |= ray.get(pending)
            bar.update(len(chunk))
    return names


def _kinds(loader: SampleLoader) -> Kinds:
    names = tuple((id_, name) for name, id_ in loader.classes.ids.items())
    fields = [KEY, "image", "instance_bbox", "instance_category", "instance_difficult"]
    fields += ["instance_has_mask", *["instance_mask"] * loader.with_masks]
    kinds = {name: CANONICAL[name] for name in fields}
    kinds["instance_category"] = replace(kinds["instance_category"], class_names=names)
    if loader.with_class_maps:
        names = names if loader.classes.in_class_maps else ()
        kinds["class_map"] = replace(CANONICAL["class_map"], class_names=names, dtype="uint8")
    return kinds
