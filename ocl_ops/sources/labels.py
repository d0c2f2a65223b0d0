"""A class for each file, from its folder or its name; and folders that are splits."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ocl_ops.engine.files import Folder
from ocl_ops.errors import BadSample, SettingError, SourceError
from ocl_ops.fields.kinds import CANONICAL, Kinds

Labels = str | re.Pattern[str] | Sequence[str] | None

_SPLIT = re.compile(
    r"(.*[_-])?(train(ing|val)?|val(id(ation)?)?|test(ing)?|dev|eval)[_-]?\d*", re.I
)


class Classes(NamedTuple):
    """`found` holds, for each key, the names that it could have. Ids count from 0."""

    names: list[str]
    found: dict[str, list[str]]

    @property
    def kinds(self) -> Kinds:
        kind = replace(CANONICAL["label"], class_names=tuple(enumerate(self.names)))
        return {"label": kind} if self.names else {}

    def choices(self) -> dict[str, dict[str, int]]:
        """Key -> the names that fit it, with their ids."""
        ids = {name: id_ for id_, name in enumerate(self.names)}
        return {key: {name: ids[name] for name in names} for key, names in self.found.items()}


def only_label(choices: dict[str, int], file: str) -> int:
    if not choices:
        raise BadSample("no class", "neither its folder nor its name gives one", file)
    if len(choices) > 1:
        raise BadSample("several classes", f"its name fits {' and '.join(choices)}", file)
    return next(iter(choices.values()))


def keys_in_split(keys: Collection[str], split: str | None, folder: Folder) -> list[str]:
    chosen = [key for key in keys if split is None or key.startswith(f"{split.rstrip('/')}/")]
    if not chosen:
        folders = sorted({key.partition("/")[0] for key in keys if "/" in key})
        remedy = f"Choose from {', '.join(folders[:20])}" if folders else "Leave it out"
        raise SourceError(f"{folder} has no sub-folder for the split {split!r}. {remedy}.")
    return chosen


def find_classes(keys: Collection[str], labels: Labels) -> Classes:
    """From all of a dataset's keys, so that every split has the same ids."""
    if labels is None or labels is False:  # type: ignore[comparison-overlap]
        return Classes([], {})
    if labels in ("auto", "folders"):
        found = {key: _class_folder(key) for key in keys}
        counts = Counter(name for names in found.values() for name in names)
        if labels == "auto" and (len(counts) < 2 or counts.total() <= len(keys) / 2):
            return Classes([], {})
    elif isinstance(labels, str | re.Pattern):
        pattern = _compiled(labels)
        found = {key: _matches(pattern, key.rpartition("/")[2]) for key in keys}
    else:
        if not isinstance(labels, Sequence) or not 0 < len(set(labels)) == len(labels):
            raise SettingError(f"labels must be a pattern or distinct names, not {labels!r}.")
        return Classes(list(labels), {key: _names_in(key, labels) for key in keys})
    names = sorted({name for names in found.values() for name in names})
    if not names:
        raise SourceError(
            f"labels={labels!r} gives no file a class; {next(iter(keys))!r} is one. Give "
            "'folders', the class names, or a pattern that the file names match."
        )
    return Classes(names, found)


def _class_folder(key: str) -> list[str]:
    folders = key.split("/")[:-1]
    return folders[1:2] if folders and _SPLIT.fullmatch(folders[0]) else folders[:1]


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(f"labels={pattern!r} is not a regular expression: {error}.") from None


def _matches(pattern: re.Pattern[str], name: str) -> list[str]:
    """The first group or, without groups, each distinct match."""
    if pattern.groups:
        match = pattern.search(name)
        return [match[1]] if match and match[1] else []
    return [text for text in dict.fromkeys(pattern.findall(name)) if text]


def _names_in(key: str, names: Sequence[str]) -> list[str]:
    """A whole word beats part of one ("bus_cargo" is a bus), and a longer name one inside it."""
    text = key.rpartition("/")[2].casefold()
    inside = [name for name in names if name.casefold() in text]
    letter = r"[^\W\d_]"
    words = [
        n for n in inside if re.search(f"(?<!{letter}){re.escape(n.casefold())}(?!{letter})", text)
    ]
    fitting = words or inside
    return [n for n in fitting if not any(n != o and n.casefold() in o.casefold() for o in fitting)]
