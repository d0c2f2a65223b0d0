"""Sliced detection beside SAHI, with the same detector: images a second, and COCO's AP.

The light detector finds bright blobs in generated 4000 x 3000 JPEGs. With `--coco`, the heavy one
is DETR, on collages of four COCO images. Times leave out starting Ray and loading the models.
SAHI needs no second OpenCV: pip install --no-deps sahi && pip install fire matplotlib shapely
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional

import ocl_ops

TILE, OVERLAP = 640, 0.2
CELLS = [(0, 0, 400, 400), (400, 0, 752, 400), (0, 400, 400, 752), (400, 400, 752, 752)]


class Blobs(nn.Module):
    def forward(self, images):
        found = []
        for image in images:
            bright = (image[0, ::2, ::2] > 0.7).byte().numpy()
            stats = torch.from_numpy(cv2.connectedComponentsWithStats(bright)[2][1:]).float()
            corners, sides = 2 * stats[:, :2], 2 * stats[:, 2:4]
            boxes, labels = torch.cat([corners, corners + sides], 1), torch.ones(len(stats)).long()
            found.append({"boxes": boxes, "scores": 1 - 0.5 / stats[:, 4].sqrt(), "labels": labels})
        return found


class Detr(nn.Module):
    """In torchvision's layout, which both tools take. It shrinks large inputs to a tile's size."""

    def __init__(self):
        from transformers import DetrForObjectDetection

        super().__init__()
        self.model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, images):
        images = torch.stack(list(images))
        height, width = images.shape[2:]
        if (scale := TILE / max(height, width)) < 1:
            images = functional.interpolate(images, None, scale, "bilinear", antialias=True)
        mean, std = torch.tensor(ocl_ops.IMAGENET)[..., None, None]
        raw = self.model((images - mean) / std)
        scores, labels = raw.logits.softmax(2)[..., :-1].max(2)
        centres, sides = (raw.pred_boxes * torch.tensor([width, height] * 2)).chunk(2, 2)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], 2)
        rows = zip(boxes, scores, labels, strict=True)
        return [dict(zip(("boxes", "scores", "labels"), row, strict=True)) for row in rows]


def blob_scenes(count):
    """Each picture, and its objects' classes, x,y,w,h boxes and crowd flags."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        ground = Image.fromarray(rng.integers(20, 120, (375, 500, 3), np.uint8))
        picture, objects = ground.resize((4000, 3000), Image.Resampling.BILINEAR), []
        for x, y in np.mgrid[0:4000:250, 0:3000:250].reshape(2, -1).T.tolist():
            width, height = np.exp(rng.uniform(3, 5.4, 2)).astype(int).tolist()
            x, y = x + int(rng.integers(240 - width)), y + int(rng.integers(240 - height))
            ImageDraw.Draw(picture).ellipse((x, y, x + width - 1, y + height - 1), (240, 240, 200))
            objects.append((1, [x, y, width, height], 0))
        yield picture, objects


def coco_collages(folder, count):
    source = COCO(next(folder.glob("annotations/instances_*.json")))
    files = {path.name: path for path in folder.glob("*/*.jpg")}
    entries = list(source.imgs.values())
    for first in range(0, min(4 * count, len(entries) - 3), 4):
        picture, objects = Image.new("RGB", (1152, 1152), (114, 114, 114)), []
        for entry, (left, top, *room) in zip(entries[first:], CELLS, strict=False):
            part = ImageOps.contain(Image.open(files[entry["file_name"]]).convert("RGB"), room)
            picture.paste(part, (left, top))
            for each in source.imgToAnns[entry["id"]]:
                box = np.multiply(each["bbox"], part.width / entry["width"]) + np.array(
                    [left, top, 0, 0]
                )
                objects.append((each["category_id"], box.tolist(), each["iscrowd"]))
        yield picture, objects


def save(scenes, folder):
    """Write <id>.jpg, and give the truth."""
    truth, annotations = COCO(), []
    for id_, (picture, objects) in enumerate(scenes):
        picture.save(folder / f"{id_}.jpg", quality=90)
        for label, box, crowd in objects:
            known = {"category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
            annotations.append({"id": len(annotations) + 1, "image_id": id_} | known)
    images, categories = ([{"id": n} for n in range(count)] for count in (id_ + 1, 91))
    truth.dataset = {
        "info": {},
        "images": images,
        "categories": categories,
        "annotations": annotations,
    }
    truth.createIndex()
    return truth


def with_sahi(factory, folder, threshold, whole_image):
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    names = {str(label): str(label) for label in range(91)}
    model = AutoDetectionModel.from_pretrained(
        "torchvision",
        model=factory(),
        confidence_threshold=threshold,
        category_mapping=names,
        device="cpu",
    )
    options = {"perform_standard_pred": whole_image, "verbose": 0}
    started, results = time.time(), []
    for file in folder.glob("*.jpg"):
        with torch.inference_mode():
            found = get_sliced_prediction(str(file), model, TILE, TILE, OVERLAP, OVERLAP, **options)
        results += found.to_coco_predictions(image_id=int(file.stem))
    return results, time.time() - started


def stamping(factory, folder):
    model = factory()
    (folder / f"{time.time()}.loaded").touch()
    return model


def with_predict(factory, folder, threshold, whole_image):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        found = ocl_ops.predict(
            ocl_ops.write(ocl_ops.read_images(folder, labels=None), scratch / "store"),
            partial(stamping, factory, scratch),
            output="detections",
            tile=TILE,
            overlap=OVERLAP,
            whole_image=whole_image,
            threshold=threshold,
        )
        ocl_ops.export_coco(found, scratch / "results.json")
        seconds = time.time() - min(float(path.stem) for path in scratch.glob("*.loaded"))
        return json.loads((scratch / "results.json").read_text()), seconds


def precision(truth, results):
    """AP and AP50, counting up to 1,000 detections an image."""
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.params.maxDets = [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    curves = evaluation.eval["precision"][..., 0, 0]
    return [each[each >= 0].mean() for each in (curves, curves[0])]


def compare(name, factory, scenes, whole_image, target):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        truth, rows = save(scenes, Path(folder)), []
        for tool in (with_sahi, with_predict):
            results, seconds = tool(factory, Path(folder), 0.3, whole_image)
            rows.append((len(truth.imgs) / seconds, *precision(truth, results)))
    for tool, (rate, ap, ap50) in zip(("SAHI", "predict"), rows, strict=True):
        print(f"| {name} | {tool} | {rate:.3g} | {rate / rows[0][0]:.2f} | {ap:.3f} | {ap50:.3f} |")
    return rows[1][0] >= target * rows[0][0] and rows[1][1] >= rows[0][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=120, help="for the light detector")
    parser.add_argument(
        "--coco", type=Path, help="a folder with annotations/ and the images' folder"
    )
    parser.add_argument("--collages", type=int, default=4, help="for DETR")
    args = parser.parse_args()
    print("| detector | tool | images/s | ratio | AP | AP50 |\n|---|---|---|---|---|---|")
    met = compare("blobs", Blobs, islice(cycle(blob_scenes(8)), args.images), False, 2)
    if args.coco:
        met &= compare("DETR", Detr, coco_collages(args.coco, args.collages), True, 1)
    print(
        f"\nTwice SAHI's rate if light, its rate if heavy, and its AP: {'met' if met else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
