"""The same work through each interface: Python, the command, a pipeline, a job and Ray Train."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import copy_voc

CHECKOUT, TOOLS = Path(__file__).parents[1], Path(sys.executable).parent
PREPARE = "import sys, ocl_ops; ocl_ops.write(ocl_ops.read_voc(sys.argv[1]), sys.argv[2])"


def seconds(*command, **options):
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def stream_in_child(store, ranks):
    """Seconds from `import torch` to a first batch, and images a second in the next epoch."""
    import torch

    started = time.perf_counter()
    import ocl_ops
    from ocl_ops import augment

    steps = [
        augment.Resize(224, interpolation="bicubic"),
        augment.CenterCrop(224),
        augment.RandomFlip(),
    ]
    stream = ocl_ops.Stream(store, batch_size=32, augment=steps, normalize=ocl_ops.IMAGENET)

    def measure(_=None):
        import ray.train

        own = ray.train.get_dataset_shard("train")
        Path(f"{store}.json").write_text(json.dumps(epoch(own, torch.distributed.barrier)))

    def epoch(own, wait):
        batches = iter(own)
        next(batches)
        first = time.perf_counter() - started
        batches.close()
        wait()
        begun = time.perf_counter()
        sum(1 for _ in own)
        wait()
        return first, len(own.store) / (time.perf_counter() - begun)

    if not ranks:
        Path(f"{store}.json").write_text(json.dumps(epoch(stream, int)))
        return
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ocl_ops.start_ray(address="local")
    run, scaling = RunConfig(storage_path=f"{store}-runs"), ScalingConfig(num_workers=ranks)
    TorchTrainer(measure, datasets={"train": stream}, scaling_config=scaling, run_config=run).fit()


def time_all(source, work):
    """Interface -> seconds from a new process, or a rate."""
    from ocl_ops.engine.laptop import free_port  # It loads Ray, which the timed child must not.

    python, command, store = sys.executable, TOOLS / "ocl-ops", work / "python"
    pipeline = [CHECKOUT / "pipelines/voc.py", "--source", source, "--out"]
    found = {
        "Python: prepare, s": seconds(python, "-c", PREPARE, source, store),
        "`ocl-ops prepare`, s": seconds(command, "prepare", source, work / "command"),
        "`pipelines/voc.py`, with operators and an epoch, s": seconds(
            python, *pipeline, work / "pipeline"
        ),
        "`ocl-ops inspect`, s": seconds(command, "inspect", store),
        "`ocl-ops preview`, s": seconds(command, "preview", store, "-o", work / "sheet.png"),
        "`ocl-ops --help`, s (≤ 0.5)": seconds(command, "--help"),
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
        laptop, own = (
            [python, CHECKOUT / "cluster/laptop.py"],
            {"env": os.environ | {"RAY_TMPDIR": scratch}},
        )
        seconds(*laptop, "start", "--port", free_port(), "--dashboard-port", free_port(), **own)
        try:
            job = seconds(TOOLS / "ray", "job", "submit", "--", *pipeline, work / "job", **own)
        finally:
            seconds(*laptop, "stop", **own)
    found["the pipeline by `ray job submit`, on a running cluster, s"] = job
    for ranks in (0, 0, 2):  # The first run warms the caches.
        seconds(python, __file__, "--stream", store, ranks)
        first, rate = json.loads(Path(f"{store}.json").read_text())
        found[f"Stream at 224, {'two Ray Train ranks' if ranks else 'plain loop'}, images/s"] = rate
        if not ranks:
            found["Stream's first batch after `import torch`, s (≤ 1)"] = first
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a real VOC dataset, or part of one")
    parser.add_argument("--samples", type=int, nargs="+", default=[20, 4080])
    args, columns = parser.parse_args(), []
    for count in args.samples:
        with tempfile.TemporaryDirectory() as scratch:
            copy_voc(args.source, Path(scratch, "source"), count, only_masked=True)
            columns.append(time_all(Path(scratch, "source"), Path(scratch)))
    print("| |", *(f"{count:,} samples |" for count in args.samples))
    print("|---|" + "---|" * len(columns))
    for name in columns[0]:
        print(f"| {name} |", *(f"{c[name]:.{0 if c[name] > 99 else 2}f} |" for c in columns))


if __name__ == "__main__":
    stream_in_child(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--stream"] else main()
