"""One image's XML file."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from lxml import etree

from ocl_ops.arrays import Size
from ocl_ops.errors import BadSample
from ocl_ops.sources.text import nfc

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_TRUE = ("1", "1.0", "true", "yes")


class VocObject(NamedTuple):
    """`corners` are as written: 1-based, and including the last pixel."""

    name: str
    difficult: bool
    corners: tuple[float, ...]
    degrees: float


class VocAnnotation(NamedTuple):
    filename: str
    size: Size | None
    objects: list[VocObject]


def parse_annotation(data: bytes, repairs: Counter[str]) -> VocAnnotation:
    """Raises BadSample if the file, or any object in it, has no sensible reading."""
    root = _root(data)
    objects: list[VocObject] = []
    for number, element in enumerate(_children(root, "object"), start=1):
        texts, boxes = _texts(element), _children(element, "bndbox")
        if not texts.get("name") or not boxes:
            lacking = "<name>" if boxes else "<bndbox>"
            raise BadSample("incomplete object", f"object {number} has no {lacking}")
        if len(boxes) > 1:
            repairs["object with several boxes, read as one object each"] += 1
        flags = (texts.get(flag, "").lower() for flag in ("difficult", "ignore"))
        name, difficult = nfc(texts["name"]), any(flag in _TRUE for flag in flags)
        degrees = _rotation(element) if "attributes" in texts else 0
        objects += (VocObject(name, difficult, _corners(box, number), degrees) for box in boxes)

    sides = next(map(_texts, _children(root, "size")), {})
    height, width = (_number(sides.get(side, "")) for side in ("height", "width"))
    size = (round(height), round(width)) if height and width else None
    return VocAnnotation(_texts(root).get("filename", ""), size, objects)


def class_names(data: bytes) -> set[str]:
    """The objects' names, for less work than parsing everything."""
    return {nfc(_texts(each).get("name", "")) for each in _children(_root(data), "object")} - {""}


def _root(data: bytes) -> etree._Element:
    parser = etree.XMLParser(remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadSample("broken XML", error.msg if data.strip() else "the file is empty") from error
    if _plain(str(root.tag)) != "annotation":
        raise BadSample(
            "not a VOC annotation", f"its root is <{_plain(str(root.tag))}>, not <annotation>"
        )
    return root


def _corners(box: etree._Element, number: int) -> tuple[float, ...]:
    texts, corners = _texts(box), []
    for name in _CORNERS:
        corner = _number(texts.get(name, ""))
        if corner is None:
            found = repr(texts[name]) if name in texts else "absent"
            raise BadSample("unreadable box", f"<{name}> of object {number} is {found}")
        corners.append(corner)
    return tuple(corners)


def _rotation(element: etree._Element) -> float:
    """CVAT writes a rotated box unturned, with its angle among the object's attributes."""
    for attribute in map(_texts, _children(element, "attributes")[0]):
        if attribute.get("name") == "rotation":
            return _number(attribute.get("value", "")) or 0
    return 0


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@lru_cache(maxsize=256)
def _plain(tag: str) -> str:
    """A tag without its namespace and capitals."""
    return tag.rpartition("}")[2].lower()


def _children(parent: etree._Element, tag: str) -> list[etree._Element]:
    return [child for child in parent if _plain(str(child.tag)) == tag]


def _texts(parent: etree._Element) -> dict[str, str]:
    return {_plain(str(child.tag)): (child.text or "").strip() for child in parent}
