"""Every reader of image files refuses what RGB would destroy, and keeps it with native pixels."""

import numpy as np
import pytest
from helpers import assert_same, by_key, file_bytes, photo, read_all, write_files, write_store
from PIL import Image
from test_coco import image, save, thing
from test_tfrecord import detection, write
from test_voc import xml
from test_webdataset import npy, write_tar

from ocl_ops.errors import OclOpsError
from ocl_ops.sources.coco.reader import CocoReader
from ocl_ops.sources.tfrecord.reader import TfrecordReader
from ocl_ops.sources.torch_dataset import TorchReader
from ocl_ops.sources.video.reader import VideoReader
from ocl_ops.sources.voc.reader import VocReader
from ocl_ops.sources.webdataset.reader import WebDatasetReader

SCAN = photo(20, 30)[..., :1].astype(np.uint16) * 15
PNG = file_bytes(SCAN[..., 0], "PNG")


def voc(root, **options):
    return VocReader(write_files(root, {"a.png": PNG, "a.xml": xml().encode()}), **options)


def coco(root, **options):
    write_files(root, {"a.png": PNG})
    return CocoReader(save(root / "x.json", [thing()], [image(1, "a.png")]), **options)


def records(root, **options):
    return TfrecordReader(write(root / "a.record", [detection([], image=PNG)]), **options)


def tar(root, **options):
    return WebDatasetReader(write_tar(root / "a.tar", [("a.png", PNG)]), **options)


def frames(root, **options):
    return VideoReader(write_files(root, {"a/0.png": PNG}), **options)


def items(root, **options):
    return TorchReader([PNG, Image.fromarray(SCAN[..., 0])], **options)


@pytest.mark.parametrize("make", [voc, coco, records, tar, frames, items])
def test_twelve_bits_are_refused_as_rgb_and_kept_as_they_are(tmp_path, make):
    with pytest.raises(OclOpsError, match='pixels="native"'):
        by_key(make(tmp_path / "in"))
    store = write_store(make(tmp_path / "in", pixels="native"), tmp_path / "store")
    for sample in by_key(store).values():
        assert_same(sample["image"], SCAN[None] if make is frames else SCAN)


def test_native_arrays_keep_their_bands(tmp_path):
    bands = np.random.default_rng(0).normal(size=(20, 30, 8)).astype(np.float32)
    path = write_tar(tmp_path / "a.tar", [("a.image.npy", npy(bands))])
    for reader in (WebDatasetReader(path, pixels="native"), TorchReader([bands], pixels="native")):
        [sample] = read_all(reader)[0].values()
        assert_same(sample["image"], bands)
