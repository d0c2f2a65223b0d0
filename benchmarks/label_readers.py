"""The YOLO, LabelMe, Hugging Face, paired-folder and table readers beside their usual tools.

Both sides go from the files to a checked image and its labels, for every sample, on the same cores.
The peers run in a process without Ray, and keep their images in their workers.
"""

import argparse
import csv
import io
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw
from streams import CORES

os.environ |= {"YOLO_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
NAMES = [f"class{number}" for number in range(20)]
_shared = {}  # What forked workers inherit.


def make_inputs(source, root, count):
    """The same real photographs in each format, with five generated polygons on each."""
    import datasets

    rng, photos, table, rows = np.random.default_rng(0), [], [], []
    for path in sorted(source.rglob("*.jpg"))[:count]:
        (width, height), angles = Image.open(path).size, np.linspace(0, 6, 24)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        rings = [rng.uniform(0.3, 0.7, 2) + circle * rng.uniform(0.05, 0.25, 2) for _ in range(5)]
        classes, mask, buffer = (
            rng.integers(1, 20, 5).tolist(),
            Image.new("L", (width, height)),
            io.BytesIO(),
        )
        for id_, ring in zip(classes, rings, strict=True):
            ImageDraw.Draw(mask).polygon((ring * mask.size).ravel().tolist(), fill=id_)
        mask.save(buffer, "PNG")
        photos.append((path.read_bytes(), mask.size, rings, classes, buffer.getvalue()))
    for name in ("yolo/images", "yolo/labels", "labelme", "paired/images", "paired/masks", "table"):
        (root / name).mkdir(parents=True)
    for n, (data, size, rings, classes, png) in enumerate(islice(cycle(photos), count)):
        (first := root / f"table/{n}.jpg").write_bytes(data)
        for folder in ("yolo/images", "labelme", "paired/images"):
            (root / folder / first.name).hardlink_to(first)
        (root / f"paired/masks/{n}.png").write_bytes(png)
        boxes = np.array([[*ring.min(axis=0), *ring.max(axis=0)] for ring in rings])
        centred = np.hstack([boxes[:, :2] + boxes[:, 2:], 2 * (boxes[:, 2:] - boxes[:, :2])]) / 2
        np.savetxt(root / f"yolo/labels/{n}.txt", np.column_stack([classes, centred]), "%g")
        shapes = [
            {"label": NAMES[id_], "shape_type": "polygon", "points": (ring * size).tolist()}
            for id_, ring in zip(classes, rings, strict=True)
        ]
        document = {"shapes": shapes, "imagePath": first.name}
        (root / f"labelme/{n}.json").write_text(json.dumps(document))
        boxes = (boxes * [*size, *size]).round(1).tolist()
        table += [[first.name, NAMES[id_], *box] for id_, box in zip(classes, boxes, strict=True)]
        image = {"bytes": data, "path": first.name}
        rows.append({"image": image, "objects": {"bbox": boxes, "category": classes}})
    (root / "yolo/data.yaml").write_text(f"train: images\nval: images\nnames: {NAMES}")
    with open(root / "table/boxes.csv", "w", newline="") as file:
        csv.writer(file).writerows([["file", "class", "xmin", "ymin", "xmax", "ymax"], *table])
    ds = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    ds.to_parquet(root / "huggingface/train.parquet", batch_size=100)


def check(data):
    """These tools find a damaged image by decoding it. Ours reads only its coefficients."""
    if _shared["own_check"]:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    else:
        Image.open(io.BytesIO(data)).load()


def in_parallel(function, items):
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return pool.map(function, items)


def load_yolo(index):
    entry = _shared["ds"].labels[index]
    check(Path(entry["im_file"]).read_bytes())
    return len(entry["bboxes"])


def with_ultralytics(root):
    from ultralytics.data.dataset import YOLODataset

    (root / "labels.cache").unlink(missing_ok=True)
    data = {"names": dict(enumerate(NAMES)), "channels": 3}
    _shared["ds"] = YOLODataset(img_path=str(root / "images"), data=data, augment=False)
    return in_parallel(load_yolo, range(len(_shared["ds"])))


def load_row(index):
    row = _shared["ds"][index]
    check(row["image"]["bytes"])
    return len(np.array(row["objects"]["bbox"]))


def with_datasets(root):
    import datasets

    with tempfile.TemporaryDirectory(dir=root.parent) as cache:
        ds = datasets.Dataset.from_parquet(str(root / "train.parquet"), cache_dir=cache)
        _shared["ds"] = ds.cast_column("image", datasets.Image(decode=False))
        return in_parallel(load_row, range(len(ds)))


def load_labelme(file):
    """Dense masks and a class map, drawn with Pillow as LabelMe's own converter draws them."""
    document = json.loads(file.read_bytes())
    check(data := (file.parent / document["imagePath"]).read_bytes())
    size = simplejpeg.decode_jpeg_header(data)[:2]
    class_map = np.zeros(size, np.int32)
    for shape in document["shapes"]:
        mask = Image.new("1", size[::-1])
        ImageDraw.Draw(mask).polygon(list(map(tuple, shape["points"])), fill=1)
        class_map[np.asarray(mask)] = NAMES.index(shape["label"])
    return len(document["shapes"])


def load_pair(file):
    check(file.read_bytes())
    return np.asarray(Image.open(file.parents[1] / "masks" / f"{file.stem}.png")).ndim


def load_boxes(name):
    check((_shared["root"] / name).read_bytes())
    return len(_shared["table"].iloc[_shared["rows"][name], 2:].to_numpy())


def with_pandas(root):
    import pandas

    table = pandas.read_csv(root / "boxes.csv")
    _shared.update(root=root, table=table, rows=table.groupby("file").indices)
    return in_parallel(load_boxes, _shared["rows"])


def with_pillow(root):
    if root.name == "labelme":
        return in_parallel(load_labelme, sorted(root.glob("*.json")))
    return in_parallel(load_pair, sorted(root.glob("images/*")))


# Folder -> our reader, the peer's name, and the peer.
CASES = {
    "yolo": ("read_yolo", "Ultralytics", with_ultralytics),
    "huggingface": ("read_huggingface", "datasets", with_datasets),
    "labelme": ("read_labelme", "json and Pillow", with_pillow),
    "paired": ("read_images", "Pillow", with_pillow),
    "table": ("read_images", "pandas", with_pandas),
}


def run_peer(root, own_check):
    _shared["own_check"] = own_check
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        started = time.perf_counter()
        count = len(CASES[root.name][2](root))
        return time.perf_counter() - started, count


def run_ours(root):
    import ocl_ops
    from ocl_ops.store.reading import tables

    started = time.perf_counter()
    count = sum(map(len, tables(getattr(ocl_ops, CASES[root.name][0])(root))))
    return time.perf_counter() - started, count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with real JPEGs in or below it")
    parser.add_argument("--images", type=int, nargs="+", default=[50, 10_000])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=1, help="at 1,000 images or more; else 5")
    parser.add_argument("--own-check", action="store_true", help="give the peers our quick check")
    args = parser.parse_args()
    cases = [case for case in args.only if case != "yolo" or find_spec("ultralytics")]
    import ocl_ops

    ocl_ops.start_ray(address="local")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    print("| input | beside | images | ours, s | theirs, s | ratio | ≥ 1 |\n" + "|---" * 7 + "|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn) as peer:
        os.environ["YOLO_CONFIG_DIR"] = scratch
        make_inputs(args.source, warm := Path(scratch, "warm"), 100)
        for case in cases:  # Imports and compiled loops, on both sides.
            run_ours(warm / case), peer.submit(run_peer, warm / case, False).result()
        for count in args.images:
            make_inputs(args.source, root := Path(scratch, str(count)), count)
            for case in cases:
                rounds = [
                    (
                        run_ours(root / case),
                        peer.submit(run_peer, root / case, args.own_check).result(),
                    )
                    for _ in range(args.rounds if count >= 1000 else 5)
                ]
                assert all(found == count for each in rounds for _, found in each)
                sides = zip(*rounds, strict=True)
                own, other = (statistics.median(taken for taken, _ in side) for side in sides)
                verdict = "met" if own <= other else "MISSED"
                cells = case, CASES[case][1], f"{count:,}", f"{own:.2f}", f"{other:.2f}"
                print("|", " | ".join(cells), f"| {other / own:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
