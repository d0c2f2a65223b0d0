"""The "tiles" form: pixels of any dtype and bands, exactly, in squares that decode alone."""

import struct
from typing import Any

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array, Size
from ocl_ops.codecs.fast.checksums import Payload, with_checksums
from ocl_ops.codecs.orientation import Region
from ocl_ops.jit import kernel
from ocl_ops.simd import I8, Memory, Vector, vectorised

TILE = 128
# Height, width, bands, and bytes to a value.
_HEADER = struct.Struct("<4I")
_ZSTD = pa.Codec("zstd", compression_level=1)


def encode(pixels: Array) -> bytes:
    """From (H,W,C). Three equal bands are kept once."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3 and _is_grey(pixels):
        pixels = pixels[..., :1]
    height, width, bands = pixels.shape
    values = np.ascontiguousarray(pixels).view(np.uint8).reshape(height, width, bands, -1)
    frames = []
    for top in range(0, height, TILE):
        strip = values[top : top + TILE].copy()
        strip[1:] -= values[top : top + len(strip) - 1]
        if strip.shape[2:] == (3, 1):
            for band in (0, 2):
                strip[:, :, band] -= strip[:, :, 1]
        for left in range(0, width, TILE):
            tile = np.moveaxis(strip[:, left : left + TILE], 3, 0)
            frames.append(_ZSTD.compress(tile.tobytes(), asbytes=True))
    offsets = np.cumsum([_HEADER.size + 4 * (len(frames) + 1), *map(len, frames)], dtype="<u4")
    header = _HEADER.pack(height, width, bands, pixels.itemsize)
    return with_checksums(b"".join([header, offsets.tobytes(), *frames]))


def _is_grey(pixels: Array) -> bool:
    parts = pixels[::16, ::16], pixels  # Most images are settled by the first.
    return all((part[..., band] == part[..., 1]).all() for part in parts for band in (0, 2))


def decode(
    payload: Payload, size: Size, dtype: np.dtype[Any], bands: int, region: Region
) -> tuple[Array, tuple[int, int]]:
    """The (h,w,bands) pixels of the tiles that a region meets, and their (top, left)."""
    height, width, kept, itemsize = _HEADER.unpack(payload.fetch(0, _HEADER.size).data)
    is_grey_rgb = (kept, bands, itemsize) == (1, 3, 1)
    if (height, width, itemsize) != (*size, dtype.itemsize) or not (kept == bands or is_grey_rgb):
        raise ValueError("its header is damaged")
    across = -(-width // TILE)
    index = payload.fetch(_HEADER.size, _HEADER.size + 4 * (-(-height // TILE) * across + 1))
    offsets = index.view("<u4")
    top, first, stop = region[0] // TILE * TILE, region[1] // TILE, -(-region[3] // TILE)
    shape = region[2] - top, min(stop * TILE, width) - first * TILE, kept
    pixels = np.empty(shape, dtype)
    lines = pixels.view(np.uint8).reshape(len(pixels), -1)
    for y in range(top, region[2], TILE):
        row, rows = y // TILE * across, min(TILE, height - y)
        # Frames that follow one another decompress as one.
        frames = payload.fetch(int(offsets[row + first]), int(offsets[row + stop]))
        try:
            changes = _ZSTD.decompress(frames.data, rows * lines.shape[1])
        except OSError as error:
            raise ValueError(f"a tile is damaged: {error}") from error
        strip = lines[y - top : y - top + TILE]
        _restore(strip, np.frombuffer(changes, np.uint8), rows, kept, itemsize)
    return _as_rgb(pixels) if is_grey_rgb else pixels, (top, first * TILE)


@kernel
def _restore(strip: Array, changes: Array, rows: int, bands: int, itemsize: int) -> None:
    """Undo the differences in a row of tiles of `rows` rows, of which `strip` takes the first."""
    above = np.empty(TILE * bands * itemsize, np.uint8)
    for left in range(0, strip.shape[1], len(above)):
        length = min(len(above), strip.shape[1] - left)
        count = length // itemsize
        above[:] = 0
        for y in range(len(strip)):
            line, at = strip[y, left : left + length], rows * left + y * count
            if itemsize == 1:
                change = changes[at : at + count]
                for x in range(count):
                    above[x] += change[x]
            else:
                for byte in range(itemsize):
                    change = changes[at + byte * rows * count :]
                    for x in range(count):
                        above[np.uint64(x * itemsize + byte)] += change[x]
            if (bands, itemsize) == (3, 1) and length >= 96:
                for x in range(0, length, 96):  # The last vector overlaps, to stay in the row.
                    _add_green(line, above, min(x, length - 96))
            elif (bands, itemsize) == (3, 1):
                for x in range(length):
                    line[x] = above[x] + (above[x // 3 * 3 + 1] if x % 3 != 1 else 0)
            else:
                for x in range(length):
                    line[x] = above[x]


@vectorised
def _add_green(out: Memory, source: Memory, at: Vector) -> None:
    pixels = source.load(at, I8, 96)
    greens = [96 if lane % 3 == 1 else lane // 3 * 3 + 1 for lane in range(96)]
    out.store(at, pixels + pixels.take(greens, pixels.filled(0)))


@kernel
def _as_rgb(grey: Array) -> Array:
    levels, out = grey.reshape(-1), np.empty(3 * grey.size, np.uint8)
    for x in range(len(levels)):
        out[np.uint64(3 * x)] = out[np.uint64(3 * x + 1)] = out[np.uint64(3 * x + 2)] = levels[x]
    return out.reshape(grey.shape[0], grey.shape[1], 3)
