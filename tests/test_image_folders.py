import struct

import cv2
import numpy as np
import pytest
from helpers import assert_same, by_key, exif, file_bytes, photo, write_files, write_store
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets

import ocl_ops
from ocl_ops import augment, read_images
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.engine.execution import Run
from ocl_ops.errors import BadSample, SettingError, SourceError
from ocl_ops.sources.images.flow import read_flow
from ocl_ops.sources.images.reader import ImageReader
from ocl_ops.sources.labels import find_classes
from ocl_ops.store import reading

JPEG = file_bytes(photo(12, 16), "JPEG")


def png(values):
    return file_bytes(np.asarray(values), "PNG")


def flo(flow):
    return struct.pack("<4sii", b"PIEH", *flow.shape[1::-1]) + flow.astype("<f4").tobytes()


def causes(store):
    return {bad["file"].rpartition("/")[2]: bad["cause"] for bad in store.report["set_aside"]}


def test_folders_give_image_folders_labels_in_every_split(tmp_path):
    names = ["train/cat/a.1.JPG", "train/dog/deep/b c.jpeg", "train/emu/c.png", "val/emu/d.jpg"]
    strays = {
        "train/cat/._a.jpg": b"x",
        "train/.DS_Store": b"x",
        "notes.txt": b"x",
        "logo.png": JPEG,
        "val/emu/e.HEIC": b"\0\0\0\x18ftypheic",
    }
    root = write_files(tmp_path / "in", dict.fromkeys(names, JPEG) | strays)
    store = write_store(ImageReader(root), tmp_path / "all")
    reference = datasets.ImageFolder(root / "train")
    assert store.class_names == dict(enumerate(reference.classes))
    labels = {key: sample["label"] for key, sample in by_key(store).items()}
    assert labels == {"train/cat/a.1": 0, "train/dog/deep/b c": 1, "train/emu/c": 2, "val/emu/d": 2}
    assert causes(store) == {"logo.png": "no class", "e.HEIC": "image format that is not read"}
    assert by_key(ImageReader(root, split="val"))["val/emu/d"]["label"] == 2


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        ("auto", ["a", "b"], None),
        ("auto", ["train/a", "val2017/b"], None),
        ("auto", ["photos/a", "photos/b"], None),
        ("auto", ["car/a", "train/b", "bullet_train/c"], [["car"], ["train"], ["bullet_train"]]),
        ("auto", ["Pets/cat/a", "Pets/dog/b"], [["cat"], ["dog"]]),
        ("auto", ["seg_train/seg_train/sea/a", "seg_test/seg_test/ice/b"], [["sea"], ["ice"]]),
        ("auto", ["train/cat/a", "train/dog/b", "test/c", "test/d", "test/e"], [["cat"], ["dog"]]),
        ("auto", ["mask/1", "no_mask/1"], [["mask"], ["no_mask"]]),
        (None, ["cat/a", "dog/b"], None),
        ("folders", ["cat/a"], [["cat"]]),
        (
            ["bike", "bus", "car"],
            ["car/Bike_001", "carsgraz_7", "bus_cargo", "bus-and-car", "tram"],
            [["bike"], ["car"], ["bus"], ["bus", "car"], []],
        ),
        (["car", "racecar"], ["racecars1"], [["racecar"]]),
        (r"bike|bus|car", ["1bus", "car_car"], [["bus"], ["car"]]),
        (r"^(.+)_\d+$", ["x/great_dane_12", "pug_1"], [["great_dane"], ["pug"]]),
    ],
)
def test_where_a_class_comes_from(labels, keys, expected):
    assert (list(find_classes(keys, labels).found.values()) or None) == expected


