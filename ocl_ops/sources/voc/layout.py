"""Find a VOC dataset's folder, and pair its files by name. No file is opened here."""

from dataclasses import dataclass, field

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.sources.folders import IMAGE_SUFFIXES, base_name, files_below, is_system_file

_IMAGE_FOLDERS = ("jpegimages", "images")


@dataclass(slots=True)
class Entry:
    """The files that share a key, relative to the dataset's folder. Each list should have one."""

    key: str
    images: list[str] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)
    instance_maps: list[str] = field(default_factory=list)
    class_maps: list[str] = field(default_factory=list)
    bytes: int = 0


@dataclass(frozen=True)
class Layout:
    """`image_folder` is "" where the images lie in the dataset's folder itself."""

    folder: Folder
    image_folder: str
    entries: dict[str, Entry]


def find_layout(root: Folder) -> Layout:
    folder = _dataset_folder(root)
    subfolders = {name.lower(): name for name in folder.folders()}
    image_folder = next((subfolders[name] for name in _IMAGE_FOLDERS if name in subfolders), "")
    if not image_folder and "annotations" in subfolders:
        raise SourceError(f"{folder} has annotations but no JPEGImages or images folder. Add one.")
    places = {
        "images": (image_folder, IMAGE_SUFFIXES),
        "annotations": (subfolders.get("annotations", image_folder), (".xml",)),
        "instance_maps": (subfolders.get("segmentationobject"), IMAGE_SUFFIXES),
        "class_maps": (subfolders.get("segmentationclass"), IMAGE_SUFFIXES),
    }
    entries: dict[str, Entry] = {}
    found = set()
    for role, (place, suffixes) in places.items():
        for key, name, size in () if place is None else files_below(folder / place, suffixes):
            entry = entries.setdefault(key, Entry(key))
            getattr(entry, role).append(f"{place}/{name}" if place else name)
            entry.bytes += size
            found.add(role)
    if "images" not in found:
        raise SourceError(f"{folder / image_folder} holds no images. Check the path.")
    if len(found) == 1:
        raise SourceError(
            f"{folder} has images but no VOC labels. Expected Annotations/*.xml or "
            "SegmentationObject/*.png."
        )
    return Layout(folder, image_folder, dict(sorted(entries.items())))


def _dataset_folder(root: Folder) -> Folder:
    if root.is_file():
        raise SourceError(f"{root} is a file. Unpack it if it is an archive, and name the folder.")
    if not root.exists():
        raise SourceError(f"{root} does not exist. Name the folder that holds the VOC dataset.")
    found = _datasets_in(root)
    if len(found) > 1:
        names = ", ".join(map(str, found))
        raise SourceError(f"{root} holds several datasets: {names}. Name one of them.")
    if found:
        return found[0]
    if base_name(root).lower() in (*_IMAGE_FOLDERS, "annotations") and not all(
        _holds(root, suffixes) for suffixes in (IMAGE_SUFFIXES, (".xml",))
    ):
        raise SourceError(f"{root} is only part of a dataset. Name the folder above it.")
    for folder in (root, *(root / name for name in root.folders() if not is_system_file(name))):
        if _holds(folder, (".xml",)) and _holds(folder, IMAGE_SUFFIXES):
            return root
    raise SourceError(
        f"{root} is not a VOC dataset. Expected VOCdevkit, or JPEGImages with Annotations, or "
        "images with XML files beside them."
    )


def _datasets_in(folder: Folder) -> list[Folder]:
    names = {name.lower(): name for name in folder.folders()}
    if "jpegimages" in names:
        return [folder]
    below = [
        found
        for name in names
        if name.startswith("voc")
        for found in _datasets_in(folder / names[name])
    ]
    return below or ([folder] if names.keys() & {"images", "annotations"} else [])


def _holds(folder: Folder, suffixes: tuple[str, ...]) -> bool:
    return any(name.lower().endswith(suffixes) for name in folder.files())
