"""One image's XML file."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lxml import etree

from ocl_ops.arrays import Size
from ocl_ops.errors import BadSample

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Object(NamedTuple):
    """`corners` are as written: 1-based, and including the last pixel."""

    name: str
    difficult: bool
    corners: tuple[float, ...]


@dataclass(frozen=True)
class Annotation:
    filename: str
    size: Size | None
    objects: list[Object]


def parse_annotation(data: bytes, repairs: Counter[str]) -> Annotation:
    """Raises BadSample if the file, or any object in it, has no sensible reading."""
    root = _root(data)
    objects: list[Object] = []
    for number, element in enumerate(_children(root, "object"), start=1):
        texts, boxes = _texts(element), _children(element, "bndbox")
        if not texts.get("name") or not boxes:
            lacking = "<name>" if boxes else "<bndbox>"
            raise BadSample("incomplete object", f"object {number} has no {lacking}")
        if len(boxes) > 1:
            repairs["object with several boxes, read as one object each"] += 1
        difficult = texts.get("difficult", "").lower() in ("1", "1.0", "true", "yes")
        objects += (Object(texts["name"], difficult, _corners(box, number)) for box in boxes)

    sides = next(map(_texts, _children(root, "size")), {})
    height, width = (_number(sides.get(side, "")) for side in ("height", "width"))
    size = (round(height), round(width)) if height and width else None
    return Annotation(_texts(root).get("filename", ""), size, objects)


def class_names(data: bytes) -> set[str]:
    """The objects' names, for less work than parsing everything."""
    return {_texts(each).get("name", "") for each in _children(_root(data), "object")} - {""}


def _root(data: bytes) -> etree._Element:
    parser = etree.XMLParser(remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadSample("broken XML", error.msg if data.strip() else "the file is empty") from error
    if _plain(root.tag) != "annotation":
        raise BadSample(
            "not a VOC annotation", f"its root is <{_plain(root.tag)}>, not <annotation>"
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


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _plain(tag: object) -> str:
    """A tag without its namespace and capitals."""
    return str(tag).rpartition("}")[2].lower()


def _children(parent: etree._Element, tag: str) -> list[etree._Element]:
    return [child for child in parent if _plain(child.tag) == tag]


def _texts(parent: etree._Element) -> dict[str, str]:
    return {_plain(child.tag): (child.text or "").strip() for child in parent}
