"""Find the files that a JSON file names.

A name is only ever looked up in a folder's listing, so none can lead out of that folder.
"""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.sources.coco.layout import JsonFile, is_split, purpose, subfolders
from ocl_ops.sources.folders import parent

_IMAGE_FOLDERS = ("images", "JPEGImages", "data")


@dataclass(frozen=True)
class Found:
    """`files` maps a name as written to its path below `folder`, and its size in bytes."""

    folder: Folder
    files: dict[str, tuple[str, int]]
    exact: int

    @property
    def score(self) -> tuple[int, int]:
        return len(self.files), self.exact


@dataclass
class Finder:
    """Lists each folder once, however many JSON files refer to it."""

    _listings: dict[tuple[str, bool], dict[str, int]] = field(default_factory=dict)

    def images(self, file: JsonFile, names: Sequence[str], given: Folder | None) -> Found:
        split = file.split
        others: Iterable[Folder]
        if given:
            usual, others = [given, given / split], []
        else:
            places = [split, f"images/{split}", f"{split}/images", "", *_IMAGE_FOLDERS]
            usual = [file.root / place for place in places] + [file.folder]
            others = _other_folders(file)
        if found := self._best(file, names, usual, others):
            return found
        raise SourceError(
            f"None of the images in {file}, such as {names[0]!r}, is in "
            f"{given or f'or below {file.root}'}. Name their folder with images= (--images)"
            f"{', or choose another split' if is_split(split) else ''}."
        )

    def panoptic_maps(self, file: JsonFile, names: Sequence[str]) -> Found:
        own = file.folder / file.stem
        if found := self._best(file, names, [own, own / file.stem, file.root / file.stem], []):
            return found
        raise SourceError(f"None of the PNG files in {file} is in {own}. Unpack them there.")

    def _best(
        self, file: JsonFile, names: Sequence[str], usual: list[Folder], others: Iterable[Folder]
    ) -> Found | None:
        """The usual folder that has the most of the names; failing that, the only other one."""
        tried = []
        for folder in usual:
            tried.append(self._look(folder, names))
            if tried[-1].exact == len(names):
                break
        if (best := max(tried, key=lambda found: found.score)).files:
            return best
        tried = [found for folder in others if (found := self._look(folder, names)).files]
        tried.sort(key=lambda found: found.score, reverse=True)
        if len(tried) > 1 and tried[0].score == tried[1].score:
            raise SourceError(
                f"The images in {file} could be those in {tried[0].folder} or in "
                f"{tried[1].folder}. Name their folder with images= (--images)."
            )
        return tried[0] if tried else None

    def _look(self, folder: Folder, names: Sequence[str]) -> Found:
        paths = {name: clean_path(name) for name in names}
        key = folder.path, any("/" in path for path in paths.values())
        if key not in self._listings:
            self._listings[key] = {} if folder.is_file() else folder.files(recursive=key[1])
        listing = self._listings[key]
        found = {name: path for name, path in paths.items() if path in listing}
        exact = len(found)
        if listing and exact < len(paths):
            rest = {name: path for name, path in paths.items() if name not in found}
            found |= _loose_matches(rest, listing, set(found.values()))
        return Found(folder, {name: (path, listing[path]) for name, path in found.items()}, exact)


def clean_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _other_folders(file: JsonFile) -> Iterator[Folder]:
    """Not another split's folder, where different images may have the same names."""
    own = purpose(file.split)
    for folder in (file.root, file.root / "images"):
        for name in [] if folder.is_file() else subfolders(folder):
            if not (own and is_split(name) and purpose(name) != own):
                yield folder / name
    yield parent(file.folder) / "images"


def _loose_matches(
    paths: dict[str, str], listing: Iterable[str], taken: set[str]
) -> dict[str, str]:
    """For names written on another machine: the longest tail that is a file, in any case.

    A file that two different paths would share goes to neither.
    """
    folded: dict[str, str | None] = {}
    for path in listing:
        folded[_fold(path)] = None if _fold(path) in folded else path
    matches = {}
    for path in paths.values():
        parts = _fold(path).split("/")[-32:]
        tails = (folded.get("/".join(parts[at:])) for at in range(len(parts)))
        if (match := next(filter(None, tails), None)) and match not in taken:
            matches[path] = match
    claims = Counter(matches.values())
    return {n: matches[p] for n, p in paths.items() if p in matches and claims[matches[p]] == 1}


def _fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
