import json
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import by_key, file_bytes, photo, write_files, write_store
from PIL import Image

import ocl_ops
from ocl_ops import augment
from ocl_ops.codecs.image import EncodedImage


def version(path):
    return json.loads((path / "_manifest.json").read_text())["version"]


def test_one_call_rewrites_a_store_and_counts_what_it_cannot_pack(cluster, tmp_path):
    files = {
        "a.jpg": file_bytes(photo(70, 90), "JPEG"),
        "b.png": file_bytes(photo(150, 40), "PNG"),
        "c.jpg": file_bytes(Image.fromarray(photo(30, 30)).convert("CMYK"), "JPEG"),
    }
    ocl_ops.write(ocl_ops.read_images(write_files(tmp_path / "in", files)), path := tmp_path / "a")
    before = by_key(path)
    assert version(path) == 1
    store = ocl_ops.write(ocl_ops.read(path), path, codec="fast", format="arrow", overwrite=True)
    assert version(path) == 2
    assert store.report["repairs"]["JPEG that the fast codec cannot hold, kept as it is"] == 1
    applied = by_key(ocl_ops.apply(ocl_ops.read(path), [lambda s: s | {"sum": s["image"].sum()}]))
    for key, sample in by_key(path).items():
        assert np.abs(sample["image"] - before[key]["image"].astype(int)).max() <= 4 * (key == "a")
        assert applied[key]["sum"] == sample["image"].sum()


def fast_sample(key, pixels, format):
    data = file_bytes(pixels, format, compress_level=0)
    return {"__key__": key, "image": EncodedImage.from_file(data).with_fast_codec(Counter())}


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_stream_gives_what_it_gives_for_the_same_pixels(tmp_path, format):
    samples = [
        fast_sample(f"{n}", photo(200 + 30 * n, 330 - 20 * n, n), ("JPEG", "PNG")[n % 2])
        for n in range(6)
    ]
    fast = write_store(samples, tmp_path / "fast", format=format)
    raw = write_store([s | {"image": s["image"].decode()} for s in samples], tmp_path / "raw")
    assert (version(tmp_path / "fast"), version(tmp_path / "raw")) == (2, 1)
    for steps in (
        [],
        [augment.RandomCrop(50), augment.RandomFlip()],
        [augment.RandomFlip(), augment.Resize(120), augment.CenterCrop(100)],
    ):
        [ours], [plain] = (
            ocl_ops.Stream(store, batch_size=6, augment=steps, shuffle=False)
            for store in (fast, raw)
        )
        assert ours["__key__"] == plain["__key__"]
        assert torch.equal(ours["image"], plain["image"])
