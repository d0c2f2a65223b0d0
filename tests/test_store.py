import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import ray
from helpers import assert_same, by_key, reference_sample, write_store

import ocl_ops
from ocl_ops import OclOpsError
from ocl_ops.store.parts import FORMATS, ROW_GROUP_BYTES, _reader
from ocl_ops.store.verify import verify

on_ray = pytest.mark.usefixtures("cluster")


def numbered(count, make=lambda n: {}, blocks=2, **kinds):
    keys = ray.data.from_items(
        [{"__key__": str(n)} for n in range(count)], override_num_blocks=blocks
    )
    return ocl_ops.apply(keys, lambda sample: make(int(sample["__key__"])), kinds)


def samples(count, make=lambda n: {}):
    return [{"__key__": str(n)} | make(n) for n in range(count)]


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


def test_the_manifest_describes_the_files(store, synthetic):
    manifest = json.loads((store / "_manifest.json").read_text())
    assert (manifest["version"], manifest["samples"]) == (1, 60)
    assert manifest["instances"] == sum(
        p.read_text().count("<object>") for p in synthetic.rglob("*.xml")
    )
    assert manifest["class_names"] == {"1": "ellipse", "2": "rectangle", "3": "triangle"}
    assert manifest["report"]["read"] == 60
    assert sorted(os.listdir(store)) == ["_manifest.json", *(f["name"] for f in manifest["files"])]
    for file in manifest["files"]:
        data = (store / file["name"]).read_bytes()
        assert (len(data), zlib.crc32(data)) == (file["bytes"], file["crc32"])


def test_plain_pyarrow_and_duckdb_read_a_store(real, real_store):
    table = pq.read_table(real_store)
    assert "extension" not in str(table.schema)
    assert len(table) == 120
    for row in table.to_pylist():
        assert row["image"]["data"] == (real / "JPEGImages" / f"{row['__key__']}.jpg").read_bytes()
        runs = row["class_map"]
        values, lengths = (
            np.frombuffer(runs["values"], runs["dtype"]),
            np.frombuffer(runs["lengths"], "<u4"),
        )
        expected = reference_sample(real, row["__key__"])["class_map"]
        np.testing.assert_array_equal(
            np.repeat(values, lengths).reshape(runs["shape"])[..., 0], expected
        )
    files = f"'{real_store}/*.parquet'"
    query = f"SELECT image.width, instance_bbox[1] FROM {files} WHERE __key__ = '000032'"
    assert duckdb.sql(query).fetchall() == [(500, [103, 77, 375, 183])]


@on_ray
def test_read_gives_the_dataset_back(store, synthetic, tmp_path):
    expected = by_key(ocl_ops.read_voc(synthetic))
    assert ocl_ops.read(store).count() == 60
    assert_same(by_key(store), expected)
    assert_same(by_key(ocl_ops.read(store)), expected)
    assert ocl_ops.write(ocl_ops.read(store), tmp_path).class_names[2] == "rectangle"


@on_ray
def test_the_same_source_gives_the_same_files(real, tmp_path):
    for name in "ab":
        ocl_ops.write(ocl_ops.read_voc(real), tmp_path / name)
    first, second = (
        [p.read_bytes() for p in sorted(f.glob("*.parquet"))] for f in tmp_path.iterdir()
    )
    assert len(first) > 1
    assert first == second


@pytest.mark.parametrize("format", FORMATS)
@on_ray
def test_every_kind_of_value_round_trips_even_if_few_samples_have_it(tmp_path, format):
    def make(n):
        rare = {
            "text": "=SUM(1) 猫 007",
            "words": ["a", ""],
            "blob": b"\0\xff",
            "flag": np.bool_(True),
            "half": np.float16(0.5),
            "vector": np.arange(3, dtype=np.uint16),
            "cube": np.ones((2, 0, 3), np.float32),
            "instance_bbox": np.ones((2, 4), np.float32),
            "depth": np.full((5, 6, 1), 0.25, np.float32),
            "instance_mask": np.eye(12, 5, dtype=np.uint8).reshape(2, 5, 6, 1),
            "ids": np.full((5, 6, 1), 70_000, np.int32),
        }
        return {"image": np.full((5, 6, 3), n, np.uint8), "score": n if n < 4 else n + 0.5} | (
            rare if n == 6 else {}
        )

    ds = numbered(8, make, blocks=4, depth="dense", ids="label_map")
    store = ocl_ops.write(ds, tmp_path, format=format)
    assert_same(by_key(store), {str(n): {"__key__": str(n)} | make(n) for n in range(8)})
    table = pyarrow.dataset.dataset(tmp_path, format=format).to_table()
    table.validate(full=True)
    assert (len(table), table["text"].null_count) == (8, 7)

    batches = list(ocl_ops.Stream(store, batch_size=2))
    assert len({tuple(batch) for batch in batches}) == 1
    for batch in batches:
        assert batch["vector_present"].tolist() == [key == "6" for key in batch["__key__"]]
        assert batch["instance_valid"].sum() == 2 * ("6" in batch["__key__"])


