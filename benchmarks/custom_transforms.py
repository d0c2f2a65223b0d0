"""A Stream with torchvision's or Albumentations' transforms, beside a DataLoader with the same."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import streams
from workloads import copy_coco

import ocl_ops

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for a newer version.

BATCH_SIZES = {"RandAugment": 32, "Albumentations": 16}
STREAMS = {
    "RandAugment": ["Stream"],
    "Albumentations": ["Stream, our crop and flip", "Stream, the whole pipeline"],
}
LOADERS = {
    "RandAugment": ["DataLoader, tensors", "DataLoader, Pillow"],
    "Albumentations": ["DataLoader"],
}
CROP, SCALE = 512, (0.3, 1)


def albumentations_pipeline(*, moving, normalizing):
    import albumentations as alb

    steps = [alb.RandomResizedCrop((CROP, CROP), SCALE), alb.HorizontalFlip()] * moving
    steps += [
        alb.Affine(rotate=(-10, 10)),
        alb.RandomBrightnessContrast(),
        alb.HueSaturationValue(),
    ]
    steps += [alb.Normalize(), alb.ToTensorV2()] * normalizing
    return alb.Compose(steps, alb.BboxParams("pascal_voc", ["labels"], clip=True))


def make_stream(name, workload, folder):
    from ocl_ops import augment

    if workload == "RandAugment":
        from torchvision.transforms import v2

        steps = [augment.RandomResizedCrop(224), augment.RandomFlip(), v2.RandAugment()]
        fields = ["image"]
    else:
        whole = "whole" in name
        steps = [augment.RandomResizedCrop(CROP, SCALE), augment.RandomFlip()] * (not whole)
        steps += [albumentations_pipeline(moving=whole, normalizing=False)]
        fields = ["image", "instance_bbox", "instance_category"]
    return ocl_ops.Stream(
        folder / "store",
        batch_size=BATCH_SIZES[workload],
        augment=steps,
        fields=fields,
        normalize=ocl_ops.IMAGENET,
    )


def make_loader(name, workload, folder, workers):
    import numpy as np
    import torch

    document = json.loads((folder / "source/instances.json").read_bytes())
    paths = [str(folder / "source/images" / each["file_name"]) for each in document["images"]]
    objects = [[] for _ in paths]
    for each in document["annotations"]:
        x, y, w, h = each["bbox"]
        objects[each["image_id"]] += [[x, y, x + w, y + h, each["category_id"]]] * (w * h > 0)
    objects = [np.array(own, np.float32).reshape(-1, 5) for own in objects]

    if workload == "RandAugment":
        from PIL import Image
        from torchvision.io import decode_image
        from torchvision.transforms import v2

        steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment()]
        steps += [
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, True),
            v2.Normalize(*ocl_ops.IMAGENET),
        ]
        transform, collate = v2.Compose(steps), None

        def load(path, _):
            is_pillow = "Pillow" in name
            image = Image.open(path).convert("RGB") if is_pillow else decode_image(path, "RGB")
            return {"image": transform(image)}
    else:
        import cv2

        cv2.setNumThreads(0)
        transform = albumentations_pipeline(moving=True, normalizing=True)

        def load(path, own):
            image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
            return transform(image=image, bboxes=own[:, :4], labels=own[:, 4])

        def collate(items):
            boxes = np.zeros((len(items), max(len(item["bboxes"]) for item in items), 5), "f4")
            for row, item in zip(boxes, items, strict=True):
                row[: len(item["bboxes"])] = np.column_stack([item["bboxes"], item["labels"]])
            images = torch.utils.data.default_collate([item["image"] for item in items])
            return {"image": images, "objects": boxes}

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return load(paths[index], objects[index])

    options = {"num_workers": workers, "collate_fn": collate, "persistent_workers": True}
    return torch.utils.data.DataLoader(Files(), BATCH_SIZES[workload], True, **options)


def serve(name, workload, folder, workers):
    """For each line of input, an epoch: its rate, this thread's share, and CPU ms an image."""
    given = name, workload, Path(folder)
    loader = make_stream(*given) if "Stream" in name else make_loader(*given, int(workers))
    print("ready", flush=True)

    def clocks():
        tree = psutil.Process(), *psutil.Process().children()
        return time.perf_counter(), time.thread_time(), sum(sum(p.cpu_times()[:2]) for p in tree)

    for _ in sys.stdin:
        before, images = clocks(), sum(len(batch["image"]) for batch in loader)
        wall, own, tree = (after - start for after, start in zip(clocks(), before, strict=True))
        print(json.dumps([images / wall, 100 * own / wall, 1000 * tree / images]), flush=True)


class Contender(streams.Contender):
    def epoch(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def peak_megabytes(self):
        """With a Stream's files in memory, which are in no process's PSS."""
        megabytes = super().peak_megabytes()
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(OSError):
                megabytes += link.stat().st_size / 1e6 * ("memfd:ocl-ops" in os.readlink(link))
        return megabytes


def race(workload, folder, rounds):
    entries = [(name, 0) for name in STREAMS[workload]]
    entries += [(name, n) for name in LOADERS[workload] for n in (streams.CORES, streams.CORES + 1)]
    contenders = [Contender(name, workload, folder, n, __file__) for name, n in entries]
    for each in contenders:
        each.epoch()
    memory = [each.peak_megabytes() for each in contenders]
    for _ in range(rounds):
        for each in contenders:
            each.rates.append(each.epoch())
    print(f"\n{workload}\n")
    print("| loader | workers | images/s | training thread, % | CPU ms an image | MB |")
    print("|---" * 6 + "|")
    results = {}
    for each, megabytes in zip(contenders, memory, strict=True):
        rate, share, cpu = map(statistics.median, zip(*each.rates, strict=True))
        results[each.name, each.workers] = rate, share, megabytes
        cells = each.name, each.workers or "default", round(rate), f"{share:.1f}", f"{cpu:.2f}"
        print("|", " | ".join(map(str, cells)), f"| {megabytes:.0f} |", flush=True)
        each.close()
    best_rate, _, best_memory = max(own for (_, workers), own in results.items() if workers)
    for name in STREAMS[workload]:
        rate, share, megabytes = results[name, 0]
        yield f"{workload}: {name} / the best DataLoader", rate / best_rate, "≥", 1.2
        yield f"{workload}: {name}, training thread, %", share, "≤", 10
        yield f"{workload}: {name}, memory / that DataLoader's", megabytes / best_memory, "≤", 1.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real COCO dataset, or part of one")
    parser.add_argument("--workloads", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--samples", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        import ray

        folder = Path(scratch)
        copy_coco(args.source, folder / "source", args.samples)
        ocl_ops.start_ray(address="local")
        ocl_ops.write(ocl_ops.read_coco(folder / "source"), folder / "store")
        ray.shutdown()
        checks = [check for each in args.workloads for check in race(each, folder, args.rounds)]
    print("\n| | result | target | |\n|---|---|---|---|")
    for what, result, sign, target in checks:
        met = result >= target if sign == "≥" else result <= target
        print(f"| {what} | {result:.2f} | {sign} {target} | {'met' if met else 'MISSED'} |")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