def test_label_maps_as_people_save_them(tmp_path):
    ids = np.zeros((12, 16), np.uint8)
    ids[2:5], ids[8:] = 3, 255
    palette = Image.fromarray(ids)
    palette.putpalette(np.random.default_rng(0).integers(0, 200, 768, np.uint8).tobytes())
    files = {f"images/{key}.jpg": JPEG for key in ("grey", "palette", "rgb", "none", "small")}
    files |= {
        "images/turned.jpg": file_bytes(photo(12, 16), "JPEG", exif=exif(6)),
        "images/cut.jpg": JPEG[:-90],
        "masks/grey.png": png(ids),
        "masks/turned.png": png(ids),
        "masks/palette.png": file_bytes(palette, "PNG"),
        "masks/rgb.png": png(np.dstack([ids] * 3)),
        "masks/small.png": png(ids[1:]),
        "masks/orphan.png": png(ids),
    }
    store = write_store(ImageReader(write_files(tmp_path / "in", files)), tmp_path / "store")
    samples = by_key(store)
    assert (samples.pop("none")["class_map"] == 255).all()
    assert samples.keys() == {"grey", "palette", "rgb", "turned"}
    assert all((sample["class_map"][..., 0] == ids).all() for sample in samples.values())
    assert causes(store) == {
        "small.png": "mask of another size",
        "orphan.png": "missing image",
        "cut.jpg": "corrupt image",
    }
    assert "(11, 16) but its image is (12, 16)" in str(store.report)


def test_white_on_black_maps_mark_an_object_and_are_not_ignored(tmp_path):
    defect = np.eye(12, 16, dtype=np.uint8)
    files = {
        "a.jpg": JPEG,
        "b.jpg": JPEG,
        "gt/a.png": png(defect * 255),
        "gt/b.png": png(defect * 0),
    }
    root = write_files(tmp_path, files)
    samples = by_key(ImageReader(root, label_maps=root / "gt"))
    assert {key: sample["class_map"].sum() for key, sample in samples.items()} == {"a": 12, "b": 0}


def test_masks_never_pass_for_a_class(tmp_path):
    ids = np.eye(12, 16, dtype=np.uint8)
    root = write_files(tmp_path / "a", {"images/0.jpg": JPEG, "masks/0_mask.png": png(ids)})
    assert by_key(ImageReader(root))["0"]["class_map"].sum() == 12
    with pytest.raises(SourceError, match="'masks' looks like labels for 'images'"):
        ImageReader(write_files(tmp_path / "b", {"images/0.jpg": JPEG, "masks/0.jpg": JPEG}))


def test_flow_is_read_and_turns_with_the_image(tmp_path):
    flow = np.random.default_rng(0).normal(size=(12, 16, 2)).astype(np.float32)
    marked = flow.copy()
    marked[0, 0] = 1e10
    files = {"in/a.jpg": JPEG, "in/last.jpg": JPEG, "flow/a.flo": flo(marked), "flow/a.png": JPEG}
    root = write_files(tmp_path, files)
    store = write_store(ImageReader(root / "in", flow=root / "flow"), tmp_path / "store")
    [batch] = ocl_ops.Stream(store, batch_size=2, augment=augment.RandomFlip(1), shuffle=False)
    a = batch["__key__"].index("a")
    flow[0, 0] = 0
    np.testing.assert_array_equal(batch["flow"][a].permute(1, 2, 0), flow[:, ::-1] * [-1, 1])
    assert batch["flow_valid"].sum(dim=(1, 2))[[a, 1 - a]].tolist() == [12 * 16 - 1, 0]


