"""Bring a sample into the compact, checked form that Arrow columns and the renderer rely on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, Sample, Size, as_array, is_tensor
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.errors import FieldError, NoKindError
from ocl_ops.fields.kinds import (
    CANONICAL,
    KEY,
    NAMED,
    PLAIN,
    RUN_ROLES,
    SPATIAL_ROLES,
    Kind,
    Kinds,
    is_per_instance,
)

COMPACT = (EncodedImage, EncodedVideo, RunLengthMask)

_LAYOUTS = {
    "image": "(H,W,3)",
    "masks": "(K,H,W,1)",
    "label_map": "(H,W,1)",
    "dense": "(H,W,C)",
    "flow": "(H,W,2)",
    "boxes": "(K,4)",
}


def present(sample: Sample, kinds: Mapping[str, Kind]) -> Sample:
    """A stored sample with its planar fields in the layout that they were given in."""
    shown = {}
    for name, kind in kinds.items():
        if kind.planar and name in sample:
            stored = np.asarray(sample[name])
            shown[name] = stored[..., 0] if kind.role in RUN_ROLES else np.moveaxis(stored, -1, -3)
    return sample | shown if shown else sample


def expand(sample: Sample) -> Sample:
    """The sample with every array, compact or not, as a fresh and writable NumPy array."""
    return {
        name: np.array(value) if isinstance(value, (*COMPACT, np.ndarray)) else value
        for name, value in sample.items()
    }


def validate_and_encode(sample: Sample, kinds: Mapping[str, Kind]) -> tuple[Sample, Kinds]:
    """Check a sample and make it compact. Also give each field's kind, with dtype and ndim.

    A field that holds None is absent. Raises FieldError.
    """
    if sample.get(KEY) is None:
        raise FieldError(f"A sample has no {KEY!r}. Give each one a string that names it.")
    values: Sample = {}
    found: Kinds = {}
    size, picture_ndim = None, _picture_ndim(sample, kinds)
    try:
        for name in sorted(sample, key=lambda name: (name != KEY, name != "image")):
            if sample[name] is not None:
                values[name], found[name] = _conform_field(
                    name, sample[name], kinds.get(name), size, picture_ndim
                )
                if size is None and found[name].role in SPATIAL_ROLES:
                    size = values[name].shape[-3:-1]
        _check_undeclared(values, kinds, size)
        _check_instance_counts(values, found)
        _check_tracks(values)
    except FieldError as error:
        raise type(error)(f"Sample {sample[KEY]!r}: {error}") from None
    return values, found


def _picture_ndim(sample: Sample, kinds: Mapping[str, Kind]) -> int:
    """4 for a clip, and otherwise 3."""
    names = [
        n for n, kind in kinds.items() if kind.role == "image" and not is_per_instance(n, kind)
    ]
    return 3 + any(getattr(sample.get(name), "ndim", 0) == 4 for name in ("image", *names))


def _conform_field(
    name: str, value: Any, given: Kind | None, size: Size | None, picture_ndim: int
) -> tuple[Any, Kind]:
    canonical = CANONICAL.get(name)
    kind = given or canonical or PLAIN
    if canonical and kind.role == "plain" != canonical.role and not kind.detached:
        kind = canonical  # Renamed from a field that nothing was known about.
    if canonical and (kind.role != canonical.role or _has_odd_boxes(kind)):
        raise FieldError(
            f"{name!r} always holds {_describe(canonical)}, but here it is {_describe(kind)}. "
            "Convert it, or put it under another name."
        )
    text = _text_layout(value)
    if text == ("unknown", 1) and (canonical or kind.role != "plain"):
        text = None  # An empty list of numbers.
    if text:
        dtype, ndim = text
        if kind.role != "plain" or (canonical and (canonical.dtype, canonical.ndim) != text):
            raise FieldError(f"{name!r} cannot hold {value!r}. Use another name for it.")
        return (list(value) if ndim else value), _settled(name, kind, dtype, ndim, False, False)

    as_given, value = value, _as_numbers(name, value)
    planar, detached = False, kind.detached
    if kind.role in SPATIAL_ROLES:
        planar = is_planar(name, as_given if is_tensor(as_given) else value, kind, size)
        value = _channels_last(value, kind, planar)
    elif kind.role == "boxes":
        value = np.asarray(value, np.float32).reshape(value.shape if value.size else (0, 4))
        detached = _has_odd_boxes(kind)
    coded = kind.role == "flow" and value.dtype == np.uint16  # See Kind.is_coded_flow.
    if kind.role in ("flow", "keypoints") and not coded:
        value = np.asarray(value, np.float32)
    _check_shape(name, value.shape, kind, canonical)
    if kind.role in SPATIAL_ROLES:
        detached = coded or (size is not None and value.shape[-3:-1] != size)
        if detached and canonical:
            raise FieldError(
                f"{name!r} is {value.shape[-3:-1]} but the image is {size}, as (height, width). "
                "Resize them together, as Stream's `augment` does, or use another name."
            )

    if wanted := canonical.dtype if canonical else "uint8" if kind.role == "image" else "":
        value = _cast(name, value, wanted)
    elif canonical and value.dtype.kind not in "iu":
        value = _cast(name, value, "int64")

    if kind.role in RUN_ROLES:
        value = RunLengthMask.of(value)
    elif kind.role != "image" or value.ndim > 4:
        value = np.asarray(value)
    elif isinstance(value, EncodedVideo):
        value = value.trimmed()
    elif value.ndim == 4:
        value = EncodedVideo.from_pixels(np.asarray(value))
    elif not isinstance(value, EncodedImage):
        value = EncodedImage.from_pixels(np.asarray(value))
    planar = planar and not canonical and kind.role != "image"
    return value, _settled(name, kind, value.dtype, value.ndim, planar, detached, picture_ndim)


def _has_odd_boxes(kind: Kind) -> bool:
    return kind.role == "boxes" and (kind.box_format != "xyxy" or kind.box_units == "unit")


def _describe(kind: Kind) -> str:
    if kind.role == "boxes":
        return f"{kind.box_format} boxes in {kind.box_units or 'pixels'}"
    return f"a field of kind {kind.role!r}"


@lru_cache(maxsize=1024)
def _settled(
    name: str,
    kind: Kind,
    dtype: Any,
    ndim: int,
    planar: bool,
    detached: bool,
    picture_ndim: int = 3,
) -> Kind:
    canonical = CANONICAL.get(name, kind)
    return replace(
        kind,
        per_instance=is_per_instance(name, replace(kind, ndim=ndim), picture_ndim),
        planar=planar,
        detached=detached,
        box_units=canonical.box_units,
        fill=canonical.fill,
        dtype=str(dtype),
        ndim=ndim,
    )


def _text_layout(value: Any) -> tuple[str, int] | None:
    """The dtype and ndim of a string, bytes or a sequence of strings; otherwise None."""
    if isinstance(value, (str, bytes)):
        return ("str" if isinstance(value, str) else "bytes"), 0
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "U":
        return "str", 1
    if isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value):
        return ("str" if value else "unknown"), 1
    return None


def _as_numbers(name: str, value: Any) -> Any:
    if isinstance(value, COMPACT):
        return value
    try:
        array = as_array(value)
    except ValueError:  # A ragged list.
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise FieldError(
            f"{name!r} holds a {type(value).__name__} that cannot be stored. Use a number, "
            "an array of numbers, bytes, a string or a list of strings."
        )
    return array


def is_planar(name: str, value: Any, kind: Kind, size: Size | None) -> bool:
    """Whether a field that lies on pixels is in torch's layout, beside an image of this size."""
    shape = tuple(value.shape)
    if isinstance(value, COMPACT) or len(shape) < 2:
        return False
    ends_in_size = shape[-2:] == size
    if kind.role in RUN_ROLES:
        # In an image one pixel wide, the last axis does not tell.
        short = len(shape) < (4 if kind.role == "masks" else 3)
        lacks_axis = short and (name in CANONICAL or len(shape) == 2 or ends_in_size)
        return shape[-1] != 1 or lacks_axis or (kind.planar and ends_in_size)
    if len(shape) == 2:
        return False
    if kind.role == "image":
        return bool(shape[-3] == 3 and shape[-1] != 3)
    if ends_in_size != (shape[-3:-1] == size):
        return ends_in_size
    return kind.planar or (is_tensor(value) and shape[-3] < shape[-1])


