"""Without Ray: what `ocl-ops inspect` finds."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import file_bytes, photo, write_store

import ocl_ops
from ocl_ops import Kind, OclOpsError
from ocl_ops.cli.commands import inspect
from ocl_ops.cli.main import build_parser
from ocl_ops.codecs.image import EncodedImage

RELEASED = Path(__file__).parent / "data" / "release-0.2.0"


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        assert inspect.run(build_parser().parse_args(["inspect", *map(str, arguments)])) == code
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


def test_classes_box_sizes_and_empty_images_of_a_store_and_a_subset(run, tmp_path):
    boxes = {"a": [[0, 0, 2, 8], [0, 0, 7, 7]], "b": [[10, 0, 50, 40]], "c": [], "d": []}
    samples = [
        {"__key__": key, "image": photo(40, 50), "instance_bbox": own}
        | {"instance_category": [5] * len(own)}
        for key, own in boxes.items()
    ]
    kinds = {"instance_category": Kind(class_names={5: "cat", 6: "dog"})}
    store = write_store(samples, tmp_path / "store", kinds=kinds, parts=2)
    facts = run(store.path, "--json")
    assert [(c["name"], c["count"], c["samples"]) for c in facts["classes"]] == [
        ("cat", 3, 2),
        ("dog", 0, 0),
    ]
    assert [tuple(each.values()) for each in facts["box_sizes"]] == [
        (4, 7, 2),
        (8, 15, 0),
        (16, 31, 0),
        (32, 63, 1),
    ]
    assert facts["without_objects"] == ["c", "d"]
    assert "Samples without objects: 2\n  c\n  d" in run(store.path)

    store.select(["b", "c"]).save(subset := tmp_path / "subset.json")
    facts = run(subset, "--json", "--verify")
    assert (facts["samples"], facts["instances"], facts["without_objects"]) == (2, 1, ["c"])
    store.select([]).save(subset)
    assert "Fields" in run(subset, "--duplicates")


def test_duplicates_are_found_whatever_the_file_and_nothing_else_is(run, tmp_path):
    def stored(name, **images):
        return write_store([{"__key__": k, "image": v} for k, v in images.items()], tmp_path / name)

    pixels, other = photo(12, 20), photo(12, 20, seed=1)
    nearly = pixels.copy()
    nearly[5, 5, 0] ^= 1
    png, bmp = (EncodedImage.from_file(file_bytes(pixels, format)) for format in ("PNG", "BMP"))
    train = stored("train", a=png, b=bmp, c=nearly, d=pixels.reshape(20, 12, 3), e=other)
    val = stored("val", x=other, y=np.zeros_like(other))
    facts = run(train.path, "--against", val.path, "--json")
    assert facts["duplicates"] == [["a", "b"]]
    assert facts["shared"] == [{"keys": ["e"], "other_keys": ["x"]}]
    assert "exact duplicates: none" in run(val.path, "--duplicates")


def test_a_jpeg_is_found_again_under_the_fast_codec(run, tmp_path):
    jpeg = EncodedImage.from_file(file_bytes(photo(48, 64), "JPEG"))
    for name, image in (("a", jpeg), ("b", jpeg.with_fast_codec(Counter()))):
        write_store([{"__key__": name, "image": image}], tmp_path / name)
    shared = run(tmp_path / "a", "--against", tmp_path / "b", "--json")["shared"]
    assert shared == [{"keys": ["a"], "other_keys": ["b"]}]


@pytest.mark.parametrize("name", ["voc-parquet", "maps-arrow", "video-parquet"])
def test_released_stores_verify(run, name):
    assert "match their checksums" in run(RELEASED / name, "--verify", "--duplicates")


@pytest.mark.parametrize("released", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        ('"ellipse"', '"ellipsf"', 1),
        ('"ellipse"', '"ellipsf"', -1),
        ('"instances": ', '"instances": 1', 1),
        ('"fill": -1', '"fill": 0', 1),
        ('"image": 6', '"image": 5', 1),
    ],
)
def test_an_altered_manifest_is_found_and_named(run, tmp_path, released, old, new, count):
    source = ocl_ops.open(RELEASED / "voc-parquet")
    if released:
        shutil.copytree(source.path, tmp_path, dirs_exist_ok=True)
    else:
        write_store(list(source), tmp_path, kinds=source.kinds)
    manifest = tmp_path / "_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=4), newline="\r\n")
    run(tmp_path, "--verify")

    manifest.write_text(manifest.read_text().replace(old, new, count))
    assert run(tmp_path, "--verify", code=4).startswith(str(manifest))
    if "ellipse" in old:
        with pytest.raises(OclOpsError, match=r"_manifest\.json"):
            next(iter(ocl_ops.Stream(tmp_path, batch_size=2)))
