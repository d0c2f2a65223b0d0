import io
import zlib
from collections import Counter

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import exif, file_bytes, photo
from PIL import Image, ImageOps

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import BadSample

PIXELS = photo(40, 56)
JPEG = file_bytes(PIXELS, "JPEG")


def pillow(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def on_white(data):
    picture = Image.open(io.BytesIO(data)).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture), int)[
        ..., :3
    ]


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
    "png with an unused transparent colour": as_mode("RGB", "PNG", transparency=(255, 0, 254)),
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
        FILES["stray bytes between segments"][:-300] + JPEG[-2:],
        JPEG.replace(b"JFIF\0\1", b"JFIF\0\2")[:-300] + JPEG[-2:],
        FILES["progressive"].replace(b"\xff\xdb", b"\0\0\xff\xdb").rpartition(b"\xff\xc4")[0]
        + JPEG[-2:],
    ],
    ids=[
        "empty",
        "text",
        "header only",
        "cut off",
        "middle missing",
        "png cut off",
        "cmyk cut off",
        "stray bytes and cut off",
        "unknown revision and cut off",
        "stray bytes and a scan missing",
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
        repairs, expected = Counter(), pillow(data)
        image = EncodedImage.from_file(data, repairs)
        if repairs["transparent image, put on white"]:
            assert np.abs(image.decode() - on_white(data)).mean() < 1, path
        else:
            assert np.abs(image.decode() - expected.astype(int)).mean() < 1, (path, repairs)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def noise(top, *bands, dtype=np.uint16, low=0):
    return np.random.default_rng(0).uniform(low, top, (40, 56, *bands)).astype(dtype)


def deep_files(values):
    header = b"P%d 56 40 65535\n" % (6 if values.ndim == 3 else 5)
    return [
        imagecodecs.png_encode(values),
        tiff(values),
        tiff(values, byteorder=">", compression="lzw", predictor=True, tile=(16, 16)),
        imagecodecs.jpeg2k_encode(values, reversible=True),
        header + values.astype(">u2").tobytes(),
    ]


def assert_refused_but_kept_native(data, values, cause):
    with pytest.raises(BadSample, match=cause) as caught:
        EncodedImage.from_file(data)
    assert 'pixels="native"' in caught.value.detail
    image, values = EncodedImage.from_file(data, pixels="native"), np.atleast_3d(values)
    assert (image.data, image.shape, image.dtype) == (data, values.shape, values.dtype)
    np.testing.assert_array_equal(image.decode(), values, strict=True)


@pytest.mark.parametrize("bands", [(), (3,)])
@pytest.mark.parametrize("span", [(0, 2), (0, 2**8), (0, 2**10), (0, 2**12), (0, 2**14), "hot"])
def test_few_of_sixteen_bits_are_not_turned_black(span, bands):
    low, top = (29_000, 31_000) if span == "hot" else span
    values = noise(top, *bands, low=low)
    values[0, 0] = 65535 if span == "hot" else 0
    for data in deep_files(values):
        assert_refused_but_kept_native(data, values, "uses few of its bits")


@pytest.mark.parametrize("values", [noise(2**16), noise(2**16, 3), noise(40) * 257])
def test_all_of_sixteen_bits_convert_and_are_counted(values):
    for data in deep_files(values):
        repairs = Counter()
        decoded = EncodedImage.from_file(data, repairs).decode()
        assert (decoded == np.atleast_3d(values >> 8)).all()
        assert repairs == {"16-bit image, reduced to 8 bits": 1}


def test_a_twelve_bit_jpeg_is_named_for_what_it_is():
    data = imagecodecs.jpeg_encode(noise(2**12), bitspersample=12, lossless=True)
    assert_refused_but_kept_native(data, noise(2**12), "uses few of its bits")


GREY = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (noise(3000, low=-1000, dtype=np.int16), {}, "int16"),
        (noise(100, low=-100, dtype=np.int8), {}, "int8"),
        (noise(10**6, dtype=np.uint32), {}, "uint32"),
        (noise(1, dtype=np.float32), {}, "float32"),
        (noise(1, 3, dtype=np.float64), {"photometric": "rgb"}, "float64"),
        (noise(256, 8, dtype=np.uint8), GREY, "8 bands"),
        (noise(256, 2, dtype=np.uint8), GREY, "2 bands"),
        (noise(256, 4, dtype=np.uint8), {"photometric": "rgb", "extrasamples": [0]}, "4 bands"),
        (noise(256, 4, dtype=np.uint8), {"photometric": "rgb"}, "called alpha"),
    ],
)
def test_tiffs_that_rgb_cannot_hold(values, options, cause):
    assert_refused_but_kept_native(tiff(values, **options), values, cause)


