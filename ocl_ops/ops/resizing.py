"""Resizing and cropping of (...,H,W) tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ocl_ops.augment.transforms import Resize, centred_start
from ocl_ops.fields.types import Size
from ocl_ops.ops.base import FieldOperator
from ocl_ops.ops.video import channels_first


@dataclass
class ResizeNearestExact(FieldOperator):
    """Resize (...,H,W), of any dtype, exactly as torch's "nearest-exact" does.

    `size` is (height, width), or the short side with the long one at most `max_size`.
    """

    size: int | Sequence[int]
    max_size: int | None = None

    @staticmethod
    def resize(img: Any, size: int | Sequence[int], max_size: int | None = None) -> Any:
        planes = channels_first(img)
        limit = max_size if isinstance(size, int) or len(size) == 1 else None
        old = planes.shape[-2], planes.shape[-1]
        rows, columns = _sources(old, Resize(size, max_size=limit).output_size(old))
        if planes.device.type != "cpu" or planes.requires_grad or planes.dtype.is_floating_point:
            return planes.index_select(-2, rows.to(planes.device))[..., columns.to(planes.device)]
        return channels_first(planes.numpy().take(rows.numpy(), -2).take(columns.numpy(), -1))

    def __call__(self, value: Any) -> Any:
        return self.resize(value, self.size, self.max_size)


@dataclass
class OrigCenterCrop(FieldOperator):
    """(...,H,W) -> its central square, as large as fits."""

    def __call__(self, value: Any) -> Any:
        planes = channels_first(value)
        height, width = planes.shape[-2:]
        side = min(height, width)
        top, left = centred_start(height, side), centred_start(width, side)
        return planes[..., top : top + side, left : left + side]


@lru_cache(maxsize=256)
def _sources(old: Size, new: Size) -> tuple[Any, Any]:
    """The row and column that each new one reads. How ties round depends on both new sides."""
    import torch

    def resized(*shape: int) -> torch.Tensor:
        numbers = torch.arange(max(shape), dtype=torch.float32).view(1, 1, *shape)
        return torch.nn.functional.interpolate(numbers, new, mode="nearest-exact")[0, 0]

    return resized(old[0], 1)[:, 0].long(), resized(1, old[1])[0].long()
