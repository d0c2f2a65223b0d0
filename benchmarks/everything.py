"""Every benchmark in turn, as Markdown. Each is also a script of its own, with more options."""

import argparse
import subprocess
import sys
import time
from pathlib import Path


def suites(data):
    """Name -> its scripts and their arguments."""
    voc, coco = data / "voc2007", data / "coco2017"
    fastest = ["--peers", "hand-tuned", "SPDL", "DALI", "decoded cache"]  # The others trail.
    workloads = [
        ["--workloads", "224"],
        ["--workloads", "native", *fastest],
        ["--workloads", "800/1333", "--samples", "400", *fastest],
    ]
    videos = [data / "video_flow/test.mp4", data / "davis2016/DAVIS/JPEGImages/480p/blackswan"]
    return {
        "voc": [["streams.py", voc, "--only-masked", *each] for each in workloads],
        "coco": [["streams.py", coco, *each] for each in workloads],
        "unusual": [["streams.py", coco, "--unusual", *fastest]],
        "recipes": [["recipes.py", coco]],
        "planning": [["planning.py", "plan"], ["planning.py", "rates"]],
        "transforms": [["custom_transforms.py", coco]],
        "clips": [["clips.py", *videos]],
        "patches": [["patches.py", min(coco.glob("*/*.jpg"), default=coco)]],
        "readers": [
            ["coco_reader.py", coco],
            ["record_readers.py"],
            ["image_reader.py", voc],
            ["label_readers.py", voc],
        ],
        "startup": [["startup.py", "--voc", voc, "--coco", coco]],
        "interfaces": [["interfaces.py", voc]],
        "predict": [["predict.py", voc]],
        "sliced": [["sliced.py", "--coco", coco]],
        "scale": [["scale.py"]],
        "open": [["open_store.py", voc]],
        "operators": [["operators.py"]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="real samples; docs/performance.md has the layout")
    parser.add_argument("--only", nargs="+", choices=suites(Path()), help="default: all")
    args, failed = parser.parse_args(), []
    for name in args.only or suites(args.data):
        started = time.perf_counter()
        print(f"\n## {name}\n", flush=True)
        for script, *options in suites(args.data)[name]:
            command = [sys.executable, Path(__file__).with_name(script), *options]
            failed += [script] * bool(subprocess.run(command, check=False).returncode)
        print(f"\nThat took {time.perf_counter() - started:.0f} s.", flush=True)
    sys.exit(f"These failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
