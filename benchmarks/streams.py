"""Stream beside other loaders, on copies of real VOC or COCO data. See docs/performance.md."""

import argparse
import csv
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import psutil
import unusual
from workloads import WORKLOADS, copy_coco, copy_voc, resizing

import ocl_ops
from ocl_ops import augment

PEERS = ("hand-tuned", "torchvision", "torchvision, tuned", "SPDL", "DALI", "Ray Data")
FAST, RESIZED = "ocl-ops, fast codec", "ocl-ops, resized store"
CACHE, LIMIT = "decoded cache", "decoding alone"
# What a loader reads, where that is not the source.
FOLDERS = {"ocl-ops": "store", FAST: "fast", RESIZED: "resized", CACHE: "cache"}
# Input and workload -> the least that Stream's rate should be, over that of something else.
TARGETS = {
    ("VOC", "224"): {"fastest peer": 3, LIMIT: 0.7, "hand-tuned": 2.3, "torchvision": 3},
    ("VOC", "native"): {"fastest peer": 4, LIMIT: 0.7, "hand-tuned": 3.5},
    ("VOC", "800/1333"): {"fastest peer": 4},
    ("COCO", "224"): {"fastest peer": 3, LIMIT: 0.7, "hand-tuned": 2.7},
    ("COCO", "native"): {"fastest peer": 4, LIMIT: 0.7, "hand-tuned": 6},
    ("COCO", "800/1333"): {"fastest peer": 4},
    ("12 megapixels", "224"): {"hand-tuned": 3},
}
FAST_TARGETS = {
    ("VOC", "224"): {"hand-tuned": 5},
    ("VOC", "native"): {"hand-tuned": 6, "fastest peer": 4},
    ("COCO", "224"): {"hand-tuned": 7},
    ("COCO", "native"): {"hand-tuned": 12, "fastest peer": 7},
    ("12 megapixels", "224"): {"fastest peer": 5},
    ("PNG", "224"): {"fastest peer": 5},
}
SAMPLES = {"VOC": 2040, "COCO": 1000}
_SHORTEST_TURN = 1.5
CORES = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count()


def format_of(source):
    from ocl_ops.io.folder import Folder
    from ocl_ops.sources.coco.layout import is_coco

    return "COCO" if is_coco(Folder.at(source)) else "VOC"


def make_loader(name, workload, folder, workers, flip=0.5, **settings):
    side, longest, batch_size = WORKLOADS[workload]
    if name.startswith("ocl-ops"):
        return ocl_ops.Stream(
            folder / FOLDERS[name],
            batch_size=batch_size,
            augment=[*resizing(augment, side, longest), augment.RandomFlip(flip)],
            normalize=ocl_ops.IMAGENET,
            **settings,
        )
    import other_peers
    import peers

    datasets = peers.DATASETS[format_of(folder / "source")]
    dataset = datasets.get(name, datasets["hand-tuned"])(folder / "source", side, longest, flip)
    return other_peers.LOADERS.get(name, peers.Loader)(dataset, batch_size, workers)


def serve(make, name, workload, folder, workers):
    """A contender's own process. For each line of input, whole epochs for a while."""
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)  # Some peers print.
    loader = make(name, workload, Path(folder), int(workers))
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        images, started = 0, time.perf_counter()
        while time.perf_counter() - started < _SHORTEST_TURN:
            images += sum(len(batch.get("image", batch.get("__key__"))) for batch in loader)
        seconds = time.perf_counter() - started + seconds_to_settle()
        print(images / seconds, file=answers, flush=True)


def seconds_to_settle():
    """DALI goes on to its next epoch, which would slow the next contender and come free."""
    for waits in count():
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.01:
            return 0.02 * waits


