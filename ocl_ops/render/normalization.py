"""Per-channel mean and standard deviation, for pixels scaled to 0..1."""

from typing import Any, NamedTuple

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import SettingError


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def levels(self) -> Array:
        """(2,C) float32: the gain and bias that do this to pixels in 0..255."""
        mean, std = np.array(self)
        return np.array([1 / (255 * std), -mean / std], np.float32)

    @classmethod
    def of(cls, given: Any) -> "Normalization":
        """Take (mean, std), each one number or three."""
        try:
            mean, std = (np.broadcast_to(np.asarray(part, float), 3) for part in given)
        except (TypeError, ValueError):
            raise SettingError(
                f"normalize must be (mean, std), such as ocl_ops.IMAGENET, not {given!r}."
            ) from None
        if not ((std > 0) & (std <= 1) & (abs(mean) <= 1)).all():
            raise SettingError(
                f"normalize={given!r} does not suit pixels in 0..1. The std must be above 0; "
                "divide values meant for 0..255 by 255."
            )
        return cls(tuple(mean.tolist()), tuple(std.tolist()))


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
