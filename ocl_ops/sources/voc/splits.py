"""Which keys belong to a split."""

import re
from posixpath import splitext

from ocl_ops.errors import SourceError
from ocl_ops.sources.folders import IMAGE_SUFFIXES
from ocl_ops.sources.splits import read_split_list
from ocl_ops.sources.voc.layout import Layout

# An id, then a number: 1, 0 or -1 in a class's list, and a person's number in Layout's or Action's.
_NUMBERED = re.compile(r"(?P<id>.*\S)\s+(?P<number>-?\d+)")


def split_keys(layout: Layout, split: str) -> list[str]:
    """The keys in a list under ImageSets, each once. They need not have files."""
    name, lines = read_split_list(layout.folder, split, layout.entries)
    if not (keys := lines if name is None else _keys_in(lines, layout, name)):
        raise SourceError(f"The list {name} in {layout.folder} marks no image. Choose another.")
    return keys


def _keys_in(lines: list[str], layout: Layout, list_name: str) -> list[str]:
    known = layout.entries
    # Where ids themselves end in a space and a number, a lone number is no flag.
    ids_end_in_numbers = any(line in known and _NUMBERED.fullmatch(line) for line in lines)
    counts_people = list_name.startswith(("Layout/", "Action/"))
    keys = []
    for line in lines:
        flag = None
        while line not in known and not ids_end_in_numbers and (match := _NUMBERED.fullmatch(line)):
            if not counts_people and (flag or match["number"] not in ("1", "0", "-1")):
                break
            line, flag = match["id"], flag or match["number"]
        if flag != "-1" and (line in known or not line.startswith("#")):
            keys.append(line if line in known else _key_of_path(line, layout))
    return list(dict.fromkeys(keys))


def _key_of_path(line: str, layout: Layout) -> str:
    """Some lists quote their ids, or hold the images' paths."""
    path = line.strip('"').replace("\\", "/")
    if layout.image_folder:
        path = f"/{path}".rpartition(f"/{layout.image_folder}/")[2].removeprefix("/")
    stem, suffix = splitext(path)
    return stem if suffix.lower() in IMAGE_SUFFIXES and path not in layout.entries else path
