"""read_tfrecords and read_webdataset beside the `tfrecord` and `webdataset` packages.

Each side reads every sample on the same cores, decodes its JPEG once, and hands the file's bytes,
the size and the label to this process. The packages run in a DataLoader with a worker for each
core: once with Pillow, as they are usually used, and once with the cheap check that ocl-ops makes.
`tfrecord` verifies no checksums. Ray is warm by the best run; finding files and forking are timed.
"""

import argparse
import io
import os
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import simplejpeg
import webdataset
from PIL import Image
from tfrecord.reader import tfrecord_loader
from tfrecord.writer import TFRecordWriter
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ocl_ops
from ocl_ops.demo.scenes import random_scene
from ocl_ops.engine.execution import Run
from ocl_ops.fields.arrow import Rows

CORES = len(os.sched_getaffinity(0))


def photographs(count=64):
    """With grain, so that they are as large as real ones: about 90 kB."""
    for seed in range(count):
        scene = np.asarray(random_scene(Random(seed))[0])
        grain = np.random.default_rng(seed).normal(0, 14, (*scene.shape[:2], 1))
        yield simplejpeg.encode_jpeg(np.uint8((scene + grain).clip(0, 255)), 90, "RGB", "420")


def write_both(folder, count, shards, files):
    folder.mkdir()
    for shard in range(shards):
        records = TFRecordWriter(str(folder / f"{shard:03}.tfrecord"))
        with webdataset.TarWriter(str(folder / f"{shard:03}.tar")) as tar:
            for label in range(shard, count, shards):
                data = files[label % len(files)]
                records.write({"image": (data, "byte"), "label": (label, "int")})
                tar.write({"__key__": f"{label:07}", "jpg": data, "cls": label})
        records.close()


def with_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).shape[:2]


def with_our_check(data):
    simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    return tuple(simplejpeg.decode_jpeg_header(data)[:2])


DECODERS = (with_pillow, with_our_check)


class Peer(IterableDataset):
    def __init__(self, package, folder, decode):
        self.package, self.folder, self.decode = package, folder, decode

    def __iter__(self):
        if self.package == "webdataset":
            tars = sorted(map(str, self.folder.glob("*.tar")))
            samples = webdataset.WebDataset(tars, shardshuffle=False)
            pairs = ((each["jpg"], int(each["cls"])) for each in samples)
        else:
            own = sorted(self.folder.glob("*.tfrecord"))[get_worker_info().id :: CORES]
            types = {"image": "byte", "label": "int"}
            samples = (each for path in own for each in tfrecord_loader(str(path), None, types))
            pairs = ((each["image"], int(each["label"][0])) for each in samples)
        return ((label, self.decode(data), data) for data, label in pairs)


def theirs(package, folder, decode):
    loader = DataLoader(Peer(package, folder, decode), 64, num_workers=CORES, collate_fn=list)
    return (sample for batch in loader for sample in batch)


def ours(package, folder):
    if package == "webdataset":
        ds = ocl_ops.read_webdataset(folder)
    else:
        ds = ocl_ops.read_tfrecords(folder / "*.tfrecord", {"image": "jpeg", "label": "int64"})
    for table in Run(ds).tables(lambda table: table):
        for sample in Rows(table):
            yield int(sample["label"]), sample["image"].shape[:2], sample["image"].data


def timed(read):
    started = time.perf_counter()
    digest = [(label, size, len(data), zlib.crc32(data[-512:])) for label, size, data in read()]
    return time.perf_counter() - started, sorted(digest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 10_000])
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    # The DataLoaders get a process from before Ray's threads, which a fork can hang on.
    peers = ProcessPoolExecutor(1)
    peers.submit(int).result()
    ocl_ops.start_ray()
    files = list(photographs())
    print(f"Samples/s on {CORES} cores, best of {args.repeats}.\n")
    print("| package | samples | ocl-ops | with Pillow | ratio | target 1 | our check | ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for count in args.sizes:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch) / "shards"
            write_both(folder, count, CORES * max(count // (1000 * CORES), 1), files)
            for package in ("tfrecord", "webdataset"):
                others = [partial(theirs, package, folder, how) for how in DECODERS]
                runs = [
                    [timed(partial(ours, package, folder)), *peers.map(timed, others)]
                    for _ in range(args.repeats)
                ]
                first = runs[0][0][1]
                assert len(first) == count
                assert all(digest == first for run in runs for _, digest in run)
                own, usual, lean = (
                    count / min(t for t, _ in side) for side in zip(*runs, strict=True)
                )
                print(
                    f"| `{package}` | {count:,} | {own:,.0f} | {usual:,.0f} | {own / usual:.2f} | "
                    f"{'met' if own >= usual else 'MISSED'} | {lean:,.0f} | {own / lean:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
