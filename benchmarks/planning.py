"""Time the planning of an epoch under `max_pixels`, and the rate of weighted and mixed epochs.

    python benchmarks/planning.py --samples 1000000

The store is written once, by whichever release runs first. Release 0.2.0 can run `plan` too.
"""

import argparse
import csv
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

import ocl_ops
from ocl_ops import augment

try:
    from ocl_ops.codecs.image import EncodedImage
except ImportError:
    from ocl_ops.fields.image import EncodedImage

VOC_SIZES = Path(__file__).parents[2] / "shared/data/voc2007/trainval_sizes.csv"


def write_sizes(path, count):
    """Images with VOC's sizes and no pixels, since planning reads none."""
    import ray

    with VOC_SIZES.open() as file:
        sizes = [(int(row["height"]), int(row["width"])) for row in csv.DictReader(file)]

    def sample(row):
        size = sizes[int(row["id"]) * 7919 % len(sizes)]
        return {"__key__": f"{row['id']:08}", "image": EncodedImage(b"-", "jpeg", *size)}

    write(ray.data.range(count, override_num_blocks=8), sample, path)


def write_photographs(path, count):
    import ray

    coarse, file = np.random.default_rng(0).integers(0, 255, (94, 125, 3), np.uint8), io.BytesIO()
    Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC).save(file, "JPEG")
    image = EncodedImage.from_file(file.getvalue())

    def sample(row):
        number = int(row["id"])
        return {"__key__": str(number), "image": image, "label": int((number * 37 % 400) ** 0.5)}

    write(ray.data.range(count, override_num_blocks=4), sample, path)


def write(numbers, sample, path):
    import ray

    keyed = numbers.map(lambda row: row | {"__key__": str(row["id"])})
    ocl_ops.write(ocl_ops.apply(keyed, sample), path)
    ray.shutdown()


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def plan(folder, count):
    path = folder / f"sizes-{count}"
    if not path.exists():
        ocl_ops.start_ray()
        write_sizes(path, count)
    ocl_ops.plan_batches([(1, 2), (2, 1)] * 9, max_pixels=9)  # Loads the compiled loops.
    multi_scale = [augment.RandomShortestSize(range(480, 801, 32), 1333), augment.RandomFlip()]
    for name, steps in {"as stored": [], "multi-scale": multi_scale}.items():
        stream = ocl_ops.Stream(path, max_pixels=4_000_000, augment=steps)
        for epoch in range(2):
            stream.set_epoch(epoch)
            length, wall, cpu = timed(stream.__len__)
            print(f"{name:12} epoch {epoch}: {length:,} steps, {wall:.2f} s ({cpu:.2f} s of CPU)")


def rates(folder, count):
    from ocl_ops import sampling

    path = folder / f"photographs-{count}"
    if not path.exists():
        ocl_ops.start_ray()
        write_photographs(path, count)
    cases = {
        "warm-up": (path, None),
        "plain": (path, None),
        "Weighted": (path, sampling.Weighted(np.random.default_rng(0).lognormal(0, 1.5, count))),
        "ClassWeighted": (path, sampling.ClassWeighted()),
        "RepeatFactor": (path, sampling.RepeatFactor(0.05)),
        "Mix": ([path, path], sampling.Mix([0.8, 0.2])),
    }
    for name, (source, sampler) in cases.items():
        steps = [augment.RandomResizedCrop(224), augment.RandomFlip()]
        options = {"sampler": sampler, "samples_per_epoch": count if sampler else None}
        stream = ocl_ops.Stream(source, batch_size=32, augment=steps, **options)
        samples, wall, cpu = timed(lambda: sum(len(b["__key__"]) for b in stream))  # noqa: B023
        print(f"{name:14} {samples / wall:7,.0f} samples/s, {1000 * cpu / samples:.3f} ms of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["plan", "rates"], default="plan")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--folder", type=Path, default=Path("output/planning"))
    args = parser.parse_args()
    if args.what == "plan":
        plan(args.folder, args.samples or 1_000_000)
    else:
        rates(args.folder, args.samples or 8000)
