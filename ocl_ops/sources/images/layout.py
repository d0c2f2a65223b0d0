"""Pair the images of a folder with the files of the same name in others. None is opened here."""

import re
from collections import defaultdict
from posixpath import basename
from typing import NamedTuple

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.sources.folders import IMAGE_SUFFIXES, files_below
from ocl_ops.sources.labels import IMAGE_FOLDER, LABEL_FOLDER

_ADDED_TO_NAME = re.compile(r"[_. -](mask|label|gt|seg(mentation)?|flow)$", re.I)


class Listing(NamedTuple):
    """`files` maps each key to the names that have it, and `sizes` each name to its bytes."""

    folder: Folder
    files: dict[str, list[str]]
    sizes: dict[str, int]

    @classmethod
    def of(cls, folder: Folder, suffixes: tuple[str, ...], what: str) -> "Listing":
        if not folder.exists():
            raise SourceError(f"{folder} does not exist. Name the folder that holds the {what}.")
        if folder.is_file():
            raise SourceError(f"{folder} is a file. Name the folder that holds the {what}.")
        sizes, files = {}, defaultdict(list)
        for key, name, size in files_below(folder, suffixes):
            files[key].append(name)
            sizes[name] = size
        if not files:
            raise SourceError(f"{folder} holds no {what} ({' '.join(suffixes)}). Check the path.")
        return cls(folder, dict(files), sizes)

    def bytes(self, key: str) -> int:
        return sum(self.sizes[name] for name in self.files.get(key, ()))

    def named_as(self, images: "Listing") -> "Listing":
        """With "a_mask" under the key "a", unless the images are named that way too."""
        if self.files.keys() & images.files.keys():
            return self
        files: dict[str, list[str]] = defaultdict(list)
        for key, names in self.files.items():
            files[_ADDED_TO_NAME.sub("", key)] += names
        return self._replace(files=dict(files))

    def without(self, other: "Listing") -> "Listing":
        """Less the files of another listing that lies in, or is, this one's folder."""
        theirs = {other.folder.join(name) for names in other.files.values() for name in names}
        own = {
            k: [n for n in v if self.folder.join(n) not in theirs] for k, v in self.files.items()
        }
        return self._replace(files={key: names for key, names in own.items() if names})


def images_and_label_maps(everything: Listing) -> tuple[Listing, Listing | None]:
    """Tell a folder such as masks/ from the images beside it, which would pass for two classes."""
    stems = defaultdict(set)  # Each folder of the top two levels -> the keys below it.
    for key in everything.files:
        folders = key.split("/")[:-1]
        for depth in range(1, min(len(folders), 2) + 1):
            stems["/".join(folders[:depth])].add(key.split("/", depth)[-1])

    def holds_label_maps(name: str) -> bool:
        files = (everything.files[f"{name}/{key}"][0] for key in stems[name])
        return bool(LABEL_FOLDER.fullmatch(basename(name))) and not any(map(_is_jpeg, files))

    def mostly_match(images: str, labels: str) -> bool:
        matching = sum(_ADDED_TO_NAME.sub("", key) in stems[images] for key in stems[labels])
        return matching > len(stems[labels]) / 2

    pairs = [
        (images, labels)
        for labels in filter(holds_label_maps, stems)
        for images in stems
        if IMAGE_FOLDER.fullmatch(basename(images)) and mostly_match(images, labels)
    ]
    if not pairs:
        return everything, None
    folder, (images, labels) = everything.folder, pairs[0]
    if len(pairs) > 1 or sum(len(stems[name]) for name in pairs[0]) < len(everything.files):
        raise SourceError(
            f"{folder / labels} looks like the label maps of {folder / images}. Name the images' "
            "folder and pass label_maps= (--label-maps), or pass labels='folders' if it is a class."
        )
    return (
        Listing.of(folder / images, IMAGE_SUFFIXES, "images"),
        Listing.of(folder / labels, IMAGE_SUFFIXES, "label maps"),
    )


def _is_jpeg(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg"))
