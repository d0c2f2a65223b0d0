"""A slow decoder of the fast codec's two forms, written from docs/store-format.md alone."""

import zlib

import numpy as np
import pyarrow as pa

BLOCK = 262_144
ZIGZAG = [
    (row, total - row)
    for total in range(15)
    for row in (range(total + 1) if total % 2 else range(total, -1, -1))
    if row < 8 and total - row < 8
]
WAVES = np.cos(np.outer(2 * np.arange(8) + 1, np.arange(8)) * np.pi / 16) / 2
WAVES[:, 0] /= np.sqrt(2)


def ceil(a, b):
    return -(-a // b)


def payload_of(data):
    payload = bytes(data[: len(data) - 4 * ceil(len(data), BLOCK + 4)])
    assert sealed(payload) == data
    return payload


def sealed(payload):
    blocks = (payload[start : start + BLOCK] for start in range(0, len(payload), BLOCK))
    return payload + b"".join(zlib.crc32(block).to_bytes(4, "little") for block in blocks)


def tile_coefficients(tile):
    """(16,8,8), quantised."""
    count, blocks = tile[0], np.zeros((16, 8, 8))
    widths = [tile[1 + k // 2] >> 4 * (k % 2) & 15 for k in range(count)]
    words = np.frombuffer(tile[1 + ceil(count, 2) :], "<u2").reshape(-1, 16)
    for block in range(16):
        bits = "".join(f"{word:016b}" for word in words[:, block])
        for place, width in zip(ZIGZAG, widths, strict=False):
            if width:
                blocks[block][place] = int(bits[:width], 2) - (int(bits[0]) << width)
                bits = bits[width:]
    return blocks


def neighbours(plane, axis):
    """Each sample twice, and beside each the sample on its side."""
    places = np.arange(2 * plane.shape[axis])
    others = (places // 2 + 2 * (places % 2) - 1).clip(0, plane.shape[axis] - 1)
    return plane.take(places // 2, axis), plane.take(others, axis)


def enlarged(plane, down, across):
    if max(down, across) > 2 or (across == 2 and plane.shape[1] <= 2) or down == across == 1:
        return plane.repeat(down, 0).repeat(across, 1)
    for axis in (axis for axis, factor in enumerate((down, across)) if factor == 2):
        near, far = neighbours(plane, axis)
        plane = 3 * near + far
    rows, columns = np.indices(plane.shape)
    if down == across:
        return (plane + 8 - columns % 2) // 16
    return (plane + 1 + (rows if down == 2 else columns) % 2) // 4


def decode_dct(data):
    payload = payload_of(data)
    height, width, components, down, across = np.frombuffer(payload, "<u4", 5).tolist()
    zigzag_steps = np.frombuffer(payload, "<u2", 64 * components, 20).reshape(-1, 64)
    entry, planes = 20 + 128 * components, []
    for component in range(components):
        factors = (down, across) if component else (1, 1)
        size = ceil(height, factors[0]), ceil(width, factors[1])
        steps, plane = np.zeros((8, 8)), np.zeros([32 * ceil(side, 32) for side in size])
        steps[tuple(zip(*ZIGZAG, strict=True))] = zigzag_steps[component]
        for top, left in 32 * np.array(list(np.ndindex(len(plane) // 32, plane.shape[1] // 32))):
            start, stop = np.frombuffer(payload, "<u4", 2, entry)
            blocks = WAVES @ (tile_coefficients(payload[start:stop]) * steps) @ WAVES.T
            tile = blocks.reshape(4, 4, 8, 8).swapaxes(1, 2).reshape(32, 32)
            plane[top : top + 32, left : left + 32], entry = tile, entry + 4
        levels = np.floor(plane[: size[0], : size[1]] + 128.5 + 1e-9).clip(0, 255).astype(int)
        planes.append(enlarged(levels, *factors)[:height, :width])
    if components == 1:
        return planes[0][..., None]
    luma, blue, red = planes[0], planes[1] - 128, planes[2] - 128
    rgb = [luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue]
    return np.floor(np.stack(rgb, axis=2) + 0.5).clip(0, 255).astype(int)


def decode_tiles(data, dtype):
    payload = payload_of(data)
    height, width, bands, itemsize = np.frombuffer(payload, "<u4", 4).tolist()
    image = np.zeros((height, width, bands, itemsize), np.uint8)
    for number, (row, column) in enumerate(np.ndindex(ceil(height, 128), ceil(width, 128))):
        start, stop = np.frombuffer(payload, "<u4", 2, 16 + 4 * number)
        tile = image[128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
        changes = np.frombuffer(pa.decompress(payload[start:stop], tile.size, "zstd"), np.uint8)
        tile[:] = np.moveaxis(changes.reshape(itemsize, *tile.shape[:3]), 0, 3).cumsum(axis=0) % 256
        if (bands, itemsize) == (3, 1):
            tile[:, :, ::2] += tile[:, :, 1:2].copy()
    return image.view(dtype)[..., 0]
