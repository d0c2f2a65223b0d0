"""What the readers share: text, the names of splits, and box formats."""

from collections import Counter

import numpy as np
import pytest
from helpers import write_files

from ocl_ops import Folder, Report
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.ops.boxes import convert_boxes
from ocl_ops.sources.boxes import FORMATS, BoxFormat, closest_format, repair_boxes
from ocl_ops.sources.labels import find_classes
from ocl_ops.sources.splits import choose_split, in_split, keys_in_split
from ocl_ops.sources.text import read_lines

BOXES = np.float32([[60, 30, 90, 45], [40, 25, 75, 48], [70, 5, 99, 20]] * 3)
SIZE = 50, 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_list_reads_alike_in_any_unicode_encoding(tmp_path, encoding):
    write_files(tmp_path, {"a.txt": "cafe\u0301 \r\n\r\n007\n猫".encode(encoding)})
    assert read_lines(Folder.at(tmp_path), "a.txt") == ["caf\u00e9", "007", "猫"]


def test_another_encoding_is_named_with_its_line(tmp_path):
    write_files(tmp_path, {"a.txt": "cat\ncafé".encode("cp1252")})
    with pytest.raises(SourceError, match=r"a\.txt: .* line 2 has the byte 0xe9; save it as UTF-8"):
        read_lines(Folder.at(tmp_path), "a.txt")


@pytest.mark.parametrize(
    ("split", "right", "wrong"),
    [
        ("val", ["val"], ["valid", "val2017", "trainval"]),
        ("val", ["Val2017"], ["trainval", "train2017", "valley"]),
        ("val", ["validation"], ["training", "train_val", "interval"]),
        ("validation", ["valid"], ["train"]),
        ("train", ["a-train.tfrecord-0", "a-train.tfrecord-1"], ["a-train_extra.tfrecord-0"]),
        ("train", ["train/0.tar"], ["train/a-test.tar", "val/0.tar"]),
        ("test", ["test2017"], ["train2017"]),
        ("train", ["my_test_data-train.tfrecord"], ["my_test_data-test.tfrecord", "train-val.tar"]),
        ("fold1", ["fold1_0.tar"], ["fold10_0.tar"]),
        ("night", ["b/night_0.tar"], ["b/nightly.tar"]),
    ],
)
def test_a_split_is_the_plainest_match(split, right, wrong):
    assert in_split(split, wrong + right, "here") == right


def test_a_split_is_never_guessed():
    with pytest.raises(SourceError, match=r"here has no split 'train'. Choose from trainval, test"):
        choose_split("train", ["trainval", "test"], "here")
    with pytest.raises(SourceError, match="several splits like 'val'"):
        choose_split("val", ["val2014", "val2017"], "here")
    with pytest.raises(SourceError, match="no sub-folder"):
        keys_in_split(["train_station/a", "beach/a"], "train", "here")


def checked(written, stated=None):
    repairs = Counter()
    boxes, _ = repair_boxes(written, SIZE, repairs, BoxFormat.of(stated, "xyxy", "my-data"))
    report = Report.from_json(Report(1, repairs).to_json(unchecked=True))
    report.check(None)
    return boxes, +report.repairs


@pytest.mark.parametrize("name", FORMATS[1:])
def test_a_format_that_most_boxes_misfit_is_an_error_until_it_is_stated(name):
    written = convert_boxes(BOXES, "xyxy", name, SIZE)
    with pytest.raises(SourceError, match=r"9 of 9 boxes in my-data .* as xyxy.*box_format="):
        checked(written)
    np.testing.assert_allclose(checked(written, name)[0], BOXES, atol=1e-4)
    assert closest_format(written, BOXES, [SIZE] * 9, "xyxy") == name


def test_slips_and_slight_overshoots_are_only_repaired():
    swapped = BOXES[:, [2, 3, 0, 1]]
    assert checked(np.concatenate([BOXES, swapped]))[1].total() == 9
    assert checked(swapped[:3])[1].total() == 3
    assert checked(np.float32([[-1, 0, 101.6, 50]] * 20))[1].total() == 20
    with pytest.raises(SettingError, match="box_format must be one of"):
        checked(BOXES, "corners")


def test_a_splits_only_folder_of_images_is_no_class():
    keys = ["train/cat/images/a", "train/dog/images/b", "test/images/c"]
    classes = find_classes(keys, "auto")
    assert (classes.names, list(classes.found)) == (["cat", "dog"], keys[:2])
