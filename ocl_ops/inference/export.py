"""Predictions in formats that other tools read."""

import io
import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from ocl_ops.arrays import Array, Sample
from ocl_ops.errors import FieldError, StoreError
from ocl_ops.fields.kinds import KEY
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.sources.voc.classes import voc_palette
from ocl_ops.store.reading import samples
from ocl_ops.store.store import Store

if TYPE_CHECKING:
    from ray.data import Dataset


def export_coco(predictions: "PathLike | Store | Dataset", file: PathLike) -> int:
    """Write detections as a COCO results file, and return their number.

    An image's id is its `image_id` or else its key, as a number if it is all digits.
    """
    results = [result for sample in samples(predictions) for result in _coco_results(sample)]
    Folder.at(file).save("", json.dumps(results).encode())
    return len(results)


def export_masks(
    predictions: "PathLike | Store | Dataset", folder: PathLike, *, overwrite: bool = False
) -> int:
    """Write `<key>.png` for each sample, and return their number.

    A label map's pixels hold its ids. For detections, pixel k+1 marks object k, and the higher
    score wins an overlap. Files have VOC's palette or, for ids above 255, 16 bits of grey.
    """
    target = masks_folder(folder, overwrite=overwrite)
    names: set[str] = set()
    for sample in samples(predictions):
        key = sample[KEY]
        path = PurePosixPath(f"{key}.png")
        if path.is_absolute() or ".." in key.replace("\\", "/").split("/") or str(path) in names:
            raise FieldError(
                f"The key {key!r} comes twice, or names a file outside {target}. Give the samples "
                "other keys with ocl_ops.apply."
            )
        names.add(str(path))
        target.save(str(path), _png(_labels(sample), key))
    return len(names)


def masks_folder(folder: PathLike, *, overwrite: bool) -> Folder:
    """The folder, if masks may be written there."""
    target = Folder.at(folder)
    if not overwrite and (target.files() or target.folders()):
        raise StoreError(
            f"{target} is not empty, and masks would replace images of the same name. Choose "
            "another folder, or pass overwrite=True (--overwrite)."
        )
    return target


def _coco_results(sample: Sample) -> Iterator[dict[str, Any]]:
    if "instance_score" not in sample:
        raise FieldError(
            f"Sample {sample[KEY]!r} has no scored detections. Export the result of "
            "predict(..., output='detections')."
        )
    key = sample[KEY]
    image_id = np.asarray(sample.get("image_id", int(key) if key.isdecimal() else key)).item()
    for k, (x1, y1, x2, y2) in enumerate(sample["instance_bbox"].tolist()):
        result = {
            "image_id": image_id,
            "category_id": int(sample["instance_category"][k]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": float(sample["instance_score"][k]),
        }
        if "instance_mask" in sample:
            (runs,) = coco_masks.encode(
                np.asfortranarray(sample["instance_mask"][k] != 0, np.uint8)
            )
            result["segmentation"] = {"size": runs["size"], "counts": runs["counts"].decode()}
        yield result


def _labels(sample: Sample) -> Array:
    """(H,W) integers."""
    if "instance_mask" in sample and "instance_score" in sample:
        masks = sample["instance_mask"][..., 0]
        labels = np.zeros(masks.shape[1:], np.int32)
        for k in np.argsort(sample["instance_score"], kind="stable"):
            labels[masks[k] != 0] = k + 1
        return labels
    found = np.asarray(sample.get("prediction"))
    if found.shape[2:] != (1,) or found.dtype.kind not in "iu":
        raise FieldError(
            f"Sample {sample[KEY]!r} has no predicted masks. Export the result of "
            "predict(..., output='label_map'), or detections that have masks."
        )
    return found[..., 0]


def _png(labels: Array, key: str) -> bytes:
    if labels.min() < 0 or labels.max() > 65535:
        raise FieldError(f"Sample {key!r} has ids outside 0..65535, which a PNG cannot hold.")
    if labels.max() > 255:
        picture = Image.fromarray(labels.astype(np.uint16))
    else:
        picture = Image.fromarray(labels.astype(np.uint8))
        picture.putpalette(voc_palette().tobytes())
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
