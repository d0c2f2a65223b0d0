"""What `predict` was asked for, checked once on the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ocl_ops.augment.draw import Step
from ocl_ops.errors import SettingError, one_of, whole_number
from ocl_ops.fields.kinds import KEY
from ocl_ops.render.normalization import Normalization

Output = Literal["dense", "label_map", "value", "detections"]
MAPS = ("dense", "label_map")


@dataclass(frozen=True)
class Settings:
    """`predict` describes each of these."""

    output: Output
    tile: int | None = None
    halo: int | None = None
    stride: int | None = None
    blend: bool = False
    padding: bool = False
    augment: Sequence[Step] = ()
    normalize: Normalization | None = None
    batch_size: int | None = None
    max_pixels: int | None = None
    threshold: float | None = None
    keep: tuple[str, ...] = ()
    class_names: tuple[tuple[int, str], ...] = ()

    @property
    def carried(self) -> tuple[str, ...]:
        """The source's fields that go into the result."""
        return KEY, "image_id", *self.keep

    def __post_init__(self) -> None:
        one_of("output", self.output, *get_args(Output))
        for name in ("tile", "halo", "stride", "batch_size", "max_pixels"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, minimum=0 if name == "halo" else 1)
        if self.tile is None and (self.blend or (self.halo, self.stride) != (None, None)):
            raise SettingError("halo, stride and blend describe tiles. Pass tile= as well.")
        if self.tile and self.padding:
            raise SettingError("Tiles are never padded. Pass tile= or padding=True, not both.")
        if self.tile and self.output not in MAPS:
            raise SettingError(
                f"Only {MAPS} outputs can be stitched from tiles, and {self.output!r} cannot. "
                "Leave out tile=, and shrink large images with augment=[Resize(...)]."
            )
        if self.threshold is not None and self.output not in ("label_map", "detections"):
            raise SettingError(
                f"threshold has no meaning for output={self.output!r}. Leave it out."
            )
