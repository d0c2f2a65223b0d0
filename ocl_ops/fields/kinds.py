"""A field's kind, which decides how it is stored, moved and padded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ocl_ops.codecs.run_length import IGNORE as IGNORE
from ocl_ops.errors import FieldError, SettingError

KEY = "__key__"
# "unknown" is a list that has been empty so far. It takes the dtype of any other that it meets.
TEXT_DTYPES = ("str", "bytes", "unknown")

Role = Literal["image", "masks", "label_map", "dense", "flow", "boxes", "keypoints", "plain"]
SPATIAL_ROLES = ("image", "masks", "label_map", "dense", "flow")
RUN_ROLES = ("masks", "label_map")
BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "yxyx")


@dataclass(frozen=True)
class Kind:
    """What a field means.

    Attributes:
        role: "image" is (H,W,3) uint8; "masks" (K,H,W,1); "label_map" (H,W,1); "dense" is any
            other (H,W,C) map, such as depth; "flow" is (H,W,2), in pixels along x and y. All
            five may have more axes in front, for frames. "boxes" is (K,4), and "keypoints"
            (K,P,3): x, y and a visibility that is 0 where there is no point.
            A "plain" field stays as it is when the image moves.
        per_instance: Row k belongs to object k, and goes when the object is cropped away.
        class_valued: Masks hold a class id on their pixels, rather than 1.
        planar: Samples show the field as torch does, (...,C,H,W), or (...,H,W) for masks.
        detached: The field depends on pixel positions but is not in the image's frame, so a
            Stream cannot move it with the image.
        box_format, box_units: One of BOX_FORMATS; and "pixels", "unit" or "" for unknown.
        converted_from: The format that a reader found these boxes in, if it was another.
        point_names: Of the P keypoints. A flip swaps those that differ by "left" and "right".
        fill: The value of padding in a batch.
        class_names: (id, name) pairs for the ids that the field holds.
        dtype, ndim: Noted from the values, so that a batch that lacks the field can be laid out.
    """

    role: Role = "plain"
    per_instance: bool = False
    class_valued: bool = False
    planar: bool = False
    detached: bool = False
    box_format: str = "xyxy"
    box_units: str = "pixels"
    fill: int = 0
    class_names: tuple[tuple[int, str], ...] = ()
    dtype: str = ""
    ndim: int = 0
    converted_from: str = ""
    point_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise SettingError(f"Unknown role {self.role!r}. Choose from {get_args(Role)}.")
        if self.box_format not in BOX_FORMATS or self.box_units not in ("pixels", "unit", ""):
            raise SettingError(
                f"Boxes are one of {BOX_FORMATS}, in 'pixels' or 'unit' scale; not "
                f"{self.box_format!r} in {self.box_units!r}."
            )
        pairs = tuple((int(id_), str(name)) for id_, name in dict(self.class_names).items())
        object.__setattr__(self, "class_names", pairs)
        object.__setattr__(self, "point_names", tuple(self.point_names))
        if self.role in SPATIAL_ROLES and self.ndim == 3:  # It has no axis for objects.
            object.__setattr__(self, "per_instance", False)

    @property
    def is_coded_flow(self) -> bool:
        """uint16 flow, such as MOVi's, holds codes for its vectors, which cannot be scaled."""
        return self.role == "flow" and self.dtype == "uint16"

    def to_json(self) -> dict[str, Any]:
        """The settings that differ from the defaults; `Kind(**result)` is the inverse."""
        defaults = vars(PLAIN)
        return {k: v for k, v in vars(self).items() if k == "role" or v != defaults[k]}


Kinds = dict[str, Kind]

PLAIN = Kind()
IMAGE = Kind("image")
MASKS = Kind("masks")
CLASS_MASKS = Kind("masks", class_valued=True)
LABEL_MAP = Kind("label_map", fill=IGNORE)
BOXES = Kind("boxes")
PER_INSTANCE = Kind(per_instance=True)
DENSE = Kind("dense")
FLOW = Kind("flow")
DETACHED = Kind(detached=True)

