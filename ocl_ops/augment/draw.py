"""What one sample's augmentation comes to, as data. No pixel is read to make it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from ocl_ops.arrays import Array, Size
from ocl_ops.augment.geometry import Geometry
from ocl_ops.errors import SettingError

# "brightness", "contrast", "saturation" or "hue", each with its amount, in order.
Colour = tuple[tuple[str, float], ...]


@dataclass(slots=True)
class Draw:
    """Starts as the sample is stored, and each step adds to it.

    Attributes:
        frames: The numbers of a clip's frames that are left; None for an image.
        boxes: (K,4) in the stored image, if some step `needs_boxes`.
        kept: The numbers of the objects that are left, unless that is all of them.
    """

    geometry: Geometry
    frames: range | None = None
    boxes: Array | None = None
    kept: Array | None = None
    colour: Colour = ()


class Step(ABC):
    """One step of a Stream's `augment`."""

    needs_boxes = False

    @abstractmethod
    def add_to(self, draw: Draw, rng: Random) -> None:
        """Take any random choice from `rng`."""


class Augmentation(Step):
    """A step that moves pixels, and needs to know only the image's size."""

    @abstractmethod
    def __call__(self, geometry: Geometry, rng: Random) -> Geometry:
        """Add this step to a sample's geometry, taking any random choice from `rng`."""

    def add_to(self, draw: Draw, rng: Random) -> None:
        draw.geometry = self(draw.geometry, rng)


def draw_steps(
    steps: Sequence[Step], shape: tuple[int, ...], seed: str, boxes: Array | None = None
) -> Draw:
    """What these steps do to an (H,W,C) image or (T,H,W,C) clip. It depends on nothing else."""
    frames = range(shape[0]) if len(shape) == 4 else None
    draw = Draw(Geometry.identity((shape[-3], shape[-2])), frames, boxes)
    if steps:
        rng = Random(seed)
        for step in steps:
            step.add_to(draw, rng)
    return draw


def draw_geometry(steps: Sequence[Step], size: Size, seed: str) -> Geometry:
    """The geometry that these steps give an image of this size."""
    return draw_steps(steps, (*size, 3), seed).geometry


def steps_in(given: Any, *, only_moving: bool = False) -> Sequence[Step]:
    """A user's `augment`, as a list. `only_moving` refuses steps that are not geometry."""
    steps = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for step in steps:
        if not isinstance(step, Step):
            raise SettingError(
                f"augment takes steps from ocl_ops.augment, not {step!r}. Run other operators "
                "with ocl_ops.apply, before writing the store, or pass them as `operators`."
            )
        if only_moving and not isinstance(step, Augmentation):
            raise SettingError(
                f"{step!r} does more than move pixels, so it suits only a Stream's `augment`."
            )
    return steps
