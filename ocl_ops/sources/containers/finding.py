"""From paths, folders, globs and brace ranges to files, and how to share those out."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import filter as filter_names
from typing import TypeVar

from ocl_ops.errors import SettingError, SourceError
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.folders import base_name, is_system_file, parent

T = TypeVar("T")
Paths = PathLike | Iterable[PathLike]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_FILES = 1_000_000
_FEWEST_PIECE_BYTES, _MOST_PIECE_BYTES, _PIECES_WANTED = 4 << 20, 64 << 20, 8


def find_containers(
    paths: Paths, belongs: Callable[[Container], bool], what: str
) -> list[Container]:
    """The files that paths, globs and brace ranges name; of a folder, those that belong."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    places = (place for path in given for place in _places(os.fspath(path)))
    named = (file for place in places for file in _files_at(place, belongs, what))
    found = {file.root.join(file.name): file for file in named}
    if not found:
        raise SettingError(f"No paths were given. Name at least one {what} file.")
    files = list(found.values())
    if len({file.root.fs.type_name for file in files}) > 1:
        raise SettingError("The paths are on different file systems. Read each alone, and union.")
    shared = os.path.commonpath([os.path.dirname(path) for path in found])
    root = replace(files[0].root, path=shared)
    return [
        Container(root, path[len(shared) :].lstrip("/"), found[path].size) for path in sorted(found)
    ]


def containers_in(location: Folder) -> list[Container]:
    """A file itself, or all the files below a folder."""
    info = location.fs.get_file_info(location.path)
    if info.is_file:
        return [Container(parent(location), base_name(location), info.size)]
    files = location.files(recursive=True).items()
    return [Container(location, name, size) for name, size in files if not is_system_file(name)]


def in_split(files: Sequence[Container], split: str | None) -> list[Container]:
    """The files whose name, or folder, holds the split's name as a word."""
    if split is None:
        return list(files)
    word = re.escape(split)
    # From TensorFlow Datasets' own naming to any word, so that "train" is not "train_extra".
    for pattern in (rf"-{word}\.tfrecord", rf"(^|/){word}[./-]", rf"(?<![^\W_]){word}(?![^\W\d_])"):
        if chosen := [file for file in files if re.search(pattern, file.name)]:
            return chosen
    kinds = sorted({re.sub(r"\d{2,}", "*", file.name) for file in files})
    raise SettingError(
        f"{files[0].root} has no file with {split!r} in its name. It has {', '.join(kinds[:8])}. "
        "Choose another split, or none."
    )


def place_of(files: Sequence[Container]) -> str:
    """For a message about all of them."""
    return str(files[0] if len(files) == 1 else files[0].root)


def piece_bytes(files: Sequence[Container]) -> dict[str, int]:
    """By name, how long a file's pieces should be, so that a few large ones fill all cores."""
    share = max(sum(file.size for file in files) // _PIECES_WANTED, _FEWEST_PIECE_BYTES)
    piece = min(share, _MOST_PIECE_BYTES)
    return {file.name: file.size if file.size <= 1.25 * share else piece for file in files}


def expand_braces(text: str) -> list[str]:
    """As a shell does, for `{000..123}` and `{a,b}`."""
    match = _BRACES.search(text)
    if not match:
        return [text]
    first, last, listed = match.groups()
    tails = expand_braces(text[match.end() :])
    if first and (int(last) - int(first)) * len(tails) >= _MOST_FILES:
        raise SettingError(f"{match[0]} names more than {_MOST_FILES:,} files. Check the range.")
    width = len(first) if first and first.startswith("0") else 0
    numbers = range(int(first), int(last) + 1) if first else ()
    choices = listed.split(",") if listed else [f"{number:0{width}}" for number in numbers]
    return [text[: match.start()] + choice + tail for choice in choices for tail in tails]


def _places(text: str) -> Iterator[Folder]:
    """What exists under a name is taken as it is, even if the name looks like a pattern."""
    if "://" not in text and (literal := Folder.at(text, reading=True)).exists():
        yield literal
        return
    for name in expand_braces(text) or [text]:
        # In a URL, "?" begins the options.
        path, mark, options = name.partition("?") if "://" in name else (name, "", "")
        magic = re.search(r"[^/]*[*?[]", path)
        if not magic:
            yield Folder.at(name, reading=True)
            continue
        base = Folder.at(path[: magic.start()] + mark + options, reading=True)
        pattern = path[magic.start() :]
        if not (matches := list(_matching(base, pattern.split("/")))):
            raise SourceError(f"Nothing matches {base / pattern}. Check the pattern.")
        yield from matches


def _matching(base: Folder, parts: list[str]) -> Iterator[Folder]:
    if not parts or parts == [""]:
        yield base
        return
    if base.is_file():
        return
    folders = [name for name in base.folders() if not is_system_file(name)]
    if parts[0] == "**":
        yield from _matching(base, parts[1:])
        for name in folders:
            yield from _matching(base / name, parts)
        return
    for name in filter_names([*folders, *base.files()], parts[0]):
        if not is_system_file(name):
            yield from _matching(base / name, parts[1:])


def _files_at(place: Folder, belongs: Callable[[Container], bool], what: str) -> list[Container]:
    if place.is_file():
        return containers_in(place)
    if not place.exists():
        raise SourceError(f"{place} does not exist. Check the path.")
    if not (files := list(filter(belongs, containers_in(place)))):
        raise SourceError(f"{place} holds no {what} files. Name the files, or their folder.")
    return files