class Contender:
    def __init__(self, name, workload, folder, workers=0, script=__file__):
        self.name, self.workers, self.rates = name, workers, []
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-W",
                "ignore",
                script,
                "--serve",
                name,
                workload,
                folder,
                str(workers),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if name == "Ray Data" else None,
            text=True,
        )
        if self.process.stdout.readline() != "ready\n":
            sys.exit(f"{name} did not start")

    def epoch(self):
        print(file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def peak_megabytes(self):
        """The PSS of its process tree, in an epoch that is not timed, since sampling slows it."""
        root, peak = psutil.Process(self.process.pid), 0
        with ThreadPoolExecutor(1) as pool:
            epoch = pool.submit(self.epoch)
            while not epoch.done():
                with suppress(psutil.NoSuchProcess):
                    tree = [p.memory_full_info() for p in (root, *root.children(recursive=True))]
                    peak = max(peak, sum(getattr(info, "pss", info.uss) for info in tree))
                time.sleep(0.05)
        return peak / 1e6

    def close(self):
        self.process.communicate()


def prepare(folders, resized=False):
    """For each folder, seconds with each codec. The first folder's hold Ray's start-up."""
    import ray

    seconds, started = [], time.perf_counter()
    ocl_ops.start_ray(address="local")
    for folder in folders:
        read = ocl_ops.read_coco if format_of(folder / "source") == "COCO" else ocl_ops.read_voc
        seconds.append([])
        for name, codec in (("ocl-ops", "source"), (FAST, "fast")):
            ocl_ops.write(read(folder / "source"), folder / FOLDERS[name], codec=codec)
            seconds[-1].append(time.perf_counter() - started)
            started = time.perf_counter()
        if resized:
            ds = ocl_ops.resize(ocl_ops.read(folder / "store"), 224, interpolation="bicubic")
            ocl_ops.write(ds, folder / "resized")
        started = time.perf_counter()
    ray.shutdown()
    return seconds


def check_same_output(folder, workloads, peers):
    """Fail unless every contender gives each sample the same values, flipped or not."""

    def by_key(name, workload, flip):
        samples = {}
        for batch in make_loader(name, workload, folder, workers=0, flip=flip):
            batch = {name: value for name, value in batch.items() if np.ndim(value)}
            batch = {
                n: v for n, v in batch.items() if n not in ("original_size", "image_transform")
            }
            for index, key in enumerate(batch.pop("__key__")):
                (h, w), k = batch["image_size"][index], batch["instance_valid"][index].sum()
                own = {n: v[index, :k] if "instance" in n else v[index] for n, v in batch.items()}
                for field in own.keys() & {"image", "instance_mask", "class_map"}:
                    own[field] = own[field][..., :h, :w]
                samples[key] = {field: value.numpy().copy() for field, value in own.items()}
        return samples

    levels = 255 * np.array(ocl_ops.IMAGENET.std)[:, None, None]
    for workload in workloads:
        flip = int(workload != "native")
        ours = by_key("ocl-ops", workload, flip)
        for peer in (FAST, *peers):
            theirs = by_key(peer, workload, flip)
            assert ours.keys() == theirs.keys()
            for key, own in ours.items():
                assert own.keys() <= theirs[key].keys()
                if len(own.get("instance_bbox", ())) < len(theirs[key].get("instance_bbox", ())):
                    theirs[key] = without_empty_masks(theirs[key])
                for field, other in theirs[key].items():
                    if field not in own and not other.size:  # Masks, where there are no objects.
                        continue
                    where = peer, workload, key, field
                    assert (own[field].shape, own[field].dtype) == (other.shape, other.dtype), where
                    gap = (
                        own[field] != other
                        if other.dtype == np.uint8
                        else np.abs(own[field] - other.astype(float))
                    )
                    if field == "image":
                        assert (gap * levels).mean() < 1.5, where
                    elif field in ("instance_mask", "class_map"):
                        # torchvision samples masks half a pixel off, which moves their outlines.
                        allowed = 0 if flip == 0 else 0.06 if "torchvision" in peer else 0.01
                        assert np.count_nonzero(gap) <= allowed * gap.size, where
                    else:
                        assert gap.max(initial=0) < 0.01, where
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        ray.shutdown()


def without_empty_masks(sample):
    """The peers keep an object whose box a crop meets although none of its mask shows."""
    shows = sample["instance_mask"].any(axis=(1, 2))
    return {name: value[shows] if "instance" in name else value for name, value in sample.items()}


def decoding_limit(folder):
    import simplejpeg

    files = [path.read_bytes() for path in islice((folder / "source").glob("*/*.jpg"), 10_000)]

    def decode(share):
        for data in files[share::CORES]:
            simplejpeg.decode_jpeg(data)

    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(decode, range(CORES)))
    return len(files) / (time.perf_counter() - started)


