"""Index one JSON file. Annotations are only sorted by image here; tasks parse their numbers."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Raw, Struct

from ocl_ops.errors import SourceError
from ocl_ops.sources.coco.layout import JsonFile

Id = int | float | str | None

MAX_JSON_BYTES = 16 << 30  # Objects365, the largest in common use, has about 6 GB.
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')
_CONTENT = re.compile(rb"\d")
_ZSTD = pa.Codec("zstd", 1)


class Packed(NamedTuple):
    """Compressed text. The driver holds all of it, and Ray holds a copy."""

    data: bytes
    size: int

    @classmethod
    def of(cls, text: bytes) -> "Packed":
        return cls(_ZSTD.compress(text).to_pybytes(), len(text))

    def unpack(self) -> bytes:
        text: bytes = _ZSTD.decompress(self.data, self.size, asbytes=True)
        return text


class ImageRecord(Struct, gc=False):
    id: Id = None
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no other name.
    height: Any = None
    width: Any = None


class Category(Struct):
    id: int | float | str
    name: str | int | float | None = None
    keypoints: list[str | int] | None = None


class _Top(Struct):
    images: list[ImageRecord]
    annotations: list[Raw] | None = None
    categories: list[Category] | None = None


class _Outline(Struct, gc=False):
    """What the driver needs of an annotation. A Raw is a view of the text, and empty if absent."""

    image_id: Id = None
    category_id: Id = None
    file_name: str | None = None
    segmentation: Raw = Raw()
    keypoints: Raw = Raw()
    caption: Raw = Raw()
    bbox: Raw = Raw()
    segments_info: list["_Outline"] | None = None


@dataclass
class Document:
    """Ids are keys as `id_text` gives them.

    Attributes:
        annotations: Image id -> the text of a JSON list of its annotations.
        pictures: Image id -> the name of its panoptic PNG.
        used: How many annotations each category has.
        points: Category -> the most keypoints that one of its annotations has.
    """

    file: JsonFile
    images: list[ImageRecord]
    categories: list[Category]
    annotations: dict[str, Packed] = field(default_factory=dict)
    pictures: dict[str, str] = field(default_factory=dict)
    used: Counter[str] = field(default_factory=Counter)
    points: dict[str, int] = field(default_factory=dict)
    has_masks: bool = False
    has_captions: bool = False


def id_text(id_: Id) -> str:
    """The same for 2, 2.0 and "2"."""
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_)


def read_document(file: JsonFile, repairs: Counter[str]) -> Document:
    with file.folder.open(file.name) as opened:
        if opened.size() > MAX_JSON_BYTES:
            raise SourceError(f"{file} has more than {MAX_JSON_BYTES:,} bytes. Split it.")
        data = opened.read()
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        return _index(file, _parse(data), repairs)
    except msgspec.ValidationError as error:
        raise SourceError(
            f"{file} is not COCO annotations: {error}. Expected an object with lists of images, "
            "annotations and categories."
        ) from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SourceError(
            f"{file} is not valid JSON: {error}. Export it again, as UTF-8."
        ) from error


def _parse(data: bytes) -> _Top:
    try:
        return msgspec.json.decode(data, type=_Top)
    except msgspec.DecodeError:
        if b"NaN" not in data and b"Infinity" not in data:
            raise
    # Python's json module writes these two, though JSON has neither.
    return msgspec.json.decode(_STRING_OR_NAN.sub(lambda m: m[1] or b"null", data), type=_Top)


def _index(file: JsonFile, top: _Top, repairs: Counter[str]) -> Document:
    if not top.images:
        raise SourceError(f"{file} lists no images. Export it again.")
    document = Document(file, top.images, top.categories or [])
    owners = _owners(top.images)
    by_image: dict[str, list[Raw]] = defaultdict(list)
    decode = msgspec.json.Decoder(_Outline).decode
    for number, text in enumerate(top.annotations or ()):
        try:
            outline = decode(text)
        except msgspec.ValidationError as error:
            raise msgspec.ValidationError(f"in annotations[{number}], {error}") from None
        if (owner := owners.get(id_text(outline.image_id))) is None:
            repairs["annotation of an image that is not listed, dropped"] += 1
            continue
        by_image[owner].append(text)
        _note(document, owner, outline)
    for id_, texts in by_image.items():
        document.annotations[id_] = Packed.of(msgspec.json.encode(texts))
    return document


def _owners(images: list[ImageRecord]) -> dict[str, str]:
    """Each way to refer to an image -> its id. The number 7 also finds the image "007"."""
    ids = [id_text(image.id) for image in images if image.id is not None]
    unpadded = {id_.lstrip("0") or "0": id_ for id_ in ids if id_[:1] == "0" and id_.isdecimal()}
    return unpadded | {id_: id_ for id_ in ids}


def _note(document: Document, owner: str, outline: _Outline) -> None:
    if outline.segments_info is not None:
        document.pictures[owner] = outline.file_name or ""
        ids = (segment.category_id for segment in outline.segments_info)
        document.used.update(id_text(id_) for id_ in ids if id_ is not None)
        return
    if outline.caption:
        document.has_captions = True
        if not (outline.bbox or outline.segmentation):
            return
    if outline.category_id is not None:
        category = id_text(outline.category_id)
        document.used[category] += 1
        if _CONTENT.search(outline.keypoints):
            count = (bytes(outline.keypoints).count(b",") + 1) // 3
            document.points[category] = max(document.points.get(category, 0), count)
    if not document.has_masks:
        document.has_masks = bool(_CONTENT.search(outline.segmentation))
