"""Find the files beside a folder's images that hold their labels, so that none is left out."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from ocl_ops.errors import BadSample, SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.sources.folders import IMAGE_SUFFIXES
from ocl_ops.sources.images.tables import TABLE_SUFFIXES, names_images
from ocl_ops.sources.listing import FileFinder, stem_of, with_suffix
from ocl_ops.sources.text import as_text

_FILES_TRIED, _GLIMPSE = 20, 1 << 16
_READERS = {
    ".txt": "read_yolo if they are YOLO's",
    ".xml": "read_voc if they are VOC's",
    ".json": "read_coco or read_labelme if they are in that format",
    ".jsonl": "read_huggingface if they are in that format",
}


def find_tables(
    root: Folder, files: Mapping[str, int], images: Collection[str], *, has_maps: bool
) -> list[str]:
    """The tables that label these images. Labels in any other form are a SourceError.

    Beside maps, a text or JSON file for each image is what the map was drawn from.
    """
    texts = with_suffix(files, *TABLE_SUFFIXES, *_READERS)
    if not texts:
        return []
    stems = set(map(stem_of, images))
    own = {name for name in with_suffix(texts, *_READERS) if stem_of(name) in stems}
    # A Kaggle competition's sample of a submission names the test images, with made-up labels.
    texts = [name for name in texts if name not in own and "submission" not in name.lower()]
    texts.sort(key=lambda name: name.count("/"))
    unread = [name for name in sorted(own) if files[name] and (name[-4:] == ".xml" or not has_maps)]
    documents = [] if has_maps else with_suffix(texts, ".xml", ".json", ".jsonl")[:_FILES_TRIED]
    if unread := unread or [name for name in documents if _mentions(_head(root, name), stems)]:
        reader = _READERS["." + unread[0].lower().rpartition(".")[2]]
        raise SourceError(
            f"{root} has labels in files such as {unread[0]}, which would be lost. Use {reader}, "
            "or pass labels=None (--labels none) to leave them out."
        )

    find, tables, misses = FileFinder(images), [], 0
    for name in with_suffix(texts, *TABLE_SUFFIXES):
        if names_images(_head(root, name), find):
            tables.append(name)
        elif (misses := misses + 1) > _FILES_TRIED:
            break
    return tables


def _head(root: Folder, name: str) -> str:
    """The start of a file, less what is not text: reading all of it reports that."""
    with suppress(FileNotFoundError), root.open(name) as file:
        data = file.read(_GLIMPSE)
        with suppress(BadSample):
            return as_text(data)
        return str(data.decode(errors="ignore"))
    return ""


def _mentions(text: str, stems: set[str]) -> bool:
    # A short word without a suffix could be any number in the file.
    words = re.findall(r"[\w.-]+", text)
    telling = (word for word in words if word.lower().endswith(IMAGE_SUFFIXES) or len(word) > 5)
    return any(word in stems or stem_of(word) in stems for word in telling)
