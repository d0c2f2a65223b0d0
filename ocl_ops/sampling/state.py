"""A Stream's saved state: a position, and what tells this Stream from another."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from ocl_ops.arrays import as_array, is_tensor
from ocl_ops.errors import SettingError
from ocl_ops.logs import logger
from ocl_ops.sampling.sharding import Position

# Raise it whenever the same settings come to give another order. States of 0.2.0 have none.
ORDER_VERSION = 2
# Releases word these differently.
_WORDED = ("augment", "field_augment", "operators", "kinds", "normalize")
_LONGEST_TEXT = 200


def write_state(position: Position, source: str, settings: Mapping[str, str]) -> dict[str, Any]:
    described = dict(settings)
    return asdict(position) | {"source": source, "settings": described, "version": ORDER_VERSION}


def read_state(state: Any, own: Mapping[str, Any]) -> Position:
    """The position in a saved state, if it is of the source and settings in `own`."""
    if not isinstance(state, Mapping) or not own.keys() - {"version"} <= state.keys():
        raise SettingError(f"This is not a Stream's state_dict(), which has the keys {list(own)}.")
    same_order, epoch = state.get("version") == ORDER_VERSION, state["epoch"]
    if not same_order:
        state = dict(state, source=state["source"].removesuffix(", read by whole windows"))
        own = dict(own, source=own["source"].removesuffix(", read by whole windows"))
    changes = [
        f"{name} was {was} and is now {now}"
        for name, was, now in differences(state, own)
        if same_order or name not in _WORDED
    ]
    if changes:
        raise SettingError(
            f"The state is from another Stream: {'; '.join(changes)}. Change that back, or "
            f"start afresh with set_epoch({epoch} + 1)."
        )
    if same_order:
        ranges = state["ranges"] and [list(pair) for pair in state["ranges"]]
        return Position(epoch, ranges, state["world_size"], state["step"], state["remainder"])
    if state["step"] or state["ranges"] is not None:
        logger.warning(
            "The state is from a release that ordered samples differently, so epoch %d starts "
            "again. Some of its samples come a second time, and none is lost.",
            epoch,
        )
    return Position(epoch)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """The name and both values of each thing in which two states' Streams differ."""
    one, other = ({"the store": each["source"], **each["settings"]} for each in (first, second))
    return [(n, one[n], value) for n, value in other.items() if one.get(n, value) != value]


def describe(setting: Any) -> str:
    """Short text for a setting, which is the same in every process."""
    text = _text(setting)
    if len(text) < _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT - 20]}... ({zlib.crc32(text.encode()):08x})"


def _text(value: Any) -> str:
    """Like `repr`, without addresses, and without the order of a set."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, set | frozenset):
        return f"<{len(value)} items>"
    if is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        array = np.ascontiguousarray(as_array(value))
        return f"<{array.size} values, checksum {zlib.crc32(array.data):08x}>"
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
