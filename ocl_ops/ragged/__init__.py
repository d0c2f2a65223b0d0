"""Between ragged and padded arrays, for NumPy and torch."""

from typing import TYPE_CHECKING, Any

from ocl_ops.ragged.packing import pad, unpad
from ocl_ops.ragged.stacking import collate_fn, pad_stack

if TYPE_CHECKING:
    from ocl_ops.ragged.modules import Pad, Unpad

__all__ = ["Pad", "Unpad", "collate_fn", "pad", "pad_stack", "unpad"]


def __getattr__(name: str) -> Any:
    if name in ("Pad", "Unpad"):  # Defining them imports torch.
        from ocl_ops.ragged import modules

        return getattr(modules, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