@pytest.mark.parametrize(("planar", "cause"), [(None, "several pages"), ("separate", "5 bands")])
def test_pages_and_planes_become_bands(planar, cause):
    values = noise(256, 5, dtype=np.uint8)
    data = tiff(np.moveaxis(values, 2, 0), photometric="minisblack", planarconfig=planar)
    assert_refused_but_kept_native(data, values, cause)


def test_ordinary_tiffs_need_no_option():
    with_overview = io.BytesIO()
    with tifffile.TiffWriter(with_overview) as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::2, ::2], subfiletype=1)
    modes = [as_mode(mode, "TIFF") for mode in ("1", "L", "P", "RGB", "RGBA")]
    packed = [as_mode("1", "TIFF", compression="group4"), tiff(PIXELS, compression="jpeg")]
    inverted = tiff(PIXELS[..., 0], photometric="miniswhite")
    for data in (*modes, *packed, inverted, with_overview.getvalue()):
        repairs = Counter()
        np.testing.assert_array_equal(EncodedImage.from_file(data, repairs).decode(), pillow(data))
        assert not repairs


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", f) for f in ("PNG", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")] + [("LA", "PNG")],
)
@pytest.mark.parametrize(("ink", "canvas"), [(0, "white"), (255, "black")])
def test_ink_on_a_transparent_canvas_stays_visible(mode, format, ink, canvas):
    drawing = np.full((40, 56, 4), ink, np.uint8)
    drawing[..., 3] = 0
    drawing[8:24, 8:40, 3] = 255
    repairs = Counter()
    data = file_bytes(Image.fromarray(drawing).convert(mode), format)
    decoded = EncodedImage.from_file(data, repairs).decode()
    assert np.abs(decoded - np.where(drawing[..., 3:], ink, 255 - ink)).mean() < 1
    assert repairs == {f"transparent image, put on {canvas}": 1}


def test_other_changes_are_counted():
    more = {"save_all": True, "append_images": [Image.new("RGB", (56, 40))]}
    veiled = np.dstack([PIXELS, np.full((40, 56), 128, np.uint8)])
    for data, words in [
        *[(as_mode("RGB", format, **more), "animated") for format in ("GIF", "PNG", "WEBP")],
        *[(as_mode("CMYK", format), "CMYK") for format in ("JPEG", "TIFF")],
        (file_bytes(veiled, "PNG"), "alpha"),
    ]:
        repairs = Counter()
        np.testing.assert_array_equal(EncodedImage.from_file(data, repairs).decode(), pillow(data))
        [cause] = repairs
        assert words in cause


def test_native_pixels_keep_grey_and_alpha():
    for data in (FILES["grey"], as_mode("L", "PNG"), as_mode("LA", "PNG"), FILES["alpha"]):
        expected = np.atleast_3d(Image.open(io.BytesIO(data)))
        image = EncodedImage.from_file(data, pixels="native")
        assert image.shape == expected.shape
        np.testing.assert_array_equal(image.decode(), expected, strict=True)


def test_a_store_with_a_transparent_or_dark_file_decodes_as_it_was_written():
    ink = file_bytes(np.dstack([PIXELS, PIXELS[..., 0] // 128 * 255]), "PNG")
    np.testing.assert_array_equal(EncodedImage(ink, "file", 40, 56).decode(), PIXELS)
    dark = EncodedImage(file_bytes(noise(4096), "PNG"), "file", 40, 56).decode()
    assert (dark == noise(4096)[..., None] >> 8).all()


def test_a_white_logo_with_a_coloured_dot_goes_on_black_and_one_with_an_outline_on_white():
    dotted, outlined = np.zeros((2, 40, 56, 4), np.uint8)
    outlined[7:25, 7:41, 3] = 255
    dotted[8:24, 8:40] = outlined[8:24, 8:40] = 255
    dotted[30:33, 30:33] = 255, 0, 0, 255
    for drawing, canvas in ((dotted, 0), (outlined, 255)):
        decoded = EncodedImage.from_file(file_bytes(drawing, "PNG")).decode()
        np.testing.assert_array_equal(decoded, np.where(drawing[..., 3:], drawing[..., :3], canvas))


def test_a_border_without_data_does_not_make_a_fourth_band_alpha():
    values = noise(256, 4, dtype=np.uint8)
    values[: len(values) // 2] = 0
    assert_refused_but_kept_native(tiff(values, photometric="rgb"), values, "called alpha")
