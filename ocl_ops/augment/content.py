"""Steps that choose what is shown, rather than where: colours, and a clip's frames."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from random import Random

from ocl_ops.augment.draw import Draw, Step
from ocl_ops.augment.settings import check_range
from ocl_ops.errors import SettingError, whole_number

Amount = float | Sequence[float] | None


@dataclass(frozen=True)
class ColorJitter(Step):
    """Change `image`'s colours, in a random order, before it is moved.

    Each setting is (low, high), or the most to stray from 1; for hue, from 0, by up to 0.5.
    """

    brightness: Amount = None
    contrast: Amount = None
    saturation: Amount = None
    hue: Amount = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            given, is_hue = getattr(self, name), name == "hue"
            if given and not isinstance(given, Sequence):
                given = (-given, given) if is_hue else (max(1 - given, 0), 1 + given)
            if given:
                check_range(name, given, *((-0.5, 0.5) if is_hue else ()))
            object.__setattr__(self, name, tuple(given) if given else None)

    def add_to(self, draw: Draw, rng: Random) -> None:
        changes = [(name, rng.uniform(*pair)) for name, pair in vars(self).items() if pair]
        draw.colour += tuple(rng.sample(changes, len(changes)))


@dataclass(frozen=True)
class RandomClip(Step):
    """Keep `length` frames, `stride` apart, from a random start. A short clip gives fewer."""

    length: int
    stride: int = 1

    def __post_init__(self) -> None:
        whole_number("length", self.length)
        whole_number("stride", self.stride)

    def add_to(self, draw: Draw, rng: Random) -> None:
        if draw.frames is None:
            raise SettingError("RandomClip needs a video, and this is a single image.")
        span = (self.length - 1) * self.stride + 1
        start = rng.randint(0, max(len(draw.frames) - span, 0))
        draw.frames = draw.frames[start : start + span : self.stride]
