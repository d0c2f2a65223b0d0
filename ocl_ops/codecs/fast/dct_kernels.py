"""Pack a JPEG's coefficients, and turn packed ones into pixels.

The 16 blocks of a tile are the 16 lanes of a vector from start to end, so nothing is transposed
and each lane is shifted by the same amount.
"""

import math
from typing import Any

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.codecs.orientation import Region
from ocl_ops.jit import kernel
from ocl_ops.simd import F32, I8, I16, I32, Memory, Vector, interleave, vectorised

HEADER_BYTES = 20
TILE = 32
SPARE_BYTES = 64  # After the last tile, since vectors read past its end.
_MARGIN = 64  # Beside a plane's rows, since vectors read past their ends.

# The (row, column) of each coefficient, in zigzag order.
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))


def _gains(reduction: int) -> list[float]:
    """The transform's own scales, times what averaging `reduction` pixels leaves of each wave."""
    waves = np.arange(8) / 16
    gains = np.sinc(waves * reduction) / np.sinc(waves) * np.sqrt([1 / 8] + [1 / 4] * 7)
    return [float(gains[row] * gains[column]) for row, column in _ZIGZAG]


# By reduction: the gains, and how many coefficients hold all the waves that it keeps.
_GAINS = np.array([_gains(reduction) for reduction in range(9)])
_NEEDED = np.array([0, 64, 25, 0, 5, 0, 0, 0, 1])


