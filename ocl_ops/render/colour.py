"""Brightness, contrast, saturation and hue, with torchvision's arithmetic on 8-bit pixels."""

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.augment.draw import Colour
from ocl_ops.jit import kernel

_RED, _GREEN, _BLUE = np.array([0.2989, 0.587, 0.114], np.float32)
_ZERO, _ONE, _SIX, _WHITE = np.array([0, 1, 6, 255], np.float32)


def recolour(pixels: Array, colour: Colour) -> Array:
    """(H,W,3) uint8 -> the same, in a copy."""
    pixels = pixels.copy()
    flat = pixels.reshape(-1)
    for name, amount in colour:
        factor = np.float32(amount)
        if name == "hue":
            _turn_hue(flat, factor)
        elif name == "saturation":
            _saturate(flat, factor)
        else:
            grey = _mean_grey(flat) if name == "contrast" else 0
            _scale(flat, factor, np.float32((1 - amount) * grey))
    return pixels


@kernel
def _grey(flat: Array, at: int) -> np.float32:
    red, green, blue = flat[np.uint64(at)], flat[np.uint64(at + 1)], flat[np.uint64(at + 2)]
    grey: np.float32 = np.floor(red * _RED + green * _GREEN + blue * _BLUE)
    return grey


@kernel
def _level(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value, _ZERO), _WHITE)))


@kernel
def _mean_grey(flat: Array) -> float:
    total = 0
    for pixel in range(len(flat) // 3):
        total += int(_grey(flat, 3 * pixel))
    return total / (len(flat) // 3)


@kernel
def _scale(flat: Array, gain: np.float32, bias: np.float32) -> None:
    for at in range(len(flat)):
        flat[at] = _level(flat[at] * gain + bias)


@kernel
def _saturate(flat: Array, factor: np.float32) -> None:
    for pixel in range(len(flat) // 3):
        bias = (_ONE - factor) * _grey(flat, 3 * pixel)
        for channel in range(3):
            at = np.uint64(3 * pixel + channel)
            flat[at] = _level(flat[at] * factor + bias)


@kernel
def _turn_hue(flat: Array, turn: np.float32) -> None:
    for pixel in range(len(flat) // 3):
        at = 3 * pixel
        red, green = np.float32(flat[np.uint64(at)]), np.float32(flat[np.uint64(at + 1)])
        blue = np.float32(flat[np.uint64(at + 2)])
        high = max(red, green, blue)
        spread = high - min(red, green, blue)
        # The hue in sixths of a turn: that of the largest channel, plus the lean to a neighbour.
        lean = green - blue if red == high else blue - red if green == high else red - green
        sixths = np.float32(0 if red == high else 2 if green == high else 4)
        hue = sixths + lean / max(spread, _ONE) + _SIX * turn
        for channel in range(3):
            away = hue + np.float32(5 - 2 * channel)
            away -= _SIX * np.floor(away / _SIX)
            fall = min(max(min(away, np.float32(4) - away), _ZERO), _ONE)
            flat[np.uint64(at + channel)] = _level(
                (high - spread * fall) * np.float32(255.999 / 255)
            )
