"""Join a dataset's JSON files into one small entry per image. Nothing here needs Ray."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ocl_ops.arrays import Size
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.fields.kinds import IGNORE
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.ops.coco_classes import FIRST_STUFF, OTHER
from ocl_ops.sources.coco.categories import join_categories
from ocl_ops.sources.coco.document import Document, Id, ImageRecord, id_text, read_document
from ocl_ops.sources.coco.layout import find_files
from ocl_ops.sources.coco.pictures import Finder, Found, clean_path
from ocl_ops.sources.coco.sample import Entry, Labels, Role, SampleLoader


@dataclass(frozen=True)
class Catalog:
    """`loader(entry, repairs)` gives a sample. `repairs` is what indexing has mended."""

    entries: list[Entry]
    loader: SampleLoader
    repairs: Counter[str]


def make_catalog(
    annotations: PathLike | Sequence[PathLike],
    images: PathLike | None = None,
    split: str | None = None,
) -> Catalog:
    given = None if images is None else Folder.at(images, reading=True)
    if given and (given.is_file() or not given.exists()):
        raise SourceError(f"{given} is not a folder. Name the folder that holds the images.")
    repairs: Counter[str] = Counter()
    documents = [read_document(file, repairs) for file in find_files(annotations, split)]
    # Objects keep the order of the instances file, wherever it is in the list.
    documents.sort(key=lambda document: (not document.used, bool(document.points)))
    finder = Finder()
    places = [
        finder.images(each.file, list(dict.fromkeys(map(_name, each.images))), given)
        for each in documents
    ]
    roles = _roles(documents)
    loader = _loader(documents, roles, _common_folder(places), repairs)
    entries: dict[str, Entry] = {}
    for document, role, found in zip(documents, roles, places, strict=True):
        names = list(dict.fromkeys(document.pictures.values()))
        maps = finder.panoptic_maps(document.file, names) if names else None
        _add_entries(entries, document, role, found, maps, loader.folder, repairs)
    stems = Counter(entry.key for entry in entries.values())
    for entry in entries.values():
        if stems[entry.key] > 1:  # a.jpg and a.png
            entry.key = entry.file
    return Catalog([entries[file] for file in sorted(entries)], loader, +repairs)


def _name(image: ImageRecord) -> str:
    return image.file_name or "/".join((image.coco_url or "").split("/")[-2:])


def _roles(documents: Sequence[Document]) -> list[Role]:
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


def _loader(
    documents: Sequence[Document], roles: Sequence[Role], folder: Folder, repairs: Counter[str]
) -> SampleLoader:
    groups: dict[Role, list[Document]] = {}
    for document, role in zip(documents, roles, strict=True):
        if document.used or document.pictures or (document.categories and role != "stuff"):
            groups.setdefault(role, []).append(document)
    if "panoptic" in groups and not any(each.used for each in groups.get("objects", ())):
        groups.pop("objects", None)
    captions = any(document.has_captions for document in documents)
    if not groups and not captions:
        groups["objects"] = []
    categories = {role: join_categories(group, repairs) for role, group in groups.items()}
    with_class_maps = "panoptic" in groups and IGNORE not in dict(categories["panoptic"].names)
    if "panoptic" in groups and not with_class_maps:
        repairs[f"category with the id {IGNORE}, which means ignore, so no class_map is made"] += 1
    with_masks = any(each.has_masks for each in groups.get("objects", ()))
    with_masks |= "panoptic" in groups and "objects" not in groups
    with_text_ids = any(_is_text_id(image.id) for each in documents for image in each.images)
    return SampleLoader(folder, categories, with_masks, with_class_maps, captions, with_text_ids)


def _is_text_id(id_: Id) -> bool:
    """Whether an image's id is there, and is no int64."""
    return id_ is not None and (isinstance(id_, str) or id_ % 1 != 0 or abs(id_) >= 2**63)


def _common_folder(places: Sequence[Found]) -> Folder:
    first = places[0].folder
    if any(not place.folder.fs.equals(first.fs) for place in places):
        raise SettingError("The images are on several file systems. Read each file by itself.")
    return replace(first, path=posixpath.commonpath([place.folder.path for place in places]))


def _add_entries(
    entries: dict[str, Entry],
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
    by_id: dict[str, Entry] = {}
    seen = set()
    for image in document.images:
        name, id_ = _name(image), id_text(image.id)
        path, size = found.files.get(name, (clean_path(name), 0))
        file = f"{below}/{path}" if below else path
        key = posixpath.splitext(file)[0]
        entry = entries.setdefault(file, Entry(key, file, id_, _size(image), size))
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
            entry.labels.append(Labels(role, source, text, picture))
            entry.bytes += text.size


def _size(image: ImageRecord) -> Size | None:
    with suppress(TypeError, ValueError, OverflowError):
        size = int(float(image.height)), int(float(image.width))
        return size if min(size) > 0 else None
    return None
