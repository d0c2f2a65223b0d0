"""DETR's mAP through `predict`, beside its own processor's. See docs/performance.md."""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import DetrForObjectDetection, DetrImageProcessor

import ocl_ops
from ocl_ops import augment

MODEL, TOLERANCE = "facebook/detr-resnet-50", 0.015


def load_model():
    return DetrForObjectDetection.from_pretrained(MODEL)


def stock_results(truth, images, short, long):
    model = load_model().eval()
    size = {"shortest_edge": short, "longest_edge": long}
    processor = DetrImageProcessor.from_pretrained(MODEL, size=size)
    for id_, entry in truth.imgs.items():
        picture = Image.open(images / entry["file_name"]).convert("RGB")
        with torch.inference_mode():
            raw = model(**processor(picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(raw, -1, [picture.size[::-1]])
        columns = (found[name].tolist() for name in ("boxes", "scores", "labels"))
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            yield {"image_id": id_, "category_id": label, "bbox": box, "score": score}


def own_results(annotations, images, short, long):
    ds = ocl_ops.predict(
        ocl_ops.read_coco(annotations, images),
        load_model,
        output="detections",
        padding=True,
        augment=[augment.Resize(short, max_size=long)],
        normalize=ocl_ops.IMAGENET,
        batch_size=4,
        max_pixels=4 * long * long,  # On a CPU, the default would leave nothing to pad.
    )
    with tempfile.TemporaryDirectory() as scratch:
        ocl_ops.export_coco(ds, file := Path(scratch, "results.json"))
        return json.loads(file.read_text())


def precision(truth, results):
    """AP and AP50."""
    assert {result["image_id"] for result in results} == set(truth.imgs)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", type=Path, help="a folder with annotations/ and the images' folder"
    )
    parser.add_argument("--split", default="train2017")
    parser.add_argument(
        "--size", type=int, nargs=2, default=(800, 1333), help="short and long side"
    )
    args = parser.parse_args()
    annotations = args.source / "annotations" / f"instances_{args.split}.json"
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
    given = args.source / args.split, *args.size

    own = precision(truth, own_results(annotations, *given))
    stock = precision(truth, list(stock_results(truth, *given)))
    print(f"{MODEL}, {len(truth.imgs)} images, sides {args.size[0]}/{args.size[1]}\n")
    print("| | AP | AP50 |\n|---|---|---|")
    print(f"| stock processor, image by image | {stock[0]:.4f} | {stock[1]:.4f} |")
    print(f"| predict, padded batches of 4 | {own[0]:.4f} | {own[1]:.4f} |")
    gap = abs(own[0] - stock[0])
    verdict = "met" if gap <= TOLERANCE else "MISSED"
    print(f"\nAP differs by {gap:.4f}; target ≤ {TOLERANCE}: {verdict}")


if __name__ == "__main__":
    main()
