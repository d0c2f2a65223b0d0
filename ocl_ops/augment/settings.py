"""Checks of the steps' arguments, made when a step is."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ocl_ops.augment.geometry import Filter
from ocl_ops.errors import SettingError, whole_number

INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic")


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


def as_filter(interpolation: Any, antialias: bool) -> Filter:
    name = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode.
    if name not in INTERPOLATIONS:
        raise SettingError(f"interpolation must be one of {INTERPOLATIONS}, not {interpolation!r}.")
    return Filter(name, bool(antialias))