def test_real_flow_and_pixel_maps(cluster, shared):
    path = shared / "video_flow" / "optflow.flo"
    np.testing.assert_array_equal(read_flow(path.read_bytes())[0], cv2.readOpticalFlow(str(path)))
    raw = cv2.imread(str(path := path.with_name("sparse_flow.png")), cv2.IMREAD_UNCHANGED)
    flow, valid = read_flow(path.read_bytes())
    np.testing.assert_array_equal(flow, (raw[..., [2, 1]] - 32768.0) / 64 * (raw[..., :1] > 0))
    np.testing.assert_array_equal(valid, raw[..., :1] > 0)

    root = shared / "coco_stuff_pixelmaps"
    ds = read_images(root / "val_img", label_maps=root / "val_label")
    samples = by_key(ocl_ops.recipes.get("coco-stuff164k/benchmark").apply(ds))
    assert len(samples) == 8
    for key, sample in samples.items():
        values = np.array(Image.open(root / "val_label" / f"{key}.png"))
        assert (sample["segmentation_mask"].max(axis=0)[..., 0] == values + 1).all()
    found = by_key(ImageReader(root, split="val_img"))
    assert found.keys() == {f"val_img/{key}" for key in samples}
    for key, sample in found.items():
        values = np.array(Image.open(root / f"{key.replace('_img', '_label')}.png"))
        np.testing.assert_array_equal(sample["class_map"][..., 0], values)


@given(st.binary(max_size=30), st.integers(-3, 2**31 - 1), st.integers(-3, 3))
def test_any_flo_file_is_read_or_refused(tail, width, height):
    data = struct.pack("<4sii", b"PIEH", width, height) + tail
    if min(width, height) > 0 and len(tail) == 8 * width * height:
        assert read_flow(data)[0].shape == (height, width, 2)
    else:
        with pytest.raises(BadSample):
            read_flow(data)


def test_sides_from_one_pixel_to_ten_thousand(tmp_path):
    sizes = [(1, 1), (1, 10_000), (10_000, 3), (2, 2)]
    files = {f"{h}x{w}.png": png(photo(h, w)) for h, w in sizes}
    store = write_store(ImageReader(write_files(tmp_path / "in", files)), tmp_path / "store")
    for batch in ocl_ops.Stream(store, max_pixels=20_000):
        for image, (h, w) in zip(batch["image"], batch["image_size"].tolist(), strict=True):
            np.testing.assert_array_equal(image[:, :h, :w].permute(1, 2, 0), photo(h, w))
    [batch] = ocl_ops.Stream(store, batch_size=4, augment=augment.Resize((5, 7)))
    assert batch["image"].shape == (4, 3, 5, 7)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_hundred_megapixels_pass_and_a_bomb_is_refused_by_its_header():
    data = bytearray(JPEG)
    at = data.index(b"\xff\xc0") + 5
    for side in (13_300, 60_000):
        data[at : at + 4] = struct.pack(">HH", side, side)
        with pytest.raises(BadSample, match="too many pixels"):
            EncodedImage.from_file(bytes(data))
    large = file_bytes(Image.new("L", (10_000, 10_000)), "JPEG")
    assert EncodedImage.from_file(large).shape == (10_000, 10_000, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no sub-folder for the split 'test'. Choose from a, b"),
        ({"labels": "zebra"}, "gives no file a class"),
        ({"labels": "("}, "not a regular expression"),
        ({"label_maps": "b"}, "has the name of an image"),
        ({"flow": "nowhere"}, "does not exist"),
    ],
)
def test_a_wrong_option_gets_one_line(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_files(tmp_path, {"a/x.jpg": JPEG, "b/y.png": JPEG}))
    with pytest.raises((SourceError, SettingError), match=message):
        ImageReader(".", **options)


def test_a_few_files_are_read_here_as_ray_would_read_them(cluster, tmp_path, monkeypatch):
    files = {f"{name}/{n}.png": png(photo(9, 9, n)) for name in "ab" for n in range(5)}
    ds = read_images(write_files(tmp_path, files | {"a/cut.jpg": JPEG[:99]}))
    with monkeypatch.context() as patch:
        patch.delattr(Run, "tables")
        here = list(ocl_ops.samples(ds))
        with pytest.raises(SourceError, match="1 of 11"):
            list(ocl_ops.samples(ds, max_bad=0))
    monkeypatch.setattr(reading, "_MOST_BYTES_READ_HERE", 0)
    assert_same(here, list(ocl_ops.samples(ds)))
