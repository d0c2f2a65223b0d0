"""Images that stay in their file's bytes until someone needs pixels."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from ocl_ops.arrays import Array, Size
from ocl_ops.codecs.png import decode_channels, has_channels, is_deep_png
from ocl_ops.errors import BadSample
from ocl_ops.limits import MAX_PIXELS, check_pixels

# Pillow warns from 89 megapixels on, which real scans pass. `check_pixels` is the guard here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Pillow would also hand some files to external programs; a dataset has no need of those.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

# libjpeg's words for lost pixels, which Pillow would fill in without a sign.
_JPEG_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")

# EXIF orientation -> whether to transpose, then the steps along rows and columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True, slots=True, eq=False)
class EncodedImage:
    """An (H,W,3) uint8 RGB image. `np.asarray` decodes it.

    Attributes:
        source: The bytes, or a call that fetches them whenever they are needed.
        codec: "jpeg" for an ordinary JPEG file, "file" for any other image file, and "raw" for
            the pixels themselves.
        height, width: The size after `orientation` is applied.
        orientation: The EXIF turn to apply. Whatever the bytes say about it is not consulted.
    """

    source: bytes | memoryview | Callable[[], memoryview]
    codec: str
    height: int
    width: int
    orientation: int = 1

    dtype = np.dtype(np.uint8)
    ndim = 3

    @property
    def data(self) -> bytes | memoryview:
        return self.source() if callable(self.source) else self.source

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def nbytes(self) -> int:
        return len(self.data)

    @classmethod
    def from_pixels(cls, pixels: Array) -> "EncodedImage":
        """Keep (H,W,3) uint8 pixels exactly."""
        return cls(pixels.tobytes(), "raw", pixels.shape[0], pixels.shape[1])

    @classmethod
    def from_file(cls, data: bytes) -> "EncodedImage":
        """Take an image file, upright, having decoded it once to prove that it can be."""
        if size := _plain_jpeg_size(data):
            return cls(data, "jpeg", *size)
        picture = open_picture(data, "corrupt image")
        width, height = picture.size
        try:
            cmyk = picture.mode == "CMYK"
            clean = picture.format in ("JPEG", "MPO") and _is_clean_jpeg(data, cmyk=cmyk)
            codec = "jpeg" if clean and not cmyk else "file"
            if codec == "file":
                height, width, _ = to_rgb(picture).shape
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        except _DECODE_ERRORS as error:
            raise BadSample("corrupt image", str(error)) from error
        if orientation not in _TURNS:
            return cls(data, codec, height, width)
        if _TURNS[orientation][0]:
            height, width = width, height
        return cls(data, codec, height, width, int(orientation))

    def as_labelled(self, size: Size) -> "EncodedImage":
        """Undo the EXIF turn if labels of this size can only have been drawn without it."""
        sideways = self.orientation >= 5 and self.height != self.width
        if sideways and size == (self.width, self.height):
            return replace(self, height=self.width, width=self.height, orientation=1)
        return self

    def decode(self) -> Array:
        """(H,W,3) uint8, contiguous. Raw pixels come back read-only."""
        pixels: Array
        if self.codec == "jpeg":
            pixels = simplejpeg.decode_jpeg(self.data)
        elif self.codec == "raw":
            pixels = np.frombuffer(self.data, np.uint8).reshape(self.shape)
        else:
            pixels = _decode_file(self.data)
        return apply_exif_orientation(pixels, self.orientation)

    def decode_reduced(self, most: int) -> tuple[Array, int]:
        """The pixels, and the side of the square that each stands for: `most` (2, 4, 8) or 1."""
        # A turn would bring the incomplete squares to the top or left.
        whole = self.orientation == 1 or not (self.height % most or self.width % most)
        if most == 1 or self.codec != "jpeg" or not whole or min(self.height, self.width) < 64:
            return self.decode(), 1
        sides = [-(-side // most) for side in (self.height, self.width)]
        height, width = sides[::-1] if self.orientation >= 5 else sides
        pixels = simplejpeg.decode_jpeg(self.data, min_height=height, min_width=width)
        return apply_exif_orientation(pixels, self.orientation), most

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.require(self.decode(), dtype, "W")


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation to (H,W,C) pixels."""
    if orientation == 1:
        return pixels
    transpose, row_step, column_step = _TURNS[orientation]
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def open_picture(data: bytes | memoryview, cause: str, *, load: bool = False) -> Image.Image:
    """Open an image file with Pillow, or raise BadSample with this cause."""
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(picture.height, picture.width)
        if load:
            picture.load()
    except UnidentifiedImageError as error:
        detail = "not an image file" if data else "the file is empty"
        if data[4:8] == b"ftyp":
            cause, detail = "image format that is not read", "convert HEIC files to JPEG"
        raise BadSample(cause, detail) from error
    except Image.DecompressionBombError as error:
        raise BadSample("too many pixels", f"it has more than {MAX_PIXELS:,}") from error
    except _DECODE_ERRORS as error:
        raise BadSample(cause, str(error)) from error
    return picture


def may_name_a_turn(data: bytes) -> bool:
    """Whether a JPEG has any of the headers that can hold an orientation."""
    return b"Exif\0" in data or b"tiff:Orientation" in data


def _decode_file(data: bytes | memoryview) -> Array:
    if has_channels(data) and not is_deep_png(data):
        with suppress(BadSample):  # Pillow, which passed the file, is more forgiving.
            return np.ascontiguousarray(decode_channels(data)[..., :3])
    return to_rgb(open_picture(data, "corrupt image"))


def _plain_jpeg_size(data: bytes) -> Size | None:
    """For a sound JPEG with no turn to apply, which is spared Pillow's slow look at its header."""
    if data[:2] != b"\xff\xd8" or may_name_a_turn(data):
        return None
    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        check_pixels(height, width)
        if colours in ("YCbCr", "Gray") and _is_clean_jpeg(data, cmyk=False):
            return height, width
    return None


def _is_clean_jpeg(data: bytes, *, cmyk: bool) -> bool:
    """False for a harmless oddity that only Pillow accepts; ValueError for damage."""
    try:
        # The smallest grey version still reads every coefficient, in two thirds of the time.
        simplejpeg.decode_jpeg(data, "CMYK" if cmyk else "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        if any(words in str(error).lower() for words in _JPEG_DAMAGE):
            raise
        return False
    return True


def to_rgb(picture: Image.Image) -> Array:
    """(H,W,3) uint8, from any of Pillow's modes."""
    if picture.mode == "F":
        raise ValueError(
            "floating-point pixels have no agreed range; save the image as 8 or 16 bit"
        )
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255.
        grey = (np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    picture.info.pop("transparency", None)
    return np.array(picture.convert("RGB"))
