"""Sources and stores on an S3 server that the tests start on loopback."""

import os
import tarfile
import threading
from functools import partial
from urllib.parse import quote

import pytest
import s3_server
from helpers import assert_same, by_key
from PIL import Image
from test_store_resuming import Notes

import ocl_ops
from ocl_ops import OclOpsError
from ocl_ops.cli.commands import preview
from ocl_ops.cli.main import build_parser
from ocl_ops.demo.coco import generate_coco
from ocl_ops.demo.images import generate_images
from ocl_ops.demo.tfrecord import generate_tfrecords
from ocl_ops.demo.video import generate_davis
from ocl_ops.demo.voc import generate_voc
from ocl_ops.engine.laptop import free_port
from ocl_ops.store.parts import FORMATS
from ocl_ops.store.resuming import Resumable
from ocl_ops.store.store import Store
from ocl_ops.store.verify import verify

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def server():
    with s3_server.running() as running:
        yield running


@pytest.fixture
def s3(server, monkeypatch):
    """Only this process has the variables: Ray's workers were started without them."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server


def bytes_fetched(log):
    ranges = (range_[6:].split("-") for method, _, range_ in log if method == "GET")
    return sum(int(last) - int(first) + 1 for first, last in ranges)


@pytest.mark.parametrize("format", FORMATS)
def test_a_store_on_s3_is_never_copied_and_is_read_by_column(s3, store, format):
    place = f"{format}/my store #1 猫"
    ds = ocl_ops.read(store).repartition(1)
    ocl_ops.write(ds.limit(2), f"s3://bucket/{place}", format=format)
    written = ocl_ops.write(ds, f"s3://bucket/{place}/", format=format, overwrite=True)
    assert "COPY" not in {method for method, _, _ in s3.ask("log")}
    [part] = written.parts
    assert s3.keys(place) == ["_manifest.json", part.name]
    assert_same(by_key(written.path), by_key(store))
    assert_same(by_key(ocl_ops.read(written.path)), by_key(store))
    assert sum(len(batch["image"]) for batch in ocl_ops.Stream(written.path, batch_size=8)) == 60
    assert verify(written.path) == []

    written.read_row_group(part.name, 0)
    s3.ask("log")
    whole = written.read_row_group(part.name, 0)
    assert len(s3.ask("log")) == 1
    small = written.read_row_group(part.name, 0, ["__key__", "image.height"])
    assert len(log := s3.ask("log")) <= 2
    assert bytes_fetched(log) < part.bytes / 50
    heights = [{"height": image["height"]} for image in whole["image"].to_pylist()]
    assert small.to_pydict() == {"__key__": whole["__key__"].to_pylist(), "image": heights}

    s3.client().delete_object(Bucket="bucket", Key=f"{place}/{part.name}")
    assert verify(written) == [f"s3://bucket/{place}/{part.name} is missing."]
    with pytest.raises(OclOpsError, match=part.name):
        by_key(written)


def test_settings_in_the_address_reach_workers_and_keys_go_nowhere(s3, store, monkeypatch, capfd):
    for name in s3.variables:
        monkeypatch.delenv(name)
    keys = f"{s3_server.KEY_ID}:{quote(s3_server.SECRET, safe='')}@"
    query = f"?region=us-east-1&scheme=http&endpoint_override={s3.endpoint[7:]}"
    written = ocl_ops.write(ocl_ops.read(store), f"s3://{keys}bucket/inline{query}")
    assert written.path == f"s3://bucket/inline{query}"
    assert len(by_key(f"s3://{keys}bucket/inline{query}")) == 60
    shown = [
        repr(written),
        repr(written.folder),
        written.manifest.encode().decode(),
        *capfd.readouterr(),
    ]
    for address, words in (
        (f"s3://{keys}bucket/inline{query}", "already holds a store"),
        (f"s3://{keys}no-such-bucket/x{query}", "no-such-bucket.*not found"),
        (f"s3://{keys}bucket/x{query}&typo=1", "Cannot open s3://bucket/x"),
        (f"s3://{keys}bucket/x{query.rpartition(':')[0]}:{free_port()}", "Cannot reach"),
    ):
        with pytest.raises(OclOpsError, match=words) as caught:
            ocl_ops.write(ocl_ops.read(store), address)
        shown.append(str(caught.value))
    assert "dummy" not in "".join(shown)


def test_a_preview_goes_to_its_address(s3, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preview.run(build_parser().parse_args(["preview", str(store), "-o", "s3://bucket/see/a.png"]))
    assert Image.open(s3.client().get_object(Bucket="bucket", Key="see/a.png")["Body"]).width > 100
    assert not os.listdir(tmp_path)


def test_a_write_from_s3_to_s3_resumes_and_notices_a_changed_object(s3, tmp_path):
    notes = Notes(tmp_path, "s3://bucket/notes", "s3://bucket/resumed")
    first = notes.interrupt(notes.dataset())
    with pytest.raises(OclOpsError, match="not been committed"):
        Store.open(notes.out)
    notes.folder.write(f"{(edited := min(first))}.txt", b"edited")
    store = ocl_ops.write(notes.dataset(), notes.out, resume=True)
    assert notes.seen() == set("012345") - first | {edited}
    assert notes.texts() == ["editeda" if str(n) == edited else f"note {n}a" for n in range(6)]
    assert s3.keys("resumed") == ["_manifest.json", *(part.name for part in store.parts)]

    notes.interrupt(notes.dataset("new"), overwrite=True)
    assert Store.open(notes.out).manifest.encode().decode() == store.manifest.encode().decode()
    assert verify(notes.out) == []


def generate_shards(folder, count):
    pictures = generate_images(folder.with_name("pictures"), count).rglob("*.jpg")
    folder.mkdir()
    for index, picture in enumerate(pictures):
        with tarfile.open(folder / f"shard-{index % 2}.tar", "a") as shard:
            shard.add(picture, picture.name)


@pytest.mark.parametrize(
    ("reader", "generate"),
    [
        ("read_voc", generate_voc),
        ("read_coco", generate_coco),
        ("read_images", generate_images),
        ("read_videos", generate_davis),
        ("read_tfrecords", generate_tfrecords),
        ("read_webdataset", generate_shards),
    ],
)
def test_every_reader_gives_the_same_from_s3_and_can_resume(s3, tmp_path, reader, generate):
    generate(source := tmp_path / "source", count=5)
    features = {"train/image": ("float32", (100, 100, 3)), "train/label": "int64"}
    options = {"features": features, "split": "train"} if reader == "read_tfrecords" else {}
    read, address = partial(getattr(ocl_ops, reader), **options), s3.upload(source, reader)
    expected = by_key(read(source))
    assert len(expected) >= 4
    assert_same(by_key(ocl_ops.write(read(address), tmp_path / "store")), expected)
    first, second = (Resumable.of(read(address), "parquet") for _ in range(2))
    assert first.names
    assert (first.names, first.users_code) == (second.names, "")


def test_a_server_that_goes_away_and_comes_back(s3, store, tmp_path):
    def outage(seconds):
        s3.ask("down")
        (timer := threading.Timer(seconds, s3.ask, ["up"])).start()
        return timer

    def wait_for_outage(sample):
        (tmp_path / "working").touch()
        while not (tmp_path / "down").exists():
            threading.Event().wait(0.02)
        return sample

    def interrupt():
        while not (tmp_path / "working").exists():
            threading.Event().wait(0.02)
        timer = outage(2.5)
        (tmp_path / "down").touch()
        timer.join()

    (interrupter := threading.Thread(target=interrupt, daemon=True)).start()
    ds = ocl_ops.apply(ocl_ops.read(s3.upload(store, "uploaded")), wait_for_outage)
    written = ocl_ops.write(ds, "s3://bucket/outage")
    interrupter.join()

    stream = ocl_ops.Stream(written.path, batch_size=4, window_bytes=100_000)
    first, timer = next(batches := iter(stream)), outage(1.5)
    keys = [key for batch in (first, *batches) for key in batch["__key__"]]
    timer.join()
    assert sorted(keys) == sorted(by_key(store))
