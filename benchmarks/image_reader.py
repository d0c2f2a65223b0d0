"""read_images beside Ray's own, on one cluster. Both hand every image's pixels to this process."""

import argparse
import logging
import shutil
import statistics
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import ray

import ocl_ops


def ours(folder):
    return (sample["image"] for sample in ocl_ops.samples(ocl_ops.read_images(folder)))


def theirs(folder):
    batches = ray.data.read_images(str(folder), mode="RGB").iter_batches(batch_size=None)
    return (image for batch in batches for image in batch["image"])


def timed(read, folder):
    started = time.perf_counter()
    digest = sorted((image.shape, int(image[::16, ::16].sum())) for image in read(folder))
    return time.perf_counter() - started, digest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with real JPEGs in or below it")
    parser.add_argument("--images", type=int, nargs="+", default=[20, 2000])
    args = parser.parse_args()
    ocl_ops.start_ray(address="local")
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    print("| images | read_images, s | Ray's, s | ratio | ≥ 1 |\n|---|---|---|---|---|")
    for count in args.images:
        with tempfile.TemporaryDirectory() as folder:
            for index, path in enumerate(islice(cycle(sorted(args.source.rglob("*.jpg"))), count)):
                shutil.copyfile(path, Path(folder, f"{index}.jpg"))
            rounds = [[timed(read, folder) for read in (ours, theirs)] for _ in range(3)]
        assert all(digest == rounds[0][0][1] for each in rounds for _, digest in each)
        own, other = (statistics.median(t for t, _ in side) for side in zip(*rounds, strict=True))
        verdict = "met" if own <= other else "MISSED"
        print(f"| {count:,} | {own:.2f} | {other:.2f} | {other / own:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
