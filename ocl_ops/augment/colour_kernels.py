"""Changes to (3,h,w) uint8 planes, in place, with torchvision's arithmetic on 8-bit pixels."""

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.jit import kernel

_RED, _GREEN, _BLUE = np.array([0.2989, 0.587, 0.114], np.float32)
_ZERO, _HALF, _ONE, _TWO, _FOUR, _SIX, _WHITE = np.array([0, 0.5, 1, 2, 4, 6, 255], np.float32)
_ROUNDING = np.float32(255.999 / 255)


@kernel
def brightness(factor: float, planes: Array) -> None:
    _scale(planes.reshape(-1), np.float32(factor), _ZERO)


@kernel
def contrast(factor: float, planes: Array) -> None:
    red, green, blue = _flat(planes)
    total = 0
    for i in range(len(red)):
        total += int(_grey(red[i], green[i], blue[i]))
    _scale(planes.reshape(-1), np.float32(factor), np.float32((1 - factor) * total / len(red)))


@kernel
def saturation(factor: float, planes: Array) -> None:
    (red, green, blue), gain = _flat(planes), np.float32(factor)
    for i in range(len(red)):
        r, g, b = np.float32(red[i]), np.float32(green[i]), np.float32(blue[i])
        bias = (_ONE - gain) * _grey(red[i], green[i], blue[i])
        red[i], green[i] = _level(r * gain + bias), _level(g * gain + bias)
        blue[i] = _level(b * gain + bias)


@kernel
def hue(turn: float, planes: Array) -> None:
    hsv(turn, 1.0, 1.0, planes)


@kernel
def hsv(turn: float, saturation_gain: float, value_gain: float, planes: Array) -> None:
    """Add a share of a turn to the hue, and multiply saturation and value, in one pass."""
    red, green, blue = _flat(planes)
    shift, richer, brighter = (
        np.float32(6 * turn),
        np.float32(saturation_gain),
        np.float32(value_gain),
    )
    for i in range(len(red)):
        r, g, b = np.float32(red[i]), np.float32(green[i]), np.float32(blue[i])
        high = max(r, g, b)
        spread = high - min(r, g, b)
        # The hue in sixths of a turn: that of the largest channel, plus the lean to a neighbour.
        lean = g - b if r == high else b - r if g == high else r - g
        sixths = _ZERO if r == high else _TWO if g == high else _FOUR
        sixths += lean / max(spread, _ONE) + shift
        value = min(high * brighter, _WHITE)
        spread = min(spread * richer, high) * (value / max(high, _ONE))
        red[i] = _channel(sixths + np.float32(5), value, spread)
        green[i] = _channel(sixths + np.float32(3), value, spread)
        blue[i] = _channel(sixths + _ONE, value, spread)


@kernel
def solarize(threshold: float, planes: Array) -> None:
    flat, least = planes.reshape(-1), np.int32(np.ceil(threshold))
    for i in range(len(flat)):
        flat[i] = 255 - flat[i] if flat[i] >= least else flat[i]


def posterize(bits: int, planes: Array) -> None:
    planes &= 256 - (1 << 8 - bits)


def autocontrast(planes: Array) -> None:
    for plane in planes:
        low, high = int(plane.min()), int(plane.max())
        if low < high:
            plane -= low
            _scale(plane.reshape(-1), np.float32(255 / (high - low)), _ZERO)


@kernel
def equalize(planes: Array) -> None:
    for flat in _flat(planes):
        counts, highest = np.zeros(256, np.int64), 0
        for level in flat:
            counts[level] += 1
            highest = max(highest, level)
        step, table, below = (len(flat) - counts[highest]) // 255, np.empty(256, np.uint8), 0
        for level in range(256):
            table[level] = min((below + step // 2) // step, 255) if step else level
            below += counts[level]
        for i in range(len(flat)):
            flat[i] = table[flat[i]]


@kernel
def sharpness(factor: float, planes: Array) -> None:
    """Move each inner pixel away from the mean of its neighbourhood, in which it counts 5 of 13."""
    gain = np.float32(factor)
    for c in range(3):
        before = planes[c].copy()
        for y in range(1, len(before) - 1):
            above, line, below, out = before[y - 1], before[y], before[y + 1], planes[c, y]
            for x in range(len(line) - 2):
                total = np.int32(4) * line[x + 1]
                for near in range(3):
                    total += np.int32(above[x + near]) + line[x + near] + below[x + near]
                mean = np.rint(np.float32(total) / np.float32(13))
                out[x + 1] = _level(mean + gain * (np.float32(line[x + 1]) - mean))


@kernel
def blur(kernel_width: int, kernel_height: int, sigma: float, planes: Array) -> None:
    """A Gaussian along both axes, with the borders reflected."""
    _, height, width = planes.shape
    across, down = _gaussian(kernel_width, sigma), _gaussian(kernel_height, sigma)
    margin = len(across) // 2
    line, total = np.empty(width + 2 * margin, np.float32), np.empty(width, np.float32)
    inner = line[margin : margin + width]
    for c in range(3):
        before = planes[c].copy()
        for y in range(height):
            inner[:] = 0
            for tap, weight in enumerate(down):
                source = before[_reflected(y + tap - len(down) // 2, height)]
                for x in range(width):
                    inner[x] += weight * np.float32(source[x])
            for x in range(margin):
                line[x] = inner[_reflected(x - margin, width)]
                line[margin + width + x] = inner[_reflected(width + x, width)]
            total[:] = _HALF
            for tap, weight in enumerate(across):
                shifted = line[tap : tap + width]
                for x in range(width):
                    total[x] += weight * shifted[x]
            out = planes[c, y]
            for x in range(width):
                out[x] = _level(total[x])


@kernel
def _gaussian(size: int, sigma: float) -> Array:
    """The weights within `size`, less those too small to change a level."""
    radius = min(size // 2, int(3.5 * sigma + 0.5))
    weights, total = np.empty(2 * radius + 1, np.float32), 0.0
    for tap in range(len(weights)):
        weights[tap] = np.exp(-0.5 * ((tap - radius) / sigma) ** 2)
        total += weights[tap]
    return weights / np.float32(total)


@kernel
def _reflected(at: int, length: int) -> int:
    return max(min(abs(at), 2 * length - 2 - abs(at)), 0)


@kernel
def _flat(planes: Array) -> tuple[Array, Array, Array]:
    return planes[0].reshape(-1), planes[1].reshape(-1), planes[2].reshape(-1)


@kernel
def _grey(red: int, green: int, blue: int) -> np.float32:
    grey: np.float32 = np.floor(red * _RED + green * _GREEN + blue * _BLUE)
    return grey


@kernel
def _level(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value, _ZERO), _WHITE)))


@kernel
def _scale(flat: Array, gain: np.float32, bias: np.float32) -> None:
    for i in range(len(flat)):
        flat[i] = _level(flat[i] * gain + bias)


@kernel
def _channel(sixths: np.float32, value: np.float32, spread: np.float32) -> np.uint8:
    away = sixths - _SIX * np.floor(sixths * np.float32(1 / 6))
    fall = min(max(min(away, _FOUR - away), _ZERO), _ONE)
    return _level((value - spread * fall) * _ROUNDING)
