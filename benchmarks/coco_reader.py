"""read_coco beside pycocotools, on copies of a real COCO sample. See docs/performance.md.

Both sides go from the files to a checked image, boxes, classes and masks for every sample.
pycocotools' masks are dense and stay in its workers; read_coco's are runs, and reach the driver.
"""

import argparse
import io
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import simplejpeg
from pycocotools.coco import COCO
from streams import CORES
from workloads import copy_coco

TRAIN2017 = 118_000, 860_000
_shared = {}  # What forked workers inherit.


def digest(key, boxes, categories, masks):
    planes = zlib.crc32(np.ascontiguousarray(masks))
    return key, np.float32(boxes).round(1).tolist(), list(categories), planes


def load_with_pycocotools(id_):
    coco, folder = _shared["coco"], _shared["folder"]
    image, objects = coco.imgs[id_], coco.imgToAnns[id_]
    data = (folder / "images" / image["file_name"]).read_bytes()
    simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)  # The check that ours makes.
    boxes = np.array([each["bbox"] for each in objects]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    masks = [coco.annToMask(each) for each in objects]
    sample = Path(image["file_name"]).stem, boxes, [each["category_id"] for each in objects]
    return digest(*sample, masks) if _shared["checking"] else sample


def run_pycocotools(folder, checking=False):
    """In a process without Ray, which can fork. Gives the seconds and the samples."""
    warnings.simplefilter("ignore", DeprecationWarning)
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        _shared.update(coco=COCO(folder / "instances.json"), folder=folder, checking=checking)
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        samples = pool.map(load_with_pycocotools, _shared["coco"].imgs)
    seconds = time.perf_counter() - started
    _shared.clear()
    return seconds, samples


def run_ours(folder):
    import ocl_ops

    started = time.perf_counter()
    blocks = ocl_ops.read_coco(folder).iter_batches(batch_size=None, batch_format="pyarrow")
    count = sum(map(len, blocks))
    return time.perf_counter() - started, count


def race(source, scratch, counts, rounds):
    import ocl_ops

    folders = {count: scratch / str(count) for count in counts}
    for count, folder in folders.items():
        copy_coco(source, folder, count)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        small = folders[min(counts)]
        fields = ("__key__", "instance_bbox", "instance_category", "instance_mask")
        ours = [
            digest(*map(each.get, fields)) for each in ocl_ops.samples(ocl_ops.read_coco(small))
        ]
        assert sorted(ours) == peer.submit(run_pycocotools, small, True).result()[1]

        print(f"Median of {rounds} runs on {CORES} cores, with Ray started.\n")
        print("| images | read_coco, s | pycocotools, s | ratio | target | |\n" + "|---" * 6 + "|")
        for count, folder in folders.items():
            times = []
            for _ in range(rounds):
                own, read = run_ours(folder)
                other, samples = peer.submit(run_pycocotools, folder).result()
                assert read == len(samples) == count
                times.append((own, other))
            own, other = map(statistics.median, zip(*times, strict=True))
            verdict = "met" if own <= other else "MISSED"
            print(f"| {count:,} | {own:.2f} | {other:.2f} | {other / own:.2f} | ≥ 1 | {verdict} |")


def measure_memory(source, scratch, limit):
    """The driver's peak RSS at train2017's size, from the JSON to a store without images."""
    import ocl_ops

    folder = scratch / "train"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        other.submit(copy_coco, source.resolve(), folder, *TRAIN2017, os.symlink).result()
    started = time.perf_counter()
    ds = ocl_ops.read_coco(folder)
    indexed = time.perf_counter()
    ds = ocl_ops.apply(ds, [ocl_ops.ops.DropEntries(["image"])])  # They would take 19 GB of disk.
    store = ocl_ops.write(ds.limit(limit) if limit else ds, scratch / "store")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    size = (folder / "instances.json").stat().st_size
    print(f"{TRAIN2017[0]:,} images and {TRAIN2017[1]:,} objects, in {size / 1e6:.0f} MB of JSON.")
    print(f"Indexed in {indexed - started:.1f} s; then {len(store):,} images were stored.\n")
    verdict = "met" if peak < 2e9 else "MISSED"
    print("| | result | target | |\n|---|---|---|---|")
    print(f"| driver's peak RSS, GB | {peak / 1e9:.2f} | < 2 | {verdict} |")


def main():
    import ray.data

    import ocl_ops

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real COCO dataset, or part of one")
    parser.add_argument("--images", type=int, nargs="+", default=[50, 500, 5000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure the driver, not the speed")
    parser.add_argument("--limit", type=int, help="stop --memory after this many images")
    args = parser.parse_args()
    ocl_ops.start_ray(address="local")
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        if args.memory:
            measure_memory(args.source, Path(scratch), args.limit)
        else:
            race(args.source, Path(scratch), args.images, args.rounds)


if __name__ == "__main__":
    main()
