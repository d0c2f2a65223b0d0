"""A folder that a link gives a second path is read once."""

import pytest
from helpers import by_key, file_bytes, photo, write_files

from ocl_ops.sources.huggingface import HuggingFaceReader
from ocl_ops.sources.images.reader import ImageReader
from ocl_ops.sources.video.reader import VideoReader
from ocl_ops.sources.voc.reader import VocReader
from ocl_ops.sources.yolo import YoloReader

JPEG = file_bytes(photo(20, 30), "JPEG")


def test_an_alias_is_no_class(tmp_path):
    write_files(tmp_path, {"2023/a.jpg": JPEG, "2024/a.jpg": JPEG})
    for alias in ("latest", "0"):
        (tmp_path / alias).symlink_to("2024")
    reader = ImageReader(tmp_path)
    assert sorted(by_key(reader)) == ["2023/a", "2024/a"]
    assert reader.kinds["label"].class_names == ((0, "2023"), (1, "2024"))
    assert list(by_key(ImageReader(tmp_path, split="latest"))) == ["latest/a"]


def test_an_alias_of_a_folder_of_frames_is_no_video(tmp_path):
    write_files(tmp_path, {"take2/0.jpg": JPEG, "take2/1.jpg": JPEG})
    (tmp_path / "best").symlink_to("take2")
    assert list(by_key(VideoReader(tmp_path))) == ["take2"]


@pytest.mark.parametrize(
    ("reader", "labels"),
    [
        (ImageReader, {}),
        (VocReader, {"train/a.xml": b"<annotation></annotation>"}),
        (YoloReader, {"train/a.txt": b"0 0.5 0.5 0.2 0.2"}),
        (HuggingFaceReader, {"train/metadata.csv": b"file_name,label\na.jpg,cat"}),
    ],
)
def test_a_link_is_a_split_only_when_one_is_asked_for(tmp_path, reader, labels):
    write_files(tmp_path, {"train/a.jpg": JPEG} | labels)
    (tmp_path / "val").symlink_to("train")
    counts = [len(by_key(reader(tmp_path, split=split))) for split in (None, "train", "val")]
    assert counts == [1, 1, 1]
