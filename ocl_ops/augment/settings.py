"""Checks of the steps' arguments, made when a step is."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.transforms.base import INTERPOLATIONS, Interpolation

Fill = float | Sequence[float] | None


class _DefaultLevel(int):
    """Unlike a level that was asked for, it is not put in an image of floats."""


GREY = _DefaultLevel(114)


def whole_numbers(
    name: str, given: Any, *, counts: Sequence[int] = (), minimum: int = 1
) -> tuple[int, ...]:
    """One number or several, as a tuple whose length is among `counts`, if there are any."""
    numbers = tuple(given) if isinstance(given, Iterable) else (given,)
    if not numbers or (counts and len(numbers) not in counts):
        allowed = " or ".join(map(str, counts)) or "one or more"
        raise SettingError(f"{name} takes {allowed} numbers, not {given!r}.")
    return tuple(whole_number(name, number, minimum) for number in numbers)


def check_range(name: str, pair: Any, lowest: float = 0, highest: float = math.inf) -> None:
    if (
        not isinstance(pair, Sequence)
        or len(pair) != 2
        or not lowest <= pair[0] <= pair[1] <= highest
    ):
        limits = f"from {lowest}" + (f" to {highest}" if highest < math.inf else " up")
        raise SettingError(f"{name} must be (low, high), {limits}, not {pair!r}.")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise SettingError(f"p must be between 0 and 1, not {p!r}.")


def as_interpolation(interpolation: Any, antialias: bool) -> Interpolation:
    name = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode.
    if name not in INTERPOLATIONS:
        raise SettingError(f"interpolation must be one of {INTERPOLATIONS}, not {interpolation!r}.")
    return Interpolation(name, bool(antialias))


def as_colour(fill: Fill, name: str = "fill") -> Array | None:
    """(3,) float32 from one level or three; uint8 for GREY; or None."""
    if fill is None:
        return None
    levels = np.asarray(fill)
    is_numbers = levels.dtype.kind in "iuf" and levels.shape in ((), (1,), (3,))
    if not (is_numbers and ((levels >= 0) & (levels <= 255)).all()):
        raise SettingError(f"{name} must be one level from 0 to 255, or three, not {fill!r}.")
    return np.full(3, levels, np.uint8 if isinstance(fill, _DefaultLevel) else np.float32)


def symmetric_range(name: str, given: Any) -> tuple[float, float]:
    """(low, high), from that or from the most to stray from 0."""
    pair = tuple(given) if isinstance(given, Iterable) else (-given, given)
    check_range(name, pair, -math.inf)
    return pair[0], pair[1]