def _channels_last(value: Any, kind: Kind, planar: bool) -> Any:
    if kind.role in RUN_ROLES:
        return value[..., None] if planar else value
    if value.ndim == 2:
        return value[..., None]
    return np.moveaxis(value, -3, -1) if planar else value


def _check_shape(name: str, shape: tuple[int, ...], kind: Kind, canonical: Kind | None) -> None:
    if kind.role == "plain":
        fits, layout = True, f"with {canonical.ndim} axes" if canonical else ""
    elif kind.role == "boxes":
        fits, layout = len(shape) == 2 and shape[1] == 4, _LAYOUTS["boxes"]
    elif kind.role == "keypoints":
        points = len(kind.point_names)
        fits = len(shape) >= 2 and shape[-1] == 3 and points in (0, shape[-2])
        layout = f"(K,{points or 'P'},3)"
    else:
        fits, layout = len(shape) >= 3 and 0 not in shape[-3:], _LAYOUTS[kind.role]
        fits = fits and shape[-1] == {"image": 3, "flow": 2, "dense": shape[-1]}.get(kind.role, 1)
    if canonical:
        frames = kind.role in SPATIAL_ROLES
        fits = fits and len(shape) in (canonical.ndim, canonical.ndim + frames)
    if not fits:
        raise FieldError(
            f"{name!r} must be shaped {layout}, not {shape}. Keep that layout, or use another "
            "name and declare its kind."
        )


def _cast(name: str, value: Any, dtype: str) -> Any:
    if value.dtype == dtype:
        return value
    if isinstance(value, RunLengthMask):
        return value.relabel(_cast(name, value.values, dtype))
    with np.errstate(invalid="ignore"):
        cast: Array = np.asarray(value).astype(dtype)
    if not np.array_equal(cast, value):
        remedy = f"Convert them, or {'use another name' if name in CANONICAL else 'pass kinds='}"
        if name == "image":
            remedy = "Leave floats to the Stream's `normalize`, or use another name"
        raise FieldError(
            f"{name!r} must be {dtype}, and its {value.dtype} values do not fit. {remedy}."
        )
    return cast


def _check_undeclared(sample: Sample, declared: Mapping[str, Kind], size: Size | None) -> None:
    for name, value in sample.items():
        shape = getattr(value, "shape", ())
        if name not in declared and name not in CANONICAL and size and size in pairwise(shape):
            raise NoKindError(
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


def _check_tracks(sample: Sample) -> None:
    masks, image = (getattr(sample.get(name), "shape", ()) for name in ("instance_mask", "image"))
    if len(masks) == 5 and image and masks[1:-1] != image[:-1]:
        raise FieldError(
            f"'instance_mask' must be shaped (K,H,W,1), or (K,T,H,W,1) in a clip of T frames, not "
            f"{masks} beside an image of {image}. Choose the same frames from both, as "
            "read_videos' clip_length and augment.RandomClip do, or use another name."
        )