def best_workers(peer, workload, folder):
    """The worker count that gives the most images in a short trial, once under way."""

    def rate(workers):
        loader = make_loader(peer, workload, folder, workers)
        if len(loader.dataset) <= 4 * loader.batch_size:  # Never under way, so a whole epoch.
            started = time.perf_counter()
            return sum(len(batch["image"]) for batch in loader) / (time.perf_counter() - started)
        batches = (batch for _ in count() for batch in loader)
        deque(islice(batches, 2 * workers + 1), maxlen=0)  # Those queued while it started.
        images, started = 0, time.perf_counter()
        while time.perf_counter() - started < _SHORTEST_TURN:
            images += len(next(batches)["image"])
        return images / (time.perf_counter() - started)

    return CORES if peer == "Ray Data" else max(sorted({CORES, CORES + 1, 2 * CORES}), key=rate)


def race(workload, names, folder, rounds):
    """Name -> workers, median rate and memory. Epochs take turns, so noise falls on all alike.

    Ray Data goes afterwards, since an idle cluster would take time from the others.
    """
    results, limits = {}, []
    for heat in ([n for n in names if n != "Ray Data"], [n for n in names if n == "Ray Data"]):
        workers = [
            0 if n.startswith("ocl-ops") else best_workers(n, workload, folder) for n in heat
        ]
        contenders = [Contender(n, workload, folder, w) for n, w in zip(heat, workers, strict=True)]
        memory = {each.name: each.peak_megabytes() for each in contenders}  # And so warms up.
        for _ in range(rounds):
            for contender in contenders:
                contender.rates.append(contender.epoch())
            limits += [decoding_limit(folder)] if "ocl-ops" in heat else []
        for each in contenders:
            results[each.name] = each.workers, statistics.median(each.rates), memory[each.name]
            each.close()
    return results | ({LIMIT: (CORES, statistics.median(limits), 0)} if max(limits) else {})


def report(name, workload, results, sizes):
    """Print a race's table. Gives its checks: what, result, target, whether more is better."""
    print(f"\n{name}, {workload}\n")
    print("| loader | workers | images/s | peak PSS, MB | kB an image |\n|---|---|---|---|---|")
    for loader, (workers, rate, memory) in results.items():
        size = sizes[FOLDERS.get(loader, "source")] / 1e3
        print(f"| {loader} | {workers or ''} | {rate:.0f} | {round(memory) or ''} | {size:.0f} |")
    rates = {loader: rate for loader, (_, rate, _) in results.items()}
    rates["fastest peer"] = max(rate for loader, rate in rates.items() if loader in PEERS)
    pays, fills = (rates[loader] * sizes["fast"] / 1e6 for loader in ("ocl-ops", FAST))
    print(f"\nThe fast codec pays from {pays:.0f} MB/s, and can use {fills:.0f}.", flush=True)
    checks = []
    for ours, label, targets, most_memory in (
        ("ocl-ops", "Stream", {"fastest peer": 1} | TARGETS.get((name, workload), {}), 1),
        (FAST, "fast", {"fastest peer": 1, CACHE: 1} | FAST_TARGETS.get((name, workload), {}), 1.2),
    ):
        title = f"{name}, {workload}: {label}"
        checks += [
            (f"{title} / {other}", rates[ours] / rates[other], target, True)
            for other, target in targets.items()
            if other in rates
        ]
        if "hand-tuned" in rates:
            memory = results[ours][2] / results["hand-tuned"][2]
            checks.append((f"{title}'s memory / hand-tuned", memory, most_memory, False))
    if {RESIZED, "hand-tuned"} <= rates.keys():
        checks.append(
            (
                f"{name}, {workload}: resized store / hand-tuned",
                rates[RESIZED] / rates["hand-tuned"],
                10,
                True,
            )
        )
    return checks


