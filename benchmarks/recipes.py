"""Today's training recipes beside their usual tools, on copies of real COCO data."""

import argparse
import json
import statistics
import sys
import tempfile
import warnings
from itertools import count, islice
from pathlib import Path

import numpy as np
from streams import CORES, Contender, serve
from workloads import copy_coco

import ocl_ops

BOXES = ["image", "instance_bbox", "instance_category"]
# Name -> our recipe and fields; the batch size; and the targets from JPEG and with the fast codec.
RECIPES = {
    "yolo/train, boxes": ("yolo/train", BOXES, 16, (3, 5)),
    "yolo/train, masks": ("yolo/train", [*BOXES, "instance_mask"], 16, (3, 5)),
    "yolo/eval": ("yolo/eval", BOXES, 16, (2, 2)),
    "dino/train": ("dino/train", ["image"], 16, (6, 8)),
    "copy_paste/train": ("copy_paste/train", [*BOXES, "instance_mask"], 2, (2, 2)),
    "imagenet/train": ("imagenet/train", ["image", "label"], 32, (2, 2)),
}
# A short epoch is enough to time these peers.
PEER_EPOCHS = {"dino/train": 400, "copy_paste/train": 100}
OURS = {"ocl-ops": "source", "ocl-ops, fast": "fast"}


def make_loader(name, recipe, folder, workers):
    ours, fields, batch_size, _ = RECIPES[recipe]
    if name in OURS:
        store = folder / f"store-{OURS[name]}"
        return ocl_ops.recipes.get(ours).stream(store, batch_size=batch_size, fields=fields)
    import recipe_peers as peers

    if ours.startswith("yolo"):
        task = "segment" if "instance_mask" in fields else "detect"
        mode = "train" if ours.endswith("train") else "val"
        made = peers.ultralytics_dataset(folder / task, task, mode, batch_size)
    else:
        made = getattr(peers, f"{ours.partition('/')[0]}_dataset")(folder / "source")
    return peers.RecipeLoader(*made, batch_size, workers, PEER_EPOCHS.get(ours))


def prepare(source, folder, samples):
    import ray
    from recipe_peers import CLASSES, write_yolo_labels

    copy_coco(source, folder / "source", samples)
    file = folder / "source" / "instances.json"
    document = json.loads(file.read_bytes())
    # Ultralytics has no crowds, and one polygon for an object.
    document["annotations"] = [
        each | {"segmentation": each["segmentation"][:1]}
        for each in document["annotations"]
        if not each.get("iscrowd")
    ]
    file.write_text(json.dumps(document))
    for task in ("detect", "segment"):
        write_yolo_labels(folder / "source", folder / task, polygons=task == "segment")

    def add_label(sample):
        return sample | {"label": len(sample["instance_bbox"]) % CLASSES}

    ocl_ops.start_ray(address="local")
    kinds = {"label": ocl_ops.Kind(class_names={n: str(n) for n in range(CLASSES)})}
    ds = ocl_ops.apply(ocl_ops.read_coco(file), add_label, kinds)
    store = ocl_ops.write(ds, folder / "store-source")
    ocl_ops.write(ocl_ops.read(store), folder / "store-fast", codec="fast")
    ray.shutdown()


def agreement(folder, draws):
    """What yolo/train draws, beside Ultralytics' defaults."""

    def ours(batch):
        boxes = batch["instance_bbox"][batch["instance_valid"]]
        return batch["image"], boxes[:, 2:] - boxes[:, :2]

    def theirs(batch):
        return batch["image"], batch["bboxes"][:, 2:] * 640

    print("\n| | objects an image | box width, height: mean | median | red, green, blue |")
    print("|---|---|---|---|---|")
    for name, read in (("ocl-ops", ours), ("peer", theirs)):
        loader = make_loader(name, "yolo/train, boxes", folder, CORES)
        batches = islice((batch for _ in count() for batch in loader), draws // 16)
        found = [(each.float().mean(dim=(2, 3)), sides) for each, sides in map(read, batches)]
        colours, sides = (np.concatenate(parts) for parts in zip(*found, strict=True))
        figures = len(sides) / len(colours), sides.mean(0), np.median(sides, 0), colours.mean(0)
        print(f"| {name} |", *(f"{np.round(each, 2)} |" for each in figures), flush=True)


def race(recipe, folder, rounds):
    names = {"ocl-ops": 0, "ocl-ops, fast": 0, "peer": CORES, "peer, more workers": CORES + 1}
    contenders = [Contender(name, recipe, folder, n, __file__) for name, n in names.items()]
    memory = [each.peak_megabytes() for each in contenders]  # And so warms up.
    for _ in range(rounds):
        for each in contenders:
            each.rates.append(each.epoch())
    for each in contenders:
        each.close()
    rates = [statistics.median(each.rates) for each in contenders]
    best, targets = max((2, 3), key=rates.__getitem__), RECIPES[recipe][3]
    cells = [f"{rates[best]:.0f}"]
    for rate, target in zip(rates, targets, strict=False):
        ratio = rate / rates[best]
        cells.append(
            f"{rate:.0f}, {ratio:.1f}x ({'met' if ratio >= target else 'MISSED'} {target})"
        )
    cells.append(" / ".join(f"{memory[n]:.0f}" for n in (best, 0, 1)))
    print(f"| {recipe} |", *(f"{cell} |" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real COCO dataset, or part of one")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--samples", type=int, default=800)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--draws", type=int, default=2000, help="for the agreement; 0 skips it")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as scratch:
        prepare(args.source, Path(scratch), args.samples)
        print("| samples/s | usual tool | from JPEG | fast codec | peak PSS of each, MB |")
        print("|---|---|---|---|---|")
        for recipe in args.only:
            race(recipe, Path(scratch), args.rounds)
        if args.draws:
            agreement(Path(scratch), args.draws)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(make_loader, *sys.argv[2:])
    else:
        main()
