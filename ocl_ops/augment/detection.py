"""The random scales and crops that detectors are trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from ocl_ops.augment.draw import Augmentation, Draw, Step
from ocl_ops.augment.geometry import Geometry
from ocl_ops.augment.settings import as_filter, check_probability, check_range, whole_numbers
from ocl_ops.augment.transforms import FixedSize, Sides
from ocl_ops.errors import SettingError, whole_number


@dataclass(frozen=True)
class RandomShortestSize(Augmentation):
    """Resize the short side to one of `min_size`, or less if the long one would pass `max_size`."""

    min_size: Sides
    max_size: int | None = None
    interpolation: Any = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_size", whole_numbers("min_size", self.min_size))
        as_filter(self.interpolation, self.antialias)
        if self.max_size is not None:
            whole_number("max_size", self.max_size)

    def __call__(self, geometry: Geometry, rng: Random) -> Geometry:
        assert isinstance(self.min_size, tuple)
        scale = rng.choice(self.min_size) / min(geometry.size)
        if self.max_size is not None:
            scale = min(scale, self.max_size / max(geometry.size))
        return _scaled(geometry, scale, self)


@dataclass(frozen=True)
class LargeScaleJitter(FixedSize):
    """Fit the image in `size`, scale it by a factor from `scale_range`, and crop it to `size`.

    A smaller result is left for the batch to pad, so that `image_size` stays true.
    """

    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Any = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("scale_range", self.scale_range)
        as_filter(self.interpolation, self.antialias)

    def __call__(self, geometry: Geometry, rng: Random) -> Geometry:
        fit = min(want / have for want, have in zip(self._size, geometry.size, strict=True))
        scaled = _scaled(geometry, fit * rng.uniform(*self.scale_range), self)
        spare = (have - want for have, want in zip(scaled.size, self._size, strict=True))
        top, left = (rng.randint(0, max(room, 0)) for room in spare)
        height, width = map(min, scaled.size, self._size)
        return scaled.crop(top, left, (height, width))


@dataclass(frozen=True, kw_only=True)
class RandomZoomOut(Augmentation):
    """With probability `p`, put the image anywhere on a black canvas `side_range` times as wide."""

    side_range: tuple[float, float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        check_range("side_range", self.side_range, lowest=1)
        check_probability(self.p)

    def __call__(self, geometry: Geometry, rng: Random) -> Geometry:
        if rng.random() >= self.p:
            return geometry
        factor, (h, w) = rng.uniform(*self.side_range), geometry.size
        height, width = int(h * factor), int(w * factor)
        top, left = rng.randint(0, height - h), rng.randint(0, width - w)
        return geometry.crop(-top, -left, (height, width))


@dataclass(frozen=True)
class RandomIoUCrop(Step):
    """SSD's crop: a window that overlaps some box by at least one of `sampler_options`.

    Objects whose centre is outside it are dropped. An option of 1 or more leaves the image whole.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    needs_boxes = True
    _MOST_ROUNDS = 50  # Without an option of 1, some images have no window at all.

    def __post_init__(self) -> None:
        check_range("min_scale and max_scale", (self.min_scale, self.max_scale), highest=1)
        check_range("the aspect ratios", (self.min_aspect_ratio, self.max_aspect_ratio))
        whole_number("trials", self.trials)
        if self.sampler_options is not None and not len(self.sampler_options):
            raise SettingError("sampler_options needs at least one overlap.")

    def add_to(self, draw: Draw, rng: Random) -> None:
        if draw.boxes is None:
            return
        numbers = np.arange(len(draw.boxes)) if draw.kept is None else draw.kept
        boxes = draw.geometry.move_boxes(draw.boxes[numbers])
        shown = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        numbers, boxes = numbers[shown], boxes[shown]
        for _ in range(self._MOST_ROUNDS if len(boxes) else 0):
            least = rng.choice(self.sampler_options or (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1))
            if least >= 1:
                return
            # All of a round's trials at once, since this runs for every sample under the GIL.
            shares = (
                np.frombuffer(rng.randbytes(16 * self.trials), "<u4").reshape(2, -1, 1, 2) / 2**32
            )
            whole = np.array(draw.geometry.size[::-1])
            scales = self.min_scale + (self.max_scale - self.min_scale) * shares[0]
            sides = np.maximum(np.floor(whole * scales), 1)
            low = np.floor((whole - sides) * shares[1])
            centres, high = (boxes[:, :2] + boxes[:, 2:]) / 2, low + sides
            inside = ((low < centres) & (centres < high)).all(axis=2)
            both = (np.minimum(high, boxes[:, 2:]) - np.maximum(low, boxes[:, :2])).prod(axis=2)
            either = sides.prod(axis=2) + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - both
            aspects = sides[:, 0, 0] / sides[:, 0, 1]
            good = (inside & (both >= least * either)).any(axis=1)
            good &= (self.min_aspect_ratio <= aspects) & (aspects <= self.max_aspect_ratio)
            if good.any():
                trial = int(good.argmax())
                (left, top), (width, height) = (map(int, each[trial, 0]) for each in (low, sides))
                draw.geometry = draw.geometry.crop(top, left, (height, width))
                draw.kept = numbers[inside[trial]]
                return


def _scaled(geometry: Geometry, scale: float, step: Any) -> Geometry:
    height, width = (max(int(side * scale), 1) for side in geometry.size)
    return geometry.resize((height, width), as_filter(step.interpolation, step.antialias))
