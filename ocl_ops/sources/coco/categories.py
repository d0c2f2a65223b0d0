"""One table of categories from those of several files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ocl_ops.errors import BadSample, SourceError
from ocl_ops.sources.coco.document import Document, Id, id_text

MAX_POINTS = 10_000  # A face mesh has about 500.


@dataclass(frozen=True)
class Categories:
    """Keys are ids as `id_text` gives them.

    Attributes:
        point_names: Every category's keypoints, each name once.
        columns: Where in `point_names` each of a category's keypoints goes.
    """

    numbers: dict[str, int]
    names: tuple[tuple[int, str], ...]
    point_names: tuple[str, ...]
    columns: dict[str, list[int]]

    def number(self, id_: Id) -> int:
        if id_ is None:
            raise BadSample("corrupt annotation", "an object has no category_id")
        return self.numbers[id_text(id_)]


def join_categories(documents: Sequence[Document], repairs: Counter[str]) -> Categories:
    names = _listed_names(documents)
    for document in documents:
        for id_, count in document.used.items():
            if id_ not in names:
                names[id_] = ""
            if not names[id_]:
                repairs["object whose category has no name, named by its id"] += count
    numbers = {id_: int(id_) for id_ in names if _is_int64(id_)}
    texts = sorted(names.keys() - numbers.keys())
    repairs["category whose id is not a number, numbered alphabetically"] += len(texts)
    numbers |= {id_: n for n, id_ in enumerate(texts, start=max(numbers.values(), default=0) + 1)}
    pairs = {number: names[id_] or id_ for id_, number in reversed(numbers.items())}
    return Categories(numbers, tuple(sorted(pairs.items())), *_keypoints(documents))


def _is_int64(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,19}", text)) and abs(int(text)) < 2**63


def _listed_names(documents: Sequence[Document]) -> dict[str, str]:
    names: dict[str, str] = {}
    origins: dict[str, Document] = {}
    for document in documents:
        for category in document.categories:
            id_, name = id_text(category.id), "" if category.name is None else str(category.name)
            first = origins.setdefault(id_, document)
            if names.setdefault(id_, name) != name:
                remedy = "Give each its own id" if first is document else "Read them one at a time"
                raise SourceError(
                    f"Category {id_} is {names[id_]!r} in {first.file} but {name!r} in "
                    f"{document.file}. {remedy}."
                )
    return names


def _keypoints(documents: Sequence[Document]) -> tuple[tuple[str, ...], dict[str, list[int]]]:
    """Points that a category does not name are numbered from 1."""
    named = {
        id_text(category.id): [str(name) for name in category.keypoints]
        for document in documents
        for category in document.categories
        if category.keypoints
    }
    counts: Counter[str] = Counter()
    for document in documents:
        counts |= Counter(document.points)
    for id_, count in counts.items():
        named.setdefault(id_, [str(n + 1) for n in range(min(count, MAX_POINTS + 1))])
    places: dict[tuple[str, int], int] = {}
    columns: dict[str, list[int]] = {}
    for id_, names in named.items():
        seen: Counter[str] = Counter()  # A name may repeat within a category.
        for name in names:
            seen[name] += 1
            columns.setdefault(id_, []).append(places.setdefault((name, seen[name]), len(places)))
    if len(places) > MAX_POINTS:
        raise SourceError(f"{documents[0].file} has more than {MAX_POINTS:,} keypoints. Check it.")
    return tuple(name for name, _ in places), columns
