import io
from collections import Counter

import numpy as np
import pytest
import tifffile
import torch
from helpers import file_bytes, photo, write_files, write_store
from rendering import render_all
from torchvision.transforms import v2

import ocl_ops
from ocl_ops import augment as A
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import FieldError, SettingError
from ocl_ops.render.normalization import Normalization
from ocl_ops.sources.images.reader import ImageReader

LAYOUTS = [("uint8", 1), ("uint16", 1), ("uint16", 3), ("int16", 4), ("int32", 2), ("float32", 8)]


def scan(dtype, bands, size=(150, 170), seed=0):
    low, high = (-1e3, 1e3) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).uniform(low, high, (*size, bands)).astype(dtype)


def tiff(values):
    file = io.BytesIO()
    layout = {"planarconfig": "contig"} if values.shape[2] > 1 else {}
    tifffile.imwrite(file, values if layout else values[..., 0], photometric="minisblack", **layout)
    return file.getvalue()


def render(values, steps, **options):
    image = EncodedImage.from_pixels(values).with_fast_codec(Counter())
    return np.asarray(render_all([{"image": image}], steps, **options)["image"][0])


@pytest.mark.parametrize(("dtype", "bands"), LAYOUTS)
def test_files_reach_the_batch_exactly(tmp_path, dtype, bands):
    scans = {"a": scan(dtype, bands), "b": scan(dtype, bands, (140, 130), 1)}
    folder = write_files(tmp_path / "in", {f"{key}.tif": tiff(v) for key, v in scans.items()})
    store = write_store(ImageReader(folder, pixels="native"), tmp_path / "store")
    [batch] = ocl_ops.Stream(store, batch_size=2, augment=[A.RandomFlip(1)])
    for key, image in zip(batch["__key__"], batch["image"].numpy(), strict=True):
        np.testing.assert_array_equal(store[key]["image"], scans[key], strict=True)
        padding = [(0, 150 - len(scans[key])), (0, 170 - scans[key].shape[1]), (0, 0)]
        expected = np.moveaxis(np.pad(scans[key][:, ::-1], padding), 2, 0)
        np.testing.assert_array_equal(image, expected, strict=True)


@pytest.mark.parametrize(("dtype", "bands"), LAYOUTS)
def test_crops_and_quarter_turns_copy_values(dtype, bands):
    values = scan(dtype, bands, (300, 300))
    planes = np.moveaxis(values, 2, 0)
    cropped = render(values, [A.CenterCrop(20)])
    np.testing.assert_array_equal(cropped, planes[:, 140:160, 140:160], strict=True)
    turned = render(values, [A.RandomAffine((90, 90), interpolation="bilinear")])
    np.testing.assert_array_equal(turned, np.rot90(planes, -1, axes=(1, 2)), strict=True)


@pytest.mark.parametrize(("dtype", "bands"), LAYOUTS)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("side", [37, 200])
def test_resizing_is_torchvisions(dtype, bands, mode, side):
    values = scan(dtype, bands)
    planes = torch.from_numpy(np.moveaxis(values, 2, 0).astype(float))
    expected = v2.CenterCrop(33)(v2.Resize(side, v2.InterpolationMode(mode))(planes)).numpy()
    if "int" in dtype:
        expected = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    resized = render(values, [A.Resize(side, interpolation=mode), A.CenterCrop(33)])
    assert resized.dtype == dtype
    assert np.abs(resized - expected).max() <= 0.5 * ("int" in dtype) + 1e-6 * np.ptp(expected)


@pytest.mark.parametrize(
    "steps",
    [
        [A.RandomAffine(30, scale=(0.4, 0.5), fill=114)],
        [A.RandomPerspective(p=1), A.RandomFlip(1)],
        [A.Mosaic(96), A.RandomAffine(10)],
        [A.RandomResizedCrop(64), A.MixUp(p=1)],
        [A.CenterCrop(200), A.Resize(90)],
    ],
)
def test_every_step_moves_them_as_it_moves_rgb(steps):
    photos = [photo(150, 170, seed) for seed in range(4)]
    rgb = render_all([{"image": pixels} for pixels in photos], steps)["image"]
    deep = [EncodedImage.from_pixels(p[..., [0, 1, 2, 0]].astype(np.uint16)) for p in photos]
    native = render_all([{"image": image} for image in deep], steps)["image"]
    assert np.abs(native - rgb[:, [0, 1, 2, 0]].astype(int)).max() <= 2


def test_a_missing_value_spoils_only_the_pixels_that_it_touches():
    values = np.ones((100, 100, 1), np.float32)
    values[50, 50] = np.nan
    assert np.isnan(render(values, [A.Resize(50)])).sum() == 4


def test_normalize_takes_their_own_units():
    values, mean, std = scan("uint16", 2), [30_000, 20_000], [9000, 500]
    normalized = render(values, [], normalize=Normalization.of((mean, std)))
    np.testing.assert_allclose(normalized, np.moveaxis((values - mean) / std, 2, 0), atol=1e-4)
    grey = scan("uint8", 1)
    halved = render(grey, [], normalize=Normalization.of((0.5, 0.5)))
    np.testing.assert_allclose(halved[0], grey[..., 0] / 127.5 - 1, atol=1e-6)


def test_what_would_make_nonsense_of_them_is_refused(tmp_path):
    deep = [{"__key__": "a", "image": EncodedImage.from_pixels(scan("uint16", 3))}]
    store = write_store(deep, tmp_path / "deep")
    with pytest.raises(SettingError, match="their own values"):
        ocl_ops.Stream(store, batch_size=1, normalize=ocl_ops.IMAGENET)
    with pytest.raises(SettingError, match="for 2 bands"):
        ocl_ops.Stream(store, batch_size=1, normalize=((900, 800), 70))
    with pytest.raises(SettingError, match="8-bit RGB"):
        ocl_ops.Stream(store, batch_size=1, augment=[A.ColorJitter(0.4)])
    grey = EncodedImage.from_file(file_bytes(photo(9, 9)[..., 0], "PNG"), pixels="native")
    with pytest.raises(FieldError, match="3 bands in some samples and 1 in others"):
        write_store([*deep, {"__key__": "b", "image": grey}], tmp_path / "mixed")


def test_a_function_can_change_them_and_the_fast_codec_keeps_them(cluster, tmp_path):
    values = scan("int16", 5)
    ds = ocl_ops.read_images(write_files(tmp_path / "in", {"a.tif": tiff(values)}), pixels="native")
    ds = ocl_ops.apply(ds, [lambda sample: sample | {"image": sample["image"][..., :2] / 7}])
    store = ocl_ops.write(ds, tmp_path / "store", codec="fast")
    np.testing.assert_array_equal(store["a"]["image"], values[..., :2] / 7, strict=True)
    [small] = ocl_ops.samples(ocl_ops.resize(ocl_ops.read(store), 30))
    assert (small["image"].shape, small["image"].dtype) == ((30, 34, 2), np.float64)
