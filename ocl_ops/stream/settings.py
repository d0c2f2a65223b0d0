"""Everything that decides what a Stream's batches hold."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

from ocl_ops.arrays import Sample
from ocl_ops.augment.step import Step
from ocl_ops.fields.kinds import Kinds
from ocl_ops.render.normalization import Normalization
from ocl_ops.sampling.budget import Budget


@dataclass(frozen=True)
class Settings:
    """As Stream's arguments, checked. Threads, devices and ranks change no batch."""

    budget: Budget
    augment: Sequence[Step]
    field_augment: Mapping[str, Sequence[Step]]
    operators: Sequence[Callable[[Sample], Any]]
    kinds: Kinds
    normalize: Normalization | None
    fields: Sequence[str] | None
    pixel_mask: bool
    shuffle: bool
    seed: int
    window_bytes: int
    remainder: str

    def describe(self) -> dict[str, str]:
        """Argument -> text that is the same in every process, for comparing with a saved state."""
        padding = self.budget.padding
        given = (
            vars(self.budget)
            | vars(self)
            | {
                "pad_to_multiple": padding.multiple,
                "shapes": padding.shapes,
                "masks": "packed" if padding.packed else "padded",
            }
        )
        free = ("budget", "padding", "remainder")  # The last may change, to suit other ranks.
        return {name: _brief(_text(value)) for name, value in given.items() if name not in free}


def _brief(text: str) -> str:
    return text if len(text) < 200 else f"{text[:180]}... ({zlib.crc32(text.encode()):08x})"


def _text(value: Any) -> str:
    """Like `repr`, without addresses, and without the order of a set."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, set | frozenset):
        return f"<{len(value)} items>"
    if isinstance(value, partial):
        return _text([value.func, value.args, value.keywords])
    if is_dataclass(value) and not isinstance(value, type):
        settings = (f"{name}={_text(getattr(value, name))}" for name in value.__dataclass_fields__)
        return f"{type(value).__name__}({', '.join(settings)})"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "__dict__") and not isinstance(value, Enum):
        plain = {
            n: v for n, v in vars(value).items() if n[0] != "_" and isinstance(v, int | float | str)
        }
        return type(value).__name__ + _text(plain)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