def test_row_groups_are_capped_in_bytes(tmp_path):
    write_store(
        samples(30, lambda n: {"image": np.zeros((100 + 30 * n, 600, 3), np.uint8)}), tmp_path
    )
    [file] = map(pq.read_metadata, tmp_path.glob("*.parquet"))
    sizes = [file.row_group(index).total_byte_size for index in range(file.num_row_groups)]
    assert len(sizes) > 5
    assert max(sizes) <= ROW_GROUP_BYTES


@on_ray
def test_rays_own_steps_can_come_between(synthetic, store, tmp_path):
    ds = (
        ocl_ops.read_voc(synthetic)
        .filter(lambda row: row["__key__"] < "000020")
        .map(lambda row: row)
    )
    written = ocl_ops.write(ds.random_shuffle(seed=0), tmp_path)
    assert_same(by_key(written), {key: s for key, s in by_key(store).items() if key < "000020"})
    assert written.class_names[1] == "ellipse"


@on_ray
def test_joined_class_names_are_judged_by_each_branch_before_any_work(tmp_path):
    def named(ds, *names):
        kind = ocl_ops.Kind(class_names=dict(enumerate(names)))
        return ocl_ops.apply(ds, lambda sample: {"label": 0}, {"label": kind})

    ants, bees = named(numbered(2), "ant"), named(numbered(2), "bee")
    both = named(ants, "ant", "bee"), named(bees, "ant", "bee")
    for first, second in ((ants, bees), (both[0], bees), (ants.materialize(), bees.materialize())):
        never_run = ocl_ops.apply(first.union(second).random_shuffle(), lambda sample: 1 / 0)
        with pytest.raises(OclOpsError, match="different class_names"):
            ocl_ops.write(never_run, tmp_path)
    with pytest.raises(OclOpsError, match="different class_names"):
        ants.union(bees).random_shuffle().materialize()
    assert ocl_ops.write(both[0].union(both[1]), tmp_path).class_names == {0: "ant", 1: "bee"}


