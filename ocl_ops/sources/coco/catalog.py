"""Join a dataset's JSON files into one small entry per image."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ocl_ops.arrays import Size
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.ops.coco_classes import FIRST_STUFF, OTHER
from ocl_ops.sources.coco.document import Document, Packed, id_text
from ocl_ops.sources.coco.pictures import Finder, Found, clean_path
from ocl_ops.sources.text import nfc

Role = Literal["objects", "stuff", "panoptic"]


class ImageLabels(NamedTuple):
    """What the JSON file `source` says of one image, and that image's panoptic PNG."""

    role: Role
    source: str
    text: Packed
    picture: Folder | None


@dataclass(slots=True)
class CocoImage:
    """`size` is as the JSON declares it. `fault` is why the image must be set aside, in detail."""

    key: str
    file: str
    image_id: str
    size: Size | None
    bytes: int
    labels: list[ImageLabels] = field(default_factory=list)
    fault: tuple[str, str] | None = None


def list_images(
    documents: Sequence[Document], images: PathLike | None, repairs: Counter[str]
) -> tuple[Folder, list[CocoImage]]:
    """The folder that the images share, and each with its annotations, which leave `documents`."""
    given = None if images is None else Folder.at(images, reading=True)
    if given and (given.is_file() or not given.exists()):
        raise SourceError(f"{given} is not a folder. Name the folder that holds the images.")
    finder = Finder()
    places = [
        finder.images(each.file, list(dict.fromkeys(i.name for i in each.images)), given)
        for each in documents
    ]
    folder = _common_folder(places)
    entries: dict[str, CocoImage] = {}
    for document, role, found in zip(documents, roles_of(documents), places, strict=True):
        names = list(dict.fromkeys(document.pictures.values()))
        maps = finder.panoptic_maps(document.file, names) if names else None
        _add_entries(entries, document, role, found, maps, folder, repairs)
    stems = Counter(entry.key for entry in entries.values())
    for entry in entries.values():
        if stems[entry.key] > 1:  # a.jpg and a.png
            entry.key = entry.file
    return folder, [entries[file] for file in sorted(entries)]


def roles_of(documents: Sequence[Document]) -> list[Role]:
    """Stuff and panoptic files give the objects only where no other file does."""

    def role(document: Document) -> Role:
        ids = {category.id for category in document.categories}
        if document.pictures:
            return "panoptic"
        named_so = "stuff" in re.findall("[a-z]+", document.file.stem.lower())
        return "stuff" if named_so or ids == set(range(FIRST_STUFF, OTHER + 1)) else "objects"

    roles = [role(document) for document in documents]
    pairs = zip(documents, roles, strict=True)
    if any(role == "panoptic" or (role == "objects" and each.used) for each, role in pairs):
        return roles
    return ["objects"] * len(roles)


def _common_folder(places: Sequence[Found]) -> Folder:
    first = places[0].folder
    if any(not place.folder.fs.equals(first.fs) for place in places):
        raise SettingError("The images are on several file systems. Read each file by itself.")
    return replace(first, path=posixpath.commonpath([place.folder.path for place in places]))


def _add_entries(
    entries: dict[str, CocoImage],
    document: Document,
    role: Role,
    found: Found,
    maps: Found | None,
    root: Folder,
    repairs: Counter[str],
) -> None:
    """Files join on the image's path, since separate exports number their images differently."""
    below = found.folder.path.removeprefix(root.path).strip("/")
    source = str(document.file)
    by_id: dict[str, CocoImage] = {}
    seen = set()
    for image in document.images:
        name, id_ = image.name, id_text(image.id)
        path, size = found.files.get(name, (clean_path(name), 0))
        file = f"{below}/{path}" if below else path
        key = nfc(posixpath.splitext(file)[0])
        entry = entries.setdefault(file, CocoImage(key, file, id_, image.size, size))
        if file in seen:
            repairs["image listed twice, read once"] += 1
        seen.add(file)
        if not name or image.id is None:
            entry.fault = "corrupt annotation", f"an image in {source} has no id or no file_name"
        elif name not in found.files:
            outside = path.startswith(("/", "../")) or ":/" in path
            cause = "file_name outside the dataset's folder" if outside else "missing image"
            entry.fault = cause, f"{document.file.name} names it"
        elif path != clean_path(name):
            repairs["file_name with other folders or case, found by its last parts"] += 1
        if image.id is not None and (other := by_id.setdefault(id_, entry)) is not entry:
            detail = f"{other.file} and {file} both have the id {id_} in {document.file.name}"
            entry.fault = other.fault = "two images with one id", detail
        if text := document.annotations.pop(id_, None):
            picture = None
            if maps and id_ in document.pictures:
                png, png_bytes = maps.files.get(document.pictures[id_], ("", 0))
                picture, entry.bytes = maps.folder / png, entry.bytes + png_bytes
                if not png:
                    detail = f"{document.pictures[id_]!r} is not in {maps.folder}"
                    entry.fault = entry.fault or ("missing mask", detail)
            entry.labels.append(ImageLabels(role, source, text, picture))
            entry.bytes += text.size
