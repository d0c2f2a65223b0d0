"""COCO as a Ray Dataset."""

from collections.abc import Sequence

from ray.data import Dataset

from ocl_ops.engine.source import read_items
from ocl_ops.io.folder import PathLike
from ocl_ops.sources.coco.catalog import make_catalog


def read_coco(
    annotations: PathLike | Sequence[PathLike],
    images: PathLike | None = None,
    *,
    split: str | None = None,
) -> Dataset:
    """Images with whatever their JSON has: instances, stuff, segments, keypoints and captions.

    Args:
        annotations: A JSON file; a list of them, which are joined per image; or a dataset's folder.
        images: The folder that `file_name` starts from. By default, the usual places are tried.
        split: Which of a folder's files to read, such as "train" or "val2017". None for all.
    """
    catalog = make_catalog(annotations, images, split)
    items = [(entry, entry.bytes) for entry in catalog.entries]
    return read_items("COCO", items, catalog.loader, catalog.loader.kinds, catalog.repairs)
