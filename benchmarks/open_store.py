"""`ocl_ops.open`: a lookup beside reading every label, and a subset's Stream beside its store's."""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import ocl_ops
from ocl_ops import augment
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.fields.arrow import to_table
from ocl_ops.fields.validation import validate_and_encode
from ocl_ops.store.commit import Transaction
from ocl_ops.store.results import publish, write_tables

# Each runs in a new process, in which nothing is cached, and prints its seconds less the imports.
TIMED = """
import sys, time, pyarrow.compute, pyarrow.dataset, pyarrow.parquet as pq, ocl_ops
clock, path, key = getattr(time, sys.argv[1]), *sys.argv[2:]
ocl_ops.open(path + "-warm")["0"]
started = clock()
{}
print(clock() - started)
"""
WAYS = {
    "open and one lookup": "assert ocl_ops.open(path)[key]['__key__'] == key",
    "every label, by labels()": "ocl_ops.open(path).labels()",
    "every label, by pyarrow": (
        "pq.read_table(path, columns=['__key__', 'image.height', 'image.width', 'instance_bbox', "
        "'instance_category'])"
    ),
    "100 later lookups": (
        "store = ocl_ops.open(path); store[key]; started = clock()\n"
        "for n in range(100): store[str(n * len(store) // 100)]"
    ),
}


def make_store(path, images, count, rows_per_part):
    """`count` samples with 1 to 5 boxes, whose images are these in turn, under shuffled keys."""
    rng, block = np.random.default_rng(0), []
    for number in range(min(rows_per_part, count)):
        image, objects = images[number % len(images)], rng.integers(1, 6)
        corners = np.sort(rng.random((objects, 2, 2)), axis=1) * [image.width, image.height]
        sample = {"__key__": "", "image": image, "instance_bbox": corners.reshape(-1, 4)}
        sample["instance_category"] = rng.integers(0, 80, objects)
        block.append(validate_and_encode(sample, {}))
    table, keys = to_table(block), pa.array(rng.permutation(count)).cast(pa.string())
    transaction, results = Transaction(ocl_ops.Folder.at(path), "parquet", overwrite=False), []
    for task, start in enumerate(range(0, count, len(table))):
        own = keys[start : start + len(table)]
        rows = table[: len(own)].set_column(0, table.field(0), own)
        results.append(write_tables(transaction.workspace, task, [rows], {}, {}))
    return publish(transaction, results, ocl_ops.Report())


def shrunk(file, side):
    Image.open(file).resize((side, side)).save(data := io.BytesIO(), "JPEG")
    return EncodedImage.from_file(data.getvalue())


def time_lookups(folder, count, clock):
    dot = [EncodedImage.from_pixels(np.zeros((2, 2, 3), np.uint8))]
    make_store(folder / "many-warm", dot, 1, 1)
    make_store(folder / "many", dot, count, 20_000)
    print(f"| {count:,} samples | ms | times the lookup | ≥ 20 |\n|---|---|---|---|")
    seconds = {}
    for name, code in WAYS.items():
        command = [
            sys.executable,
            "-c",
            TIMED.format(code),
            clock,
            folder / "many",
            str(count // 2),
        ]
        seconds[name] = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
        ratio = seconds[name] / seconds["open and one lookup"]
        verdict = f"{ratio:.1f} | {'met' if ratio >= 20 else 'MISSED'}" if "every" in name else "|"
        print(f"| {name} | {seconds[name] * 1000:.1f} | {verdict} |")


def time_subsets(folder, files, count, clock):
    print("\n| images | store, a second | a tenth | ratio | ≥ 0.7 |\n|---|---|---|---|---|")
    cases = {
        "photographs to 224": ([EncodedImage.from_file(f.read_bytes()) for f in files], count, 224),
        "64-pixel thumbnails": ([shrunk(file, 64) for file in files], 5 * count, 64),
    }
    for number, (name, (images, samples, side)) in enumerate(cases.items()):
        store = make_store(folder / str(number), images, samples, count // 5)
        steps = [augment.Resize(side), augment.CenterCrop(side)]
        streams = [
            ocl_ops.Stream(each, batch_size=32, augment=steps)
            for each in (store, store.split(0.1)[0])
        ]
        next(iter(ocl_ops.Stream(store.split(0.01)[0], batch_size=32, augment=steps)))  # Compiles.
        taken, seen = Counter(), Counter()
        for _ in range(3):  # Epochs, of which the first finds no labels in memory.
            for which, stream in enumerate(streams):
                started = clock()
                seen[which] += sum(len(batch["__key__"]) for batch in stream)
                taken[which] += clock() - started
        assert (seen[0], seen[1]) == (3 * samples, 3 * samples // 10)
        whole, tenth = (seen[which] / taken[which] for which in range(2))
        verdict = "met" if tenth >= 0.7 * whole else "MISSED"
        print(f"| {name} | {whole:,.0f} | {tenth:,.0f} | {tenth / whole:.2f} | {verdict} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with real JPEGs in or below it")
    parser.add_argument("--samples", type=int, default=1_000_000, help="for the lookup; 0 skips it")
    parser.add_argument("--images", type=int, default=4000, help="to stream; 0 skips that")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    args = parser.parse_args()
    clock = "process_time" if args.cpu else "perf_counter"
    with tempfile.TemporaryDirectory() as folder:
        if args.samples:
            time_lookups(Path(folder), args.samples, clock)
        if args.images:
            files = sorted(args.source.rglob("*.jpg"))[:100]
            time_subsets(Path(folder), files, args.images, getattr(time, clock))


if __name__ == "__main__":
    main()