@kernel
def pack_tiles(tiles: Array) -> tuple[Array, Array]:
    """(N,64,16) int16 -> (N+1,) uint32 offsets, and the bytes, with the spare ones."""
    offsets, widths = np.zeros(len(tiles) + 1, np.uint32), np.zeros((len(tiles), 64), np.uint8)
    counts = np.zeros(len(tiles), np.int64)
    for tile in range(len(tiles)):
        bits = count = 0
        for k in range(64):
            width = _width(tiles, 1024 * tile + 16 * k)
            if width > 15:
                raise ValueError("the JPEG's pixels are damaged")
            widths[tile, k], bits, count = width, bits + width, k + 1 if width else count
        counts[tile] = count
        offsets[tile + 1] = offsets[tile] + 1 + (count + 1) // 2 + 32 * ((bits + 15) // 16)
    out = np.zeros(offsets[-1] + SPARE_BYTES, np.uint8)
    for tile in range(len(tiles)):
        start, count, bit = int(offsets[tile]), counts[tile], 0
        out[start] = count
        for k in range(count):
            width = int(widths[tile, k])
            if width:
                out[start + 1 + k // 2] |= width << 4 * (k % 2)
                word = start + 1 + (count + 1) // 2 + 32 * (bit >> 4)
                _pack(out, word, bit & 15, width, tiles, 1024 * tile + 16 * k)
                bit += width
    return offsets, out


@vectorised
def _width(tiles: Memory, at: Vector) -> Vector:
    """The bits that 16 values need in two's complement; none if all are 0."""
    values = tiles.load(at, I16, 16)
    return (values ^ (values << 1)).reduce("or").bit_length()


@vectorised
def _pack(out: Memory, word: Vector, bit: Vector, width: Vector, tiles: Memory, at: Vector) -> None:
    top = tiles.load(at, I16, 16) << (width.filled(16) - width)
    out.store(word, out.load(word, I16, 16) | top.unsigned_shift_right(bit))
    out.store(word + 32, top << (bit ^ 15) << 1)


@kernel
def decode_pixels(data: Array, bands: int, region: Region, reduction: int) -> tuple[Array, int]:
    """(h,w,bands) uint8 for a region in reduced pixels, and their left edge, at or before its own.

    The header's fields must have been checked; all else is checked here. Raises ValueError.
    """
    height, width, components = _uint32(data, 0), _uint32(data, 4), _uint32(data, 8)
    down, across = _uint32(data, 12), _uint32(data, 16)
    chroma_size = -(-height // down), -(-width // across)
    luma_tiles = -(-height // TILE) * -(-width // TILE)
    chroma_tiles = -(-chroma_size[0] // TILE) * -(-chroma_size[1] // TILE)
    index = HEADER_BYTES + 128 * components
    if index + 4 * (luma_tiles + (components - 1) * chroma_tiles + 1) > len(data):
        raise ValueError("it ends within its index")

    top, left, bottom, right = region
    left -= left % across
    area = top, left, bottom, right
    luma, luma_at, stride = _plane(data, 0, index, (height, width), area, reduction)
    rows, columns = bottom - top, right - left
    out = np.empty(rows * columns * bands + 192, np.uint8)
    if components == 1:
        for y in range(rows):
            for x in range(0, columns, 32):
                to, at = bands * (y * columns + x), luma_at + y * stride + x
                _ = _grey_to_rgb(out, to, luma, at) if bands == 3 else _copy(out, to, luma, at)
        return out[:-192].reshape(rows, columns, bands), left

    # libjpeg repeats samples, instead of blending them, for all but these.
    blends = down <= 2 and across <= 2 and (across == 1 or chroma_size[1] > 2)
    if reduction > 1 and down % 2 == 0 and across % 2 == 0:
        reduction, down, across = reduction // 2, down // 2, across // 2
    last_row = (chroma_size[0] - 1) // reduction
    around = (
        max(top // down - (down - 1), 0),
        max(left // across - (across - 1), 0),
        min((bottom - 1) // down + down - 1, last_row) + 1,
        min((right - 1) // across + across - 1, (chroma_size[1] - 1) // reduction) + 1,
    )
    index += 4 * luma_tiles
    blue, first, step = _plane(data, 1, index, chroma_size, around, reduction)
    red, _, _ = _plane(data, 2, index + 4 * chroma_tiles, chroma_size, around, reduction)
    first += left // across - around[1] - around[0] * step
    blue_row, red_row = np.empty(columns + 32, np.uint8), np.empty(columns + 32, np.uint8)
    for y in range(top, bottom):
        to, at = 3 * (y - top) * columns, luma_at + (y - top) * stride
        near = first + y // down * step
        far = first + min(max(y // 2 + 2 * (y % 2) - 1, 0), last_row) * step if down == 2 else near
        if not blends:
            for x in range(columns):
                blue_row[x], red_row[x] = blue[near + x // across], red[near + x // across]
            for x in range(0, columns, 32):
                _to_rgb(out, to + 3 * x, luma, at + x, blue_row, red_row, x, x, 0)
        elif across == 1:
            for x in range(0, columns, 32):
                _to_rgb(out, to + 3 * x, luma, at + x, blue, red, near + x, far + x, 1 + y % 2)
        else:
            even, odd = (8, 7) if down == 2 else (4, 8)
            for x in range(0, (columns + 1) // 2, 32):
                _widen_to_rgb(
                    out, to + 6 * x, luma, at + 2 * x, blue, red, near + x, far + x, even, odd
                )
    return out[:-192].reshape(rows, columns, bands), left


@kernel
def _uint32(data: Array, at: int) -> int:
    return int(_load_int32(data, at) & 0xFFFFFFFF)


@vectorised
def _load_int32(data: Memory, at: Vector) -> Vector:
    return data.load(at, I32)


@kernel
def _plane(
    data: Array, component: int, index: int, size: tuple[int, int], area: Region, reduction: int
) -> tuple[Array, int, int]:
    """Decode the tiles that an area meets. Returns samples, the area's place, and their stride."""
    side, (top, left, bottom, right) = TILE // reduction, area
    first_row, first_column = top // side, left // side
    rows, columns = -(-bottom // side) - first_row, -(-right // side) - first_column
    stride = columns * side + _MARGIN
    plane = np.empty(rows * side * stride + 2 * _MARGIN, np.uint8)
    steps, scales, widths = np.empty(64, np.float32), _aligned(64), np.empty(64, np.uint8)
    coefficients, halfway = _aligned(512).view(np.int16), _aligned(1024)
    for k in range(64):
        step = _uint32(data, HEADER_BYTES + 128 * component + 2 * k) & 0xFFFF
        steps[k] = step * _GAINS[reduction, k]
    for row in range(rows):
        entry = index + 4 * ((first_row + row) * -(-size[1] // TILE) + first_column)
        for column in range(columns):
            start, stop = _uint32(data, entry + 4 * column), _uint32(data, entry + 4 * column + 4)
            if not start < stop <= len(data) - SPARE_BYTES:
                raise ValueError("its index is damaged")
            count, bit = np.int64(data[np.uint64(start)]), 0
            words = start + 1 + (count + 1) // 2
            bits = _read_widths(widths, scales, data, start + 1, count, steps)
            if count > 64 or words + (bits + 15) // 16 * 32 != stop:
                raise ValueError("a tile is damaged")
            for k in range(min(count, _NEEDED[reduction])):
                width = np.int64(widths[np.uint64(k)])
                _unpack(coefficients, 16 * k, data, words + 32 * (bit >> 4), bit, -width & 15)
                bit += int(width)
            to = _MARGIN + row * side * stride + column * side
            if reduction == 1:
                _columns_8(halfway, coefficients, scales)
                for y in range(8):
                    _row_8(plane, to, stride, halfway, y)
            elif reduction == 2:
                _columns_4(halfway, coefficients, scales)
                for y in range(4):
                    _row_4(plane, to, stride, halfway, y)
            elif reduction == 4:
                _columns_2(halfway, coefficients, scales)
                for y in range(2):
                    _row_2(plane, to, stride, halfway, y)
            else:
                _columns_1(halfway, coefficients, scales)
                _row_1(plane, to, stride, halfway, 0)
    end = min(-(-size[1] // reduction) - first_column * side, columns * side)
    for start in range(_MARGIN, _MARGIN + rows * side * stride, stride):  # Repeat the edges.
        plane[start - 1], plane[start + end] = plane[start], plane[start + end - 1]
    return plane, _MARGIN + top % side * stride + left % side, stride


@kernel
def _aligned(count: int) -> Array:
    """float32 zeros, none of whose vectors straddles two lines of the processor's cache."""
    spare = np.zeros(count + 16, np.float32)
    first = -np.int64(spare.ctypes.data) // 4 % 16
    return spare[first : first + count]


@vectorised
def _read_widths(
    widths: Memory, scales: Memory, data: Memory, at: Vector, count: Vector, steps: Memory
) -> Vector:
    """Returns their sum. A width of 0 gets a scale of 0, so its coefficient may hold anything."""
    pairs = data.load(at, I8, 32)
    every = interleave(pairs & 15, pairs.unsigned_shift_right(4))
    own = every & (every.lane_numbers() - count) >> 7
    widths.store(0, own)
    scales.store(0, steps.load(0, F32, 64) * own.clip(0, 1))
    return own.to(I16, signed=False).reduce("add")


@vectorised
def _unpack(
    out: Memory, to: Vector, data: Memory, word: Vector, bit: Vector, spare: Vector
) -> None:
    first, second = data.load(word, I16, 16), data.load(word + 32, I16, 16)
    out.store(to, first.funnel_shift_left(second, bit) >> spare)


def _inverse_dct(waves: list[Vector]) -> list[Vector]:
    """Sample n of N is the sum of waves[k] cos((2n + 1) k pi / 2N). Even waves are symmetric."""
    count = len(waves)
    if count == 1:
        return waves
    starts, ends = [], []
    for n, even in enumerate(_inverse_dct(waves[::2])):
        cosines = [math.cos((2 * n + 1) * k * math.pi / (2 * count)) for k in range(count)]
        odd = waves[1]
        for k in range(3, count, 2):
            odd = odd + waves[k] * (cosines[k] / cosines[1])
        starts.append(even + odd * cosines[1])
        ends.append(even + odd * -cosines[1])
    return starts + ends[::-1]


def _passes(side: int) -> tuple[Any, Any]:
    """The two halves of the inverse DCT, for blocks that are decoded to this side."""

    def columns(halfway: Memory, coefficients: Memory, scales: Memory) -> None:
        for x in range(side):
            places = [_ZIGZAG.index((y, x)) for y in range(side)]
            waves = [
                coefficients.load(16 * k, I16, 16).to(F32) * scales.load(k, F32) for k in places
            ]
            if x == 0:
                waves[0] = waves[0] + 128.5  # So that truncating rounds.
            for y, values in enumerate(_inverse_dct(waves)):
                halfway.store(16 * (8 * y + x), values)

    def row(plane: Memory, to: Vector, stride: Vector, halfway: Memory, y: Vector) -> None:
        waves = [halfway.load(y * 128 + 16 * x, F32, 16) for x in range(side)]
        samples = [sample.clip(0, 255).to(I32) for sample in _inverse_dct(waves)]
        words = samples[::4]
        for x, sample in enumerate(samples):
            words[x // 4] = words[x // 4] | sample << 8 * (x % 4)
        lines = interleave(*words) if side == 8 else words[0].to({4: I32, 2: I16, 1: I8}[side])
        for block_row, lanes in enumerate(np.arange(len(lines)).reshape(4, -1).tolist()):
            plane.store(to + stride * (y + block_row * side), lines.take(lanes))

    return vectorised(columns), vectorised(row)


_columns_8, _row_8 = _passes(8)
_columns_4, _row_4 = _passes(4)
_columns_2, _row_2 = _passes(2)
_columns_1, _row_1 = _passes(1)


def _rgb(luma: Vector, blue: Vector, red: Vector) -> list[Vector]:
    """JFIF's conversion of int16 levels, with five bits of fraction."""
    luma, blue, red = (luma << 5) + 16, (blue - 128) << 7, (red - 128) << 7
    sums = (
        luma + red.multiply_high(22970),
        luma - blue.multiply_high(5638) - red.multiply_high(11700),
        luma + blue.multiply_high(29032),
    )
    return [(each >> 5).clip(0, 255) for each in sums]


def _levels(plane: Memory, at: Vector) -> Vector:
    return plane.load(at, I8, 32).to(I16, signed=False)


@vectorised
def _to_rgb(
    out: Memory,
    to: Vector,
    luma: Memory,
    at: Vector,
    blue: Memory,
    red: Memory,
    near: Vector,
    far: Vector,
    bias: Vector,
) -> None:
    """32 pixels, whose chroma is three parts of the near row to one of the far row."""
    chroma = [(_levels(plane, near) * 3 + _levels(plane, far) + bias) >> 2 for plane in (blue, red)]
    out.store(to, interleave(*(band.to(I8) for band in _rgb(_levels(luma, at), *chroma))))


@vectorised
def _widen_to_rgb(
    out: Memory,
    to: Vector,
    luma: Memory,
    at: Vector,
    blue: Memory,
    red: Memory,
    near: Vector,
    far: Vector,
    even_bias: Vector,
    odd_bias: Vector,
) -> None:
    """64 pixels, as `_to_rgb` makes them, from chroma that is blended across in the same way."""
    even, odd = [], []
    for plane in (blue, red):
        before, own, after = (
            _levels(plane, near + x) * 3 + _levels(plane, far + x) for x in (-1, 0, 1)
        )
        even.append((own * 3 + before + even_bias) >> 4)
        odd.append((own * 3 + after + odd_bias) >> 4)
    pairs = luma.load(at, I16, 32)
    bands = zip(_rgb(pairs & 255, *even), _rgb(pairs.unsigned_shift_right(8), *odd), strict=True)
    out.store(to, interleave(*((first | second << 8).view(I8) for first, second in bands)))


@vectorised
def _grey_to_rgb(out: Memory, to: Vector, luma: Memory, at: Vector) -> None:
    out.store(to, interleave(*[luma.load(at, I8, 32)] * 3))


@vectorised
def _copy(out: Memory, to: Vector, luma: Memory, at: Vector) -> None:
    out.store(to, luma.load(at, I8, 32))
