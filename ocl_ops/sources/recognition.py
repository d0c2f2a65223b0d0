"""Tell a source's format from its files."""

import re
from posixpath import dirname, splitext

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.sources.coco.layout import is_coco
from ocl_ops.sources.folders import IMAGE_SUFFIXES, base_name, is_system_file
from ocl_ops.sources.tfrecord.records import is_tfrecord
from ocl_ops.sources.video.layout import VIDEO_SUFFIXES, is_davis
from ocl_ops.sources.webdataset.tar import TAR_NAME, is_webdataset

_VOC_FOLDERS = {"segmentationobject", "segmentationclass"}
_FILES_TRIED = 20


def recognise(location: Folder) -> str:
    """One of "voc", "coco", "tfrecord", "webdataset", "video" and "images".

    A folder is plain images only if nothing in it looks like their labels, which would be lost.
    """
    if not location.exists():
        return _by_name(location)
    if location.is_file():
        names = [base_name(location)]
    else:
        names = [name for name in location.files(recursive=True) if not is_system_file(name)]
    images, videos = (_with_suffix(names, each) for each in (IMAGE_SUFFIXES, VIDEO_SUFFIXES))
    voc_masks = any(_VOC_FOLDERS.intersection(name.lower().split("/")[:-1]) for name in images)
    stems = {_stem(name) for name in (*images, *videos)}
    xml = _with_suffix(names, (".xml",))
    voc = voc_masks or any(not stems or _stem(name) in stems for name in xml)
    if is_coco(location):
        if voc:
            raise SourceError(
                f"{location} holds both VOC and COCO labels. Name the folder or file of one, or "
                "choose with --format."
            )
        return "coco"
    if voc:
        if xml:
            _check_not_above(location, xml[0])
        return "voc"
    if is_tfrecord(location):
        return "tfrecord"
    if is_webdataset(location):
        return "webdataset"
    if is_davis(location) or (videos and len(videos) >= len(images)):
        return "video"
    if not images or location.is_file():
        raise SourceError(
            f"{location} is not a dataset of a known format. Expected VOC, COCO, TFRecord, "
            "WebDataset, videos, or a folder of images; unpack a zip file first."
        )
    if videos:
        raise SourceError(f"{location} holds both images and videos. Choose with --format.")
    _check_no_labels(location, names, stems)
    return "images"


def _by_name(location: Folder) -> str:
    """A glob or a brace range exists under no name of its own."""
    name = base_name(location).lower()
    is_pattern = any(sign in location.path for sign in "*?[{")
    if is_pattern and name.endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".json", ".xml")):
        raise SourceError(f"{location} is a pattern, and only archives take one. Name the folder.")
    if is_pattern:
        return "webdataset" if TAR_NAME.search(name) else "tfrecord"
    raise SourceError(f"{location} does not exist. Check the path.")


def _check_not_above(folder: Folder, xml: str) -> None:
    below = [part.lower() for part in xml.split("/")[:-1]]
    if len(below) > 1 and not below[0].startswith(("voc", "annotations", "images", "jpegimages")):
        raise SourceError(
            f"{folder} has datasets further down, such as that of {xml}. Name the folder of one."
        )


def _check_no_labels(folder: Folder, names: list[str], stems: set[str]) -> None:
    for name in _with_suffix(names, (".json",))[:_FILES_TRIED]:
        if _stem(name) not in stems and is_coco(folder / name):
            raise SourceError(
                f"{folder} has a COCO dataset further down, in {dirname(name)}. Name its folder or "
                f"its file, {folder / name}; or pass --format images to leave the labels out."
            )
    sidecars = [n for n in _with_suffix(names, (".txt", ".json", ".xml")) if _stem(n) in stems]
    tables = _with_suffix(names, (".csv", ".tsv", ".xml", ".json", ".jsonl"))[:_FILES_TRIED]
    sidecars += [name for name in tables if _names_images(folder, name, stems)]
    if sidecars:
        raise SourceError(
            f"{folder} has labels in a format that is not read here, such as {sidecars[0]}. Export "
            "them as COCO or VOC, or pass --format images to leave them out."
        )


def _names_images(folder: Folder, name: str, stems: set[str]) -> bool:
    with folder.open(name) as file:
        words = re.findall(r"[\w.-]+", file.read(1 << 16).decode(errors="ignore"))
    # A short word without a suffix could be any number in the file.
    telling = (word for word in words if word.lower().endswith(IMAGE_SUFFIXES) or len(word) > 5)
    return any(word in stems or _stem(word) in stems for word in telling)


def _with_suffix(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _stem(name: str) -> str:
    return splitext(name.rpartition("/")[2])[0]