NAMED: Kinds = {
    "image": IMAGE,
    "masks": MASKS,
    "class_masks": CLASS_MASKS,
    "label_map": LABEL_MAP,
    "dense": DENSE,
    "flow": FLOW,
    "boxes": BOXES,
    "keypoints": Kind("keypoints"),
    "per_instance": PER_INSTANCE,
    "plain": PLAIN,
}

# The fields that every reader agrees on. An empty dtype means that any integer type will do.
CANONICAL: Kinds = {
    KEY: Kind(dtype="str"),
    "image": Kind("image", dtype="uint8", ndim=3),
    "class_map": Kind("label_map", fill=IGNORE, ndim=3),
    "label": Kind(fill=-1, dtype="int64"),
    "instance_bbox": Kind("boxes", per_instance=True, dtype="float32", ndim=2),
    "instance_category": Kind(per_instance=True, fill=-1, dtype="int64", ndim=1),
    "instance_mask": Kind("masks", per_instance=True, dtype="uint8", ndim=4),
    "instance_has_mask": Kind(per_instance=True, dtype="bool", ndim=1),
    "instance_difficult": Kind(per_instance=True, dtype="bool", ndim=1),
    "instance_crowd": Kind(per_instance=True, dtype="bool", ndim=1),
}


def is_per_instance(name: str, kind: Kind = PLAIN, picture_ndim: int = 4) -> bool:
    """Whether a field has a row for each object, by its kind or by its name.

    The name says nothing of a map that has no axis beyond its picture's, such as one of ids.
    """
    if kind.role in SPATIAL_ROLES and kind.ndim == 3:
        return False
    is_one_map = kind.role == "label_map" and kind.ndim <= picture_ndim
    return kind.per_instance or (name.startswith("instance_") and not is_one_map)


def frame_axis(name: str, kind: Kind) -> int | None:
    """The axis along which a field of a clip runs in time, if it has one."""
    if kind.role not in SPATIAL_ROLES:
        return 0 if name.startswith("frame_") and kind.ndim else None
    still = 4 if kind.per_instance or kind.role == "masks" else 3
    return int(kind.per_instance) if kind.ndim > still else None


def class_names_in(kinds: Mapping[str, Kind]) -> dict[int, str]:
    """Names for the ids in `instance_category` or, without those, in any other field."""
    candidates = (kinds.get("instance_category", PLAIN), *kinds.values())
    return next((dict(kind.class_names) for kind in candidates if kind.class_names), {})


def parse_kinds(declared: Mapping[str, Kind | str] | None) -> Kinds:
    """Turn a user's `kinds=` argument into Kinds."""
    kinds = {}
    for name, kind in (declared or {}).items():
        if not isinstance(kind, Kind) and kind not in NAMED:
            raise SettingError(f"Unknown kind {kind!r} for {name!r}. Choose from {list(NAMED)}.")
        kinds[name] = kind if isinstance(kind, Kind) else NAMED[kind]
    return kinds


def merge_kinds(first: Kinds, second: Kinds) -> Kinds:
    """The kinds of a table that holds the samples of both. Numeric types widen."""
    merged = dict(first)
    for name, kind in second.items():
        known = merged.setdefault(name, kind)
        if known != kind:
            merged[name] = _merge_kind(name, known, kind)
    return merged


def _merge_kind(name: str, first: Kind, second: Kind) -> Kind:
    if first.dtype == "unknown":
        first = replace(first, dtype=second.dtype)
    elif second.dtype == "unknown":
        second = replace(second, dtype=first.dtype)
    elif first.dtype not in TEXT_DTYPES and second.dtype not in TEXT_DTYPES:
        dtype = np.promote_types(first.dtype, second.dtype).name
        first, second = replace(first, dtype=dtype), replace(second, dtype=dtype)
    if first.detached != second.detached:
        first, second = replace(first, detached=True), replace(second, detached=True)
    for setting, value in vars(first).items():
        other = getattr(second, setting)
        if other != value:
            raise FieldError(
                f"Field {name!r} differs between samples: its {setting} is {value!r} in some and "
                f"{other!r} in others. Make them agree, or keep them in separate stores."
            )
    return first
