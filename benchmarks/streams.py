"""Stream beside tuned DataLoaders, on copies of real VOC or COCO data. See docs/performance.md."""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import psutil
from workloads import WORKLOADS, copy_coco, copy_voc, resizing

import ocl_ops
from ocl_ops import augment

PEERS = ("hand-tuned", "torchvision", "torchvision, tuned")
SPEED_TARGETS = {
    ("VOC", "224", "hand-tuned"): 2.3,
    ("VOC", "224", "torchvision"): 3,
    ("VOC", "224", "torchvision, tuned"): 3,
    ("VOC", "native", "hand-tuned"): 3.5,
    ("COCO", "224", "hand-tuned"): 2.7,
    ("COCO", "native", "hand-tuned"): 6,
}
DEFAULTS = {
    "VOC": {"samples": 4080, "rounds": 5, "peers": PEERS},
    "COCO": {"samples": 1000, "rounds": 3, "peers": PEERS[::2]},
}
CORES = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count()


def format_of(source):
    from ocl_ops.engine.files import Folder
    from ocl_ops.sources.coco.layout import is_coco

    return "COCO" if is_coco(Folder.at(source)) else "VOC"


def make_loader(name, workload, folder, workers, flip=0.5):
    side, longest, batch_size = WORKLOADS[workload]
    if name == "ocl-ops":
        return ocl_ops.Stream(
            folder / "store",
            batch_size=batch_size,
            augment=[*resizing(augment, side, longest), augment.RandomFlip(flip)],
            normalize=ocl_ops.IMAGENET,
        )
    import peers

    dataset = peers.DATASETS[format_of(folder / "source")][name]
    return peers.Loader(dataset(folder / "source", side, longest, flip), batch_size, workers)


def serve(name, workload, folder, workers):
    """A contender's own process: one epoch for each line of input."""
    loader = make_loader(name, workload, Path(folder), int(workers))
    next(iter(loader))
    print("ready", flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        images = sum(len(batch["image"]) for batch in loader)
        print(images / (time.perf_counter() - started), flush=True)


class Contender:
    def __init__(self, name, workload, folder, workers=0):
        self.name, self.workers, self.rates = name, workers, []
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-W",
                "ignore",
                __file__,
                "--serve",
                name,
                workload,
                folder,
                str(workers),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self.process.stdout.readline() != "ready\n":
            sys.exit(f"{name} did not start")
        self.start_up = time.perf_counter() - started
        self.first = self.epoch()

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


def prepare(folders):
    """Seconds for Ray's start-up and a small first job, then for each later job."""
    import ray

    seconds, started = [], time.perf_counter()
    ocl_ops.start_ray(address="local")
    for folder in folders:
        read = ocl_ops.read_coco if format_of(folder / "source") == "COCO" else ocl_ops.read_voc
        ocl_ops.write(read(folder / "source"), folder / "store")
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    ray.shutdown()
    return seconds


def check_same_output(folder, workloads, peers):
    """Fail unless every contender gives each sample the same values, flipped or not."""

    def by_key(name, workload, flip):
        samples = {}
        for batch in make_loader(name, workload, folder, workers=0, flip=flip):
            batch = {name: value for name, value in batch.items() if np.ndim(value)}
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
        for peer in peers:
            theirs = by_key(peer, workload, flip)
            assert ours.keys() == theirs.keys()
            for key, own in ours.items():
                assert own.keys() == theirs[key].keys()
                for field, other in theirs[key].items():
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


def decoding_limit(folder):
    import simplejpeg

    files = [path.read_bytes() for path in (folder / "source").glob("*/*.jpg")]

    def decode(share):
        for data in files[share::CORES]:
            simplejpeg.decode_jpeg(data)

    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(decode, range(CORES)))
    return len(files) / (time.perf_counter() - started)


def best_workers(peer, workload, folder):
    """The worker count that gives the most images in a few seconds, once under way."""

    def rate(workers):
        batches = iter(make_loader(peer, workload, folder, workers))
        list(islice(batches, 2 * workers + 1))  # Those that were queued while it started.
        images, started = 0, time.perf_counter()
        for batch in batches:
            images += len(batch["image"])
            if time.perf_counter() - started > 3:
                break
        return images / (time.perf_counter() - started)

    return max(sorted({CORES - 1, CORES, CORES + 1, 2 * CORES}), key=rate)