def measure(name, copy, samples, workloads, args):
    """The checks of one input, of which `copy(folder, count)` makes a dataset."""
    resized = name in SAMPLES and "224" in workloads
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        copy(small / "source", min(samples // 8 + 2, 48))
        copy(large / "source", samples)
        _, (preparing, packing) = prepare([small, large], resized)
        print(f"\n{name}: {samples:,} samples, prepared in {preparing:.1f} s on {CORES} cores.")
        check_same_output(small, workloads, args.peers)
        os.sync()
        checks = [(f"{name}: preparing, fast / default codec", packing / preparing, 2, False)]
        for workload in workloads:
            ours = ["ocl-ops", FAST, *[RESIZED] * (resized and workload == "224")]
            results = race(workload, [*ours, *args.peers], large, args.rounds)
            sizes = {folder.name: folder_bytes(folder) / samples for folder in large.iterdir()}
            checks += report(name, workload, results, sizes)
            if (name, workload) == ("VOC", "224") and "torchvision" in results:
                epochs = preparing * results["torchvision"][1] / samples
                checks.append(("VOC: prepare / an epoch of torchvision", epochs, 1, False))
        if name == "VOC":
            size = folder_bytes(large / "store") / folder_bytes(large / "source")
            checks.append(("VOC: store / source files, bytes", size, 1.05, False))
        if name in SAMPLES:
            jpegs = sum(path.stat().st_size for path in (large / "source").glob("*/*.jpg"))
            checks.append(
                (f"{name}: fast store / JPEGs", folder_bytes(large / "fast") / jpegs, 1.5, False)
            )
    return checks


def padding_share(sizes_file):
    with sizes_file.open(newline="", encoding="utf-8-sig") as file:
        sizes = np.array([(int(row["height"]), int(row["width"])) for row in csv.DictReader(file)])
    batches = ocl_ops.plan_batches(sizes, batch_size=16)
    return 1 - sizes.prod(axis=1).sum() / sum(len(b) * sizes[b].max(axis=0).prod() for b in batches)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real VOC or COCO dataset, or part of one")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["224", "native"])
    parser.add_argument("--peers", nargs="+", choices=(*PEERS, CACHE), default=(*PEERS, CACHE))
    parser.add_argument("--unusual", nargs="*", choices=unusual.INPUTS, help="these, made of COCO")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-masked", action="store_true", help="VOC: only images with masks")
    parser.add_argument(
        "--sizes", type=Path, help="CSV of width,height; default: trainval_sizes.csv"
    )
    args, checks = parser.parse_args(), []
    warnings.filterwarnings("ignore", "This DataLoader will create|The external source node")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    if args.unusual is None:
        name = format_of(args.source)
        copy = copy_coco if name == "COCO" else partial(copy_voc, only_masked=args.only_masked)
        samples = args.samples or SAMPLES[name]
        checks += measure(name, partial(copy, args.source), samples, args.workloads, args)
    for name in unusual.INPUTS if args.unusual == [] else args.unusual or ():
        samples, workload, changes = unusual.INPUTS[name]
        copy = partial(unusual.make, args.source, **changes)
        checks += measure(name, copy, args.samples or samples, [workload], args)
    if (sizes := args.sizes or args.source / "trainval_sizes.csv").exists():
        checks.append(("padding at batch 16, %", 100 * padding_share(sizes), 1.5, False))

    print("\n| | result | target | |\n|---|---|---|---|")
    for what, result, target, more in checks:
        verdict = "met" if (result >= target if more else result <= target) else "MISSED"
        print(f"| {what} | {result:.2f} | {'≥' if more else '≤'} {target} | {verdict} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(make_loader, *sys.argv[2:])
    else:
        main()