@on_ray
def test_replacing_needs_overwrite_and_never_mixes(tmp_path):
    ocl_ops.write(numbered(9, blocks=3), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(OclOpsError, match=r"already holds a store of 9 samples.*overwrite"):
        ocl_ops.write(numbered(2), tmp_path)
    assert contents(tmp_path) == before

    ocl_ops.write(ocl_ops.read(tmp_path).limit(2), tmp_path, overwrite=True)
    assert (
        len(by_key(tmp_path)) == sum(len(pq.read_table(p)) for p in tmp_path.glob("*.parquet")) == 2
    )
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    [
        "thesis.tex",
        "data/a.parquet",
        "part-0123456789ab-00000.parquet",
        "_manifest.json",
        "_writing-x/a",
    ],
)
def test_a_folder_that_is_not_a_store_is_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(OclOpsError, match="not a store"):
        write_store(samples(2), tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@on_ray
def test_a_failed_write_changes_nothing(tmp_path):
    failing = numbered(40, lambda n: {"x": 1 // (n - 39)}, blocks=8)
    with pytest.raises(OclOpsError, match="ZeroDivisionError"):
        ocl_ops.write(failing, tmp_path / "new")
    with pytest.raises(OclOpsError, match="empty"):
        ocl_ops.write(numbered(3, lambda n: None), tmp_path / "new")
    assert not os.listdir(tmp_path)

    ocl_ops.write(numbered(3), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OclOpsError, match="ZeroDivisionError"):
        ocl_ops.write(failing, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_what_a_killed_write_left_is_no_store_and_is_cleared(store, tmp_path):
    (tmp_path / "_writing-0123456789ab").mkdir()
    shutil.copy(next(store.glob("*.parquet")), tmp_path / "part-0123456789ab-00000.parquet")
    with pytest.raises(OclOpsError, match=r"not a store.*not been committed"):
        ocl_ops.samples(tmp_path)
    write_store(samples(3), tmp_path)
    assert len(pq.read_table(tmp_path)) == 3
    assert not list(tmp_path.glob("*-00000.parquet")) + list(tmp_path.glob("_writing*"))


@on_ray
def test_a_killed_worker_loses_and_doubles_nothing(synthetic, tmp_path):
    def die_once(sample):
        if sample["__key__"] == "000030" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return sample

    store = ocl_ops.write(ocl_ops.apply(ocl_ops.read_voc(synthetic), die_once), tmp_path / "s")
    assert (tmp_path / "died").exists()
    assert len(by_key(store)) == len(pq.read_table(store.path)) == store.report["read"] == 60


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=3), "version 3.*Upgrade"),
        (lambda m: m["files"][0].update(name="../x.parquet"), "damaged"),
        (lambda m: m.pop("files"), "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(store, tmp_path, edit, message):
    manifest = json.loads((store / "_manifest.json").read_text())
    edit(manifest)
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(OclOpsError, match=message):
        ocl_ops.open(tmp_path)


@on_ray
def test_wrong_arguments(store, tmp_path):
    with pytest.raises(OclOpsError, match="does not exist"):
        ocl_ops.read(tmp_path / "nothing")
    with pytest.raises(OclOpsError, match=r"Expected a ray\.data\.Dataset"):
        ocl_ops.write(str(store), tmp_path)
    with pytest.raises(OclOpsError, match="is a file"):
        ocl_ops.write(numbered(1), store / "_manifest.json", overwrite=True)
    with pytest.raises(OclOpsError, match="Unknown format 'csv'"):
        ocl_ops.write(numbered(1), tmp_path, format="csv")
    with pytest.raises(OclOpsError, match=r"needs 3 GPU, but the cluster has at most \d GPU"):
        ocl_ops.write(numbered(1).map_batches(lambda b: b, num_gpus=3, batch_size=1), tmp_path)
    with pytest.raises(OclOpsError, match="__key__"):
        ocl_ops.write(ray.data.from_arrow(pa.table({"x": [1]})), tmp_path)


@on_ray
def test_empty_lists_take_the_type_of_the_others(tmp_path):
    make = lambda n: {"words": ["a"] * (n // 3), "ids": [2**53 + 1] * (n // 3)}  # noqa: E731
    stored = by_key(ocl_ops.write(numbered(4, make), tmp_path))
    assert [stored[key]["words"] for key in "023"] == [[], [], ["a"]]
    assert [stored[key]["ids"].tolist() for key in "023"] == [[], [], [2**53 + 1]]


@on_ray
def test_kinds_that_rays_steps_drop_are_restored_or_missed_aloud(store, tmp_path):
    scored = ocl_ops.apply(
        ocl_ops.read(store),
        lambda s: s | {"score": s["instance_category"] / 2},
        {"score": "per_instance"},
    )
    assert (
        ocl_ops.write(scored.select_columns(["__key__", "score"]), tmp_path)
        .kinds["score"]
        .per_instance
    )
    with pytest.raises(OclOpsError, match="'renamed' has no kind"):
        by_key(scored.rename_columns({"score": "renamed"}))


def test_a_version_1_store_opens_whole():
    """tests/data/store-v1 is never rewritten: every later release must read it."""
    store = Path(__file__).parent / "data" / "store-v1"
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6, 1) // 8
    found = by_key(store)
    assert sorted(found) == ["jpeg", "png", "raw"]
    for key, sample in found.items():
        assert np.abs(sample["image"].astype(int) - [200, 100, 50]).max() <= 2 * (key == "jpeg")
        assert_same(sample["class_map"], ids)
        assert_same(sample["instance_mask"], np.uint8([ids == 1, ids == 2]))
        assert sample["instance_bbox"].tolist() == [[0, 1, 6, 3], [0, 2, 6, 4]]
    assert (found["raw"]["caption"], found["raw"]["depth"].shape) == ("猫", (1, 4, 6))
    [batch] = ocl_ops.Stream(store, batch_size=3)
    assert batch["instance_category"].tolist() == [[1, 2]] * 3


@on_ray
def test_an_arrow_store_holds_the_same(store, tmp_path):
    ocl_ops.write(ocl_ops.read(store), tmp_path, format="arrow")
    assert_same(by_key(tmp_path), by_key(store))
    assert_same(by_key(ocl_ops.read(tmp_path)), by_key(store))


@pytest.fixture(params=FORMATS)
def tiny(request, tmp_path):
    """A store of one small file, and that file."""
    rng = np.random.default_rng(0)
    image = rng.integers(0, 255, (4, 6, 3), np.uint8)
    rows = samples(3, lambda n: {"image": image + n, "image.note": "x" * n})
    store = write_store(rows, tmp_path, format=request.param)
    return store, tmp_path / store.parts[0].name


def test_columns_and_members_come_as_asked(tiny):
    store, file = tiny
    table = store.read_row_group(file.name, 0, ["image.width", "image.note", "image.height"])
    assert table.column_names == ["image", "image.note"]
    assert table.to_pylist()[2] == {"image": {"height": 4, "width": 6}, "image.note": "xx"}
    with pytest.raises(OclOpsError, match=r"no column 'image\.depth'"):
        store.read_row_group(file.name, 0, ["image.depth"])


@pytest.mark.slow
def test_no_altered_byte_gives_other_rows(tiny, monkeypatch):
    monkeypatch.setattr("ocl_ops.io.folder._READ_PAUSES", ())
    store, file = tiny
    good, expected = file.read_bytes(), store.read_row_group(file.name, 0).to_pylist()
    outcomes = []
    for at in range(len(good)):
        file.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        _reader.cache_clear()
        try:
            outcomes.append(store.read_row_group(file.name, 0).to_pylist())
        except OclOpsError as error:
            outcomes.append(file.name in str(error))
    assert [each for each in outcomes if each not in (True, expected)] == []
    assert outcomes.count(True) > len(good) / 2


def test_a_missing_cut_or_altered_file_is_found_and_named(tiny, monkeypatch):
    monkeypatch.setattr("ocl_ops.io.folder._READ_PAUSES", ())
    store, file = tiny
    good = file.read_bytes()
    assert verify(store) == []
    for fault, data in (("altered", good[::-1]), ("cut", good[:-1]), ("missing", None)):
        file.write_bytes(data) if data else file.unlink()
        [line] = verify(file.parent)
        assert line.startswith(f"{file} is {fault}")
        with pytest.raises(OclOpsError, match=file.name):
            list(ocl_ops.Stream(file.parent, batch_size=2))


CUT_WHILE_STREAMING = """
import os, sys, ocl_ops
store = ocl_ops.open(sys.argv[1])
held = next(store.tables())
os.truncate(store.folder.join(store.parts[0].name), 0)
print(len(held["image"].to_pylist()))
try:
    list(store)
except ocl_ops.OclOpsError as error:
    print(error)
"""


def test_an_arrow_part_that_is_cut_while_in_use_is_an_error_and_no_crash(tmp_path):
    rows = samples(4, lambda n: {"image": np.full((64, 64, 3), n, np.uint8)})
    store = write_store(rows, tmp_path, format="arrow")
    command = [sys.executable, "-c", CUT_WHILE_STREAMING, tmp_path]
    count, error = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert (count, store.parts[0].name in error) == ("4", True)


def test_small_columns_of_an_arrow_part_do_not_hold_its_images(tmp_path):
    rows = samples(4, lambda n: {"image": np.full((256, 256, 3), n, np.uint8)})
    table = write_store(rows, tmp_path, format="arrow").read_columns(["__key__", "image.height"])
    buffers = [buffer for column in table.columns for buffer in column.chunk(0).buffers() if buffer]
    assert max((buffer.parent or buffer).size for buffer in buffers) < 1000