def race(workload, peers, folder, rounds):
    """Each peer at its best worker count; epochs take turns, so that noise falls on all alike."""
    contenders = [Contender("ocl-ops", workload, folder)]
    for peer in peers:
        contenders.append(Contender(peer, workload, folder, best_workers(peer, workload, folder)))
    limits = []
    for _ in range(rounds):
        for contender in contenders:
            contender.rates.append(contender.epoch())
        limits.append(decoding_limit(folder))

    print(f"\n{format_of(folder / 'source')} {workload}: median of {rounds} warm epochs\n")
    print("| loader | workers | images/s | first epoch | start-up, s | peak PSS, MB |")
    print("|---|---|---|---|---|---|")
    rates = {contender.name: statistics.median(contender.rates) for contender in contenders}
    for each in contenders:
        figures = f"{rates[each.name]:.0f} | {each.first:.0f} | {each.start_up:.1f}"
        print(f"| {each.name} | {each.workers or '-'} | {figures} | {each.peak_megabytes():.0f} |")
        each.close()
    print(f"| JPEG decoding alone | - | {statistics.median(limits):.0f} | | | |")
    return rates


def padding_share(sizes_file):
    with sizes_file.open(newline="", encoding="utf-8-sig") as file:
        sizes = np.array([(int(row["height"]), int(row["width"])) for row in csv.DictReader(file)])
    batches = ocl_ops.plan_batches(sizes, batch_size=16)
    return 1 - sizes.prod(axis=1).sum() / sum(len(b) * sizes[b].max(axis=0).prod() for b in batches)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real VOC or COCO dataset, or part of one")
    parser.add_argument(
        "--sizes", type=Path, help="CSV of width,height; default: trainval_sizes.csv"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["224", "native"])
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--only-masked", action="store_true", help="VOC: only images with masks")
    parser.set_defaults(**DEFAULTS[format_of(parser.parse_args().source)])
    return parser.parse_args()


def main():
    args = parse_arguments()
    name = format_of(args.source)
    copy = copy_coco if name == "COCO" else partial(copy_voc, only_masked=args.only_masked)
    checked = 48 if name == "COCO" else 120
    warnings.filterwarnings("ignore", "This DataLoader will create")

    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        copy(args.source, small / "source", checked)
        copy(args.source, large / "source", args.samples)
        os.sync()
        start_up, preparing = prepare([small, large])
        print(f"{args.samples} samples, {CORES} cores.")
        print(f"Starting Ray and preparing {checked}: {start_up:.1f} s. All: {preparing:.1f} s.")
        check_same_output(small, args.workloads, args.peers)
        os.sync()
        rates = {load: race(load, args.peers, large, args.rounds) for load in args.workloads}
        size = folder_bytes(large / "store") / folder_bytes(large / "source")

    # Each is (what, result, target if any, whether more is better).
    results = []
    for load, peer in product(args.workloads, args.peers):
        ratio, target = (
            rates[load]["ocl-ops"] / rates[load][peer],
            SPEED_TARGETS.get((name, load, peer)),
        )
        results.append((f"Stream / {peer}, {name} {load}", ratio, target, True))
    for peer in (peer for peer in PEERS[1:] if peer in rates.get("224", ())):
        epoch = args.samples / rates["224"][peer]
        results.append((f"prepare / one {name} 224 epoch of {peer}", preparing / epoch, 1, False))
    results.append(("store / source files, bytes", size, 1.05, False))
    sizes_file = args.sizes or args.source / "trainval_sizes.csv"
    if args.sizes or sizes_file.exists():
        results.append(("padding at batch 16, %", 100 * padding_share(sizes_file), 1.5, False))
    print("\n| | result | target | |\n|---|---|---|---|")
    for what, result, target, more in results:
        goal = " | "
        if target:
            met = result >= target if more else result <= target
            goal = f"{'≥' if more else '≤'} {target} | {'met' if met else 'MISSED'}"
        print(f"| {what} | {result:.2f} | {goal} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        main()
