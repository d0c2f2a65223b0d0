import io
import zlib

import numpy as np
import pytest
from helpers import exif, file_bytes, photo
from PIL import Image, ImageOps

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import BadSample

PIXELS = photo(40, 56)
JPEG = file_bytes(PIXELS, "JPEG")


def pillow(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def as_mode(mode, format, **options):
    return file_bytes(Image.fromarray(PIXELS).convert(mode), format, **options)


FILES = {
    "jpeg": JPEG,
    "grey": as_mode("L", "JPEG"),
    "cmyk": as_mode("CMYK", "JPEG"),
    "progressive": as_mode("RGB", "JPEG", progressive=True),
    "bytes after the end": JPEG + b"trailer" * 9,
    "stray bytes between segments": JPEG.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1),
    "png": as_mode("RGB", "PNG"),
    "alpha": as_mode("RGBA", "PNG"),
    "png with a transparent colour": as_mode("RGB", "PNG", transparency=(*PIXELS[0, 0].tolist(),)),
    "png with bytes after the end": as_mode("RGB", "PNG") + b"trailer" * 9,
    "png without its end": as_mode("RGB", "PNG")[:-12],
    "animated png": as_mode(
        "RGB", "PNG", save_all=True, append_images=[Image.new("RGB", (56, 40))]
    ),
    "palette": as_mode("P", "PNG"),
    **{f"exif {turn}": as_mode("RGB", "JPEG", exif=exif(turn)) for turn in range(10)},
    **{f"{f} exif": as_mode("RGB", f, exif=exif(6)) for f in ("PNG", "WEBP", "TIFF")},
}


@pytest.mark.parametrize("name", FILES)
def test_decodes_as_pillow_does_and_keeps_the_bytes(name):
    image, expected = EncodedImage.from_file(FILES[name]), pillow(FILES[name])
    assert image.shape == expected.shape
    assert image.data == FILES[name]
    assert np.abs(np.asarray(image) - expected.astype(int)).mean() <= 0.5 * (image.codec == "jpeg")


def test_a_png_that_ffmpeg_cannot_convert_still_decodes():
    plain = file_bytes(PIXELS[:1, :1], "PNG", transparency=(0, 0, 0))
    header = plain[12:28] + b"\x01"  # Interlaced, which leaves one pixel's data as it is.
    data = plain[:12] + header + zlib.crc32(header).to_bytes(4) + plain[33:]
    np.testing.assert_array_equal(EncodedImage.from_file(data).decode(), PIXELS[:1, :1])


def test_sixteen_bits_are_scaled():
    grey = np.array([[0, 256, 32768, 65535]], np.uint16)
    decoded = EncodedImage.from_file(file_bytes(grey, "PNG")).decode()
    assert decoded[0].tolist() == [[level] * 3 for level in (0, 1, 128, 255)]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>404</html>",
        JPEG[:100],
        JPEG[:-200],
        JPEG[:-300] + JPEG[-2:],
        FILES["png"][:-500],
        FILES["cmyk"][:-600] + JPEG[-2:],
    ],
    ids=[
        "empty",
        "text",
        "header only",
        "cut off",
        "middle missing",
        "png cut off",
        "cmyk cut off",
    ],
)
def test_damaged_files_are_refused(data):
    with pytest.raises(BadSample, match="corrupt image"):
        EncodedImage.from_file(data)


def test_real_awkward_images(shared):
    paths = sorted((shared / "awkward_images").iterdir())
    assert len(paths) > 10
    for path in paths:
        data = path.read_bytes()
        assert (
            np.abs(EncodedImage.from_file(data).decode() - pillow(data).astype(int)).mean() < 1
        ), path
