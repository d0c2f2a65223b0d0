"""Bring a sample into the compact, checked form that Arrow columns and the renderer rely on."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ocl_ops.errors import FieldError
from ocl_ops.fields.image import EncodedImage
from ocl_ops.fields.kinds import CANONICAL, KEY, NAMED, PLAIN, SPATIAL_ROLES, Kind, Kinds
from ocl_ops.fields.runs import Runs
from ocl_ops.fields.types import Array, Sample, Size

COMPACT = (EncodedImage, Runs)

# Role -> its layout in words, its number of axes, and the length of the last one (None for any).
_LAYOUTS = {
    "image": ("(H,W,3)", 3, 3),
    "masks": ("(K,H,W,1)", 4, 1),
    "label_map": ("(H,W,1)", 3, 1),
    "dense": ("(H,W,C)", 3, None),
    "boxes": ("(K,4)", 2, 4),
}


def expand(sample: Sample) -> Sample:
    """The sample with every array, compact or not, as a fresh and writable NumPy array."""
    return {
        name: np.array(value) if isinstance(value, (*COMPACT, np.ndarray)) else value
        for name, value in sample.items()
    }


def frame_size(sample: Sample, kinds: Mapping[str, Kind]) -> Size | None:
    """Height and width of the image or, without one, of the first field that lies on pixels."""
    for name in ("image", *sample):
        if name in sample and kinds.get(name, PLAIN).role in SPATIAL_ROLES:
            height, width = sample[name].shape[-3:-1]
            return height, width
    return None


def conform(sample: Sample, kinds: Mapping[str, Kind]) -> tuple[Sample, Kinds]:
    """Check a sample and make it compact. Also give each field's kind, with dtype and ndim.

    A field that holds None is absent. Raises FieldError.
    """
    if sample.get(KEY) is None:
        raise FieldError(f"A sample has no {KEY!r}. Give each one a string that names it.")
    values: Sample = {}
    found: Kinds = {}
    try:
        for name, value in sample.items():
            if value is not None:
                values[name], found[name] = _conform_field(name, value, kinds.get(name))
        _check_sizes(values, found, declared=kinds)
        _check_instance_counts(values, found)
    except FieldError as error:
        raise FieldError(f"Sample {sample[KEY]!r}: {error}") from None
    return values, found


def _conform_field(name: str, value: Any, declared: Kind | None) -> tuple[Any, Kind]:
    canonical = CANONICAL.get(name)
    kind = declared or canonical or PLAIN
    if canonical and kind.role != canonical.role:
        raise FieldError(
            f"{name!r} is always of kind {canonical.role!r}, but here it is {kind.role!r}. "
            "Put the result under another name."
        )
    if text := _text_layout(value):
        dtype, ndim = text
        if kind.role != "plain" or (canonical and (canonical.dtype, canonical.ndim) != text):
            raise FieldError(f"{name!r} cannot hold {value!r}. Use another name for it.")
        return (list(value) if ndim else value), _settled(name, kind, dtype, ndim)

    value = _fit_shape(name, _as_numbers(name, value), kind, canonical)
    wanted = canonical.dtype if canonical else "uint8" if kind.role == "image" else ""
    if kind.role == "boxes":
        value = value.astype(np.float32, copy=False)
    elif wanted:
        value = _cast(name, value, wanted)
    elif canonical and value.dtype.kind not in "iu":
        value = _cast(name, value, "int64")

    if kind.role == "image" and not isinstance(value, EncodedImage):
        value = EncodedImage.from_pixels(np.asarray(value))
    elif kind.role in ("masks", "label_map"):
        value = Runs.of(value)
    elif kind.role != "image":
        value = np.asarray(value)
    return value, _settled(name, kind, value.dtype, value.ndim)


@lru_cache(maxsize=1024)
def _settled(name: str, kind: Kind, dtype: Any, ndim: int) -> Kind:
    per_instance = kind.per_instance or name.startswith("instance_")
    fill = CANONICAL.get(name, kind).fill
    return replace(kind, per_instance=per_instance, fill=fill, dtype=str(dtype), ndim=ndim)


def _text_layout(value: Any) -> tuple[str, int] | None:
    """The dtype and ndim of a string, bytes or a sequence of strings; otherwise None."""
    if isinstance(value, str | bytes):
        return ("str" if isinstance(value, str) else "bytes"), 0
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "U":
        return "str", 1
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return ("str", 1) if value else None
    return None


def _as_numbers(name: str, value: Any) -> Any:
    if isinstance(value, COMPACT):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise FieldError(
            f"{name!r} holds a {type(value).__name__} that cannot be stored. Use a number, "
            "an array of numbers, bytes, a string or a list of strings."
        )
    return array


def _fit_shape(name: str, value: Any, kind: Kind, canonical: Kind | None) -> Any:
    if kind.role == "plain":
        if canonical and value.ndim != canonical.ndim:
            raise FieldError(
                f"{name!r} must have {canonical.ndim} axes, but its shape is {value.shape}. "
                "Put the result under another name."
            )
        return value
    layout, ndim, last = _LAYOUTS[kind.role]
    if isinstance(value, np.ndarray):
        if kind.role == "boxes" and value.shape == (0,):
            return value.reshape(0, 4)
        if value.ndim == ndim - 1 and last in (1, None):
            value = value[..., None]
    empty = kind.role != "boxes" and 0 in value.shape[-3:]
    if value.ndim != ndim or last not in (None, value.shape[-1]) or empty:
        raise FieldError(
            f"{name!r} must be shaped {layout}, not {value.shape}. Keep that layout, or use "
            "another name and declare its kind."
        )
    return value


def _cast(name: str, value: Any, dtype: str) -> Any:
    if value.dtype == dtype:
        return value
    if isinstance(value, Runs):
        return value.relabel(_cast(name, value.values, dtype))
    with np.errstate(invalid="ignore"):
        cast: Array = np.asarray(value).astype(dtype)
    if not np.array_equal(cast, value):
        remedy = "Stream's `normalize` makes floats" if name == "image" else "use another name"
        raise FieldError(
            f"{name!r} must be {dtype}, and its {value.dtype} values do not fit that. "
            f"Convert them first; otherwise, {remedy}."
        )
    return cast


def _check_sizes(sample: Sample, kinds: Kinds, declared: Mapping[str, Kind]) -> None:
    size = frame_size(sample, kinds)
    if size is None:
        return
    for name, kind in kinds.items():
        shape = getattr(sample[name], "shape", ())
        if kind.role in SPATIAL_ROLES and shape[-3:-1] != size:
            raise FieldError(
                f"{name!r} is {shape[-3:-1]} but the image is {size}, as (height, width). "
                "Resize them together, as Stream's `augment` does."
            )
        if name not in declared and name not in CANONICAL and size in pairwise(shape):
            raise FieldError(
                f"{name!r} is the size of the image, {shape}, and has no kind, so it would stay "
                f"put when the image moves. Pass kinds={{{name!r}: ...}}, one of {list(NAMED)}."
            )


def _check_instance_counts(sample: Sample, kinds: Kinds) -> None:
    counts = {
        name: len(sample[name]) if kind.ndim else "a single value"
        for name, kind in kinds.items()
        if kind.per_instance
    }
    if len(set(counts.values())) > 1 or "a single value" in counts.values():
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise FieldError(
            f"every instance field needs one row per object, but {listed}. Select the same rows "
            "from all of them, and keep the prefix 'instance_' for such fields."
        )
