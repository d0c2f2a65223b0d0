"""Which keys belong to a split."""

import re
from collections.abc import Container
from posixpath import splitext

from ocl_ops.errors import SourceError
from ocl_ops.sources.voc.layout import IMAGE_SUFFIXES, Layout, is_system_file
from ocl_ops.sources.voc.text import read_lines

# An id, then a number: 1, 0 or -1 in a class's list, and a person's number in Layout's or Action's.
_NUMBERED = re.compile(r"(?P<id>.*\S)\s+(?P<number>-?\d+)")


def split_keys(layout: Layout, split: str) -> list[str]:
    """The keys in a list under ImageSets, each once. They need not have files."""
    sets = next((n for n in layout.folder.folders() if n.lower() == "imagesets"), "ImageSets")
    files = (layout.folder / sets).files(recursive=True)
    lists = [n.removesuffix(".txt") for n in files if n.endswith(".txt") and not is_system_file(n)]
    asked = split.removesuffix(".txt")
    for name in (asked, f"Main/{asked}", f"Segmentation/{asked}"):
        if name in lists:
            file = f"{sets}/{name}.txt"
            keys = (_key_of(line, layout.entries) for line in read_lines(layout.folder, file))
            if listed := [key for key in dict.fromkeys(keys) if key is not None]:
                return listed
            raise SourceError(f"{layout.folder.join(file)} lists no images. Choose another split.")
    if in_subfolder := [key for key in layout.entries if key.startswith(f"{split}/")]:
        return in_subfolder

    choices = [name for name in lists if "_" not in name] or lists
    choices += sorted({key.partition("/")[0] for key in layout.entries if "/" in key})
    remedy = f"Choose from {', '.join(choices[:20])}" if choices else "It has none; leave it out"
    raise SourceError(f"{layout.folder} has no split {split!r}. {remedy}.")


def _key_of(line: str, keys: Container[str]) -> str | None:
    """The key on a line, or None if the line is a comment or says "not of this class"."""
    if line in keys:  # An id may itself end in a space and a number.
        return line
    if line.startswith("#"):
        return None
    if match := _NUMBERED.fullmatch(line):
        return None if match["number"] == "-1" else _key_of(match["id"], keys)
    name = line.strip('"').replace("\\", "/")
    stem, suffix = splitext(name)
    parts = (stem if suffix.lower() in IMAGE_SUFFIXES and name not in keys else name).split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))  # Some lists hold paths.
    return next((tail for tail in tails if tail in keys), "/".join(parts))
