"""Pictures that come as arrays of any dtype and layout, as uint8 RGB."""

from collections import Counter

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import BadSample, SourceError

# Resampling overshoots a little. Values further out were normalised, and are not pixels.
_OVERSHOOT = 32


def as_rgb(name: str, value: Array, scale: int, repairs: Counter[str], where: str) -> Array:
    """Grey, RGB or RGBA numbers, with channels first or last -> (...,H,W,3) uint8."""
    if value.ndim < 2 or value.dtype.kind not in "biuf" or not value.size:
        raise BadSample("corrupt image", f"{name!r} is {value.dtype} {value.shape}", where)
    if value.dtype != np.uint8:
        value, rounded = _as_levels(name, value, scale, where)
        repairs["image whose numbers are not whole grey levels, rounded"] += rounded
    if value.ndim == 2 or value.shape[-1] not in (1, 3, 4):
        planar = value.ndim > 2 and value.shape[-3] in (1, 3)
        value = np.moveaxis(value, -3, -1) if planar else value[..., None]
    if value.shape[-1] == 4:
        repairs["image with a fourth channel, taken for alpha and left out"] += 1
    return value.repeat(3, axis=-1) if value.shape[-1] == 1 else value[..., :3]


def rgb_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `as_rgb` makes of this one."""
    if len(shape) > 2 and shape[-1] in (1, 3, 4):
        return (*shape[:-1], 3)
    return (*shape[:-3], *shape[-2:], 3) if len(shape) == 2 or shape[-3] in (1, 3) else (*shape, 3)


def pixel_scale(values: list[Array]) -> int:
    """What a field's pictures must be multiplied by to span 0..255."""
    fractions = all(value.dtype.kind in "fb" and not value.max(initial=0) > 1.5 for value in values)
    return 255 if fractions else 1


def _as_levels(name: str, value: Array, scale: int, where: str) -> tuple[Array, bool]:
    """uint8 pixels of the same shape, and whether they had to be rounded."""
    scaled = value if scale == 1 else value * np.float32(scale)
    with np.errstate(invalid="ignore"):
        pixels = (scaled if scale == 1 else scaled + 0.5).astype(np.uint8)
    if np.array_equal(pixels, scaled):
        return pixels, False
    if not (scaled.min() >= -_OVERSHOOT and scaled.max() <= 255 + _OVERSHOOT):
        raise SourceError(
            f"{where}: {name!r} holds {value.min():g} to {value.max():g}, but was taken for pixels "
            f"in 0..{255 // scale}. To keep its numbers as they are, give it the kind 'dense' and "
            "a name other than 'image'."
        )
    rounded = np.rint(scaled).clip(0, 255)
    return rounded.astype(np.uint8), bool(np.abs(rounded - scaled).max() > 1e-3)
