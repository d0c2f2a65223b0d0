"""A small write in a new process, beside a bare Ray Data job; and whole writes of real datasets.

With --other, another checkout of ocl-ops does each write too.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
BARE = """
import sys, ocl_ops, ray.data
ocl_ops.start_ray(address="local")
files = ray.data.read_binary_files(sys.argv[1] + "/JPEGImages")
files.map_batches(lambda batch: batch).write_parquet(sys.argv[2])
"""
SMALL = """
import sys, ocl_ops
ocl_ops.start_ray(address="local")
ocl_ops.write(ocl_ops.read_voc(sys.argv[1]), sys.argv[2])
"""
# Timed within the process, once its workers are warm.
WHOLE = """
import sys, time, ocl_ops
from ocl_ops import ops
ocl_ops.start_ray(address="local")
for turn in range(3):
    started = time.perf_counter()
    ds = getattr(ocl_ops, sys.argv[3])(sys.argv[1])
    ds = ocl_ops.apply(ds, [ops.InstanceMasksToDenseMasks()])
    ocl_ops.write(ds, f"{sys.argv[2]}/{turn}")
    print(time.perf_counter() - started)
"""


def run(checkout, program, source, *arguments):
    """The seconds that a process took, and those that it printed."""
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", program, source.absolute(), f"{scratch}/out", *arguments],
            env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
            cwd=scratch,
            capture_output=True,
            text=True,
        )
        taken = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    return taken, done.stdout.split()


def main():
    from ocl_ops.demo import generate_voc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--other", type=Path, help="another checkout")
    parser.add_argument("--voc", type=Path)
    parser.add_argument("--coco", type=Path)
    args = parser.parse_args()
    checkouts = {"ocl-ops": CHECKOUT} | ({"the other checkout": args.other} if args.other else {})

    jobs = {"bare Ray Data": (CHECKOUT, BARE)} | {n: (c, SMALL) for n, c in checkouts.items()}
    with tempfile.TemporaryDirectory() as scratch:
        source = generate_voc(Path(scratch, "voc"), args.samples)
        rounds = [[run(*job, source)[0] for job in jobs.values()] for _ in range(args.rounds)]
    seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    print("| job | in | seconds | over the first |\n|---|---|---|---|")
    for name, taken in zip(jobs, seconds, strict=False):
        print(f"| {args.samples} samples | {name} | {taken:.2f} | {taken / seconds[0]:.2f} |")
    for reader, source in (("read_voc", args.voc), ("read_coco", args.coco)):
        first = None
        for name, checkout in checkouts.items() if source else ():
            taken = min(map(float, run(checkout, WHOLE, source, reader)[1][-2:]))
            first = first or taken
            print(f"| {reader} | {name} | {taken:.2f} | {taken / first:.2f} |")


if __name__ == "__main__":
    main()
