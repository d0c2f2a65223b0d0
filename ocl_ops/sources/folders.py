"""A dataset's folders: which of their files count, and which belong to a split."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from posixpath import splitext

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Not read, but set aside by name rather than passed over.
)


def is_system_file(name: str) -> bool:
    """Whether a path is, or lies in, something that an operating system or editor leaves behind."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in name.split("/"))


def files_below(folder: Folder, suffixes: Collection[str]) -> Iterator[tuple[str, str, int]]:
    """For each file with such a suffix, in any case: its key, its path and its bytes."""
    for name, size in folder.files(recursive=True).items():
        key, suffix = splitext(name)
        if suffix.lower() in suffixes and not is_system_file(name):
            yield key, name, size


def parent(folder: Folder) -> Folder:
    above, slash, _ = folder.path.rpartition("/")
    return replace(folder, path=above or slash) if slash else folder


def base_name(folder: Folder) -> str:
    return folder.path.rpartition("/")[2]


def spelling(folder: Folder, name: str) -> str:
    """A sub-folder's name in the case that it has there; or as given, if there is none."""
    return next((found for found in folder.folders() if found.lower() == name.lower()), name)


def split_lists(folder: Folder) -> tuple[Folder, dict[str, str]]:
    """The ImageSets folder, and each list in it: a name such as "Main/val" -> its file."""
    sets = folder / spelling(folder, "ImageSets")
    return sets, {key: name for key, name, _ in files_below(sets, (".txt",))}


def keys_in_split(keys: Collection[str], split: str | None, folder: Folder) -> list[str]:
    """The keys below the split's sub-folder."""
    chosen = [key for key in keys if split is None or key.startswith(f"{split.rstrip('/')}/")]
    if not chosen:
        folders = sorted({key.partition("/")[0] for key in keys if "/" in key})
        remedy = f"Choose from {', '.join(folders[:20])}" if folders else "Leave it out"
        raise SourceError(f"{folder} has no sub-folder for the split {split!r}. {remedy}.")
    return chosen
