"""Inputs that nothing was tuned to, made from a real COCO sample and kept in COCO's layout."""

import json
import os
from itertools import cycle, islice

import numpy as np
from PIL import Image
from workloads import coco_originals


def make(source, target, count, *, side=None, suffix=".jpg", objects=None, originals=25):
    """`count` links to images whose long side is `side`, with their own or so many `objects`."""
    categories, found = coco_originals(source)
    (target / "images").mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    polygons = [[o for o in own if isinstance(o["segmentation"], list)] for _, _, own in found]
    made = []
    for (path, size, _), own in islice(zip(found, polygons, strict=True), originals):
        scale = side / max(size) if side else 1
        picture = Image.open(path).convert("RGB")
        picture = picture.resize([round(length * scale) for length in picture.size], Image.BICUBIC)
        if scale > 1:  # A sensor's noise, without which the file would be far too small.
            noise = rng.integers(-4, 5, (picture.height, picture.width, 1), np.int16)
            picture = Image.fromarray((np.array(picture) + noise).clip(0, 255).astype(np.uint8))
        picture.save(file := target / f"{len(made)}{suffix}", quality=92)
        own = own if objects is None else list(islice(cycle(own), objects))
        made.append((file, picture.size, [_scaled(each, scale) for each in own]))
    for id_, (file, (width, height), own) in enumerate(islice(cycle(made), count)):
        os.link(file, target / "images" / (name := f"{id_:06}{suffix}"))
        images.append({"id": id_, "file_name": name, "height": height, "width": width})
        annotations += [
            each | {"id": len(annotations) + n, "image_id": id_} for n, each in enumerate(own)
        ]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (target / "instances.json").write_text(json.dumps(document))


def _scaled(annotation, scale):
    rings = [np.round(np.multiply(ring, scale), 2).tolist() for ring in annotation["segmentation"]]
    return annotation | {"bbox": [scale * n for n in annotation["bbox"]], "segmentation": rings}


# Name -> its samples, its workload, and how `make` changes the originals.
INPUTS = {
    "20 samples": (20, "224", {}),
    "50,000 thumbnails": (50_000, "thumbnails", {"side": 64, "objects": 2}),
    "12 megapixels": (96, "224", {"side": 4000, "objects": 0, "originals": 6}),
    "PNG": (384, "224", {"suffix": ".png"}),
    "300 instances": (128, "224", {"objects": 300}),
}
