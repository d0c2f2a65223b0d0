"""The manifest, which says what a store holds. A folder without one is not a store."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from ocl_ops.errors import SettingError, StoreError
from ocl_ops.fields.kinds import Kind, Kinds, class_names_in
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.store.pages import PAGE_BYTES
from ocl_ops.store.parts import ImageBytes, Part, read_row_group

# pyarrow passes over names that start with "_", so it reads the folder as one table.
MANIFEST = "_manifest.json"
STAGING_PREFIX = "_writing-"
FORMAT, VERSION = "ocl-ops store", 1
PART_NAME = re.compile(r"part-(?P<write>[0-9a-f]{12})-[\d-]+\.(parquet|arrow)")


@dataclass(frozen=True)
class Store:
    """A committed store.

    Attributes:
        counts: Field -> the number of samples that have it.
        instances: The number of objects in all samples.
        report: What the reader repaired and set aside.
    """

    folder: Folder
    kinds: Kinds
    counts: dict[str, int]
    instances: int
    parts: list[Part]
    report: dict[str, Any]
    made_by: str

    def __len__(self) -> int:
        return sum(part.rows for part in self.parts)

    def __repr__(self) -> str:
        return f"Store({self.path!r}, {len(self)} samples)"

    @property
    def path(self) -> str:
        return self.folder.address

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote

    @property
    def format(self) -> str:
        """Either "parquet" or "arrow"."""
        return self.parts[0].format

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def class_names(self) -> dict[int, str]:
        """Names for the ids in `instance_category` or, without those, in any other field."""
        return class_names_in(self.kinds)

    def read_row_group(
        self, file: str, group: int, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """One row group of one of `parts`, checked against its checksums. Safe in threads.

        Only `columns` are read. "image.height" gives a struct `image` with just that member.
        """
        return read_row_group(self.folder, self._parts_by_name[file], group, columns)

    @cached_property
    def reads_by_page(self) -> bool:
        """Whether images are best fetched one at a time, by `image_bytes`."""
        if self.is_remote or self.counts.get("image") != len(self) or not hasattr(os, "pread"):
            return False
        sizes = [part.paged_bytes for part in self.parts]
        return all(sizes) and sum(sizes) >= PAGE_BYTES * len(self)

    def image_bytes(self, file: str, group: int) -> ImageBytes:
        return ImageBytes(self.folder, self._parts_by_name[file], group)

    @cached_property
    def _parts_by_name(self) -> dict[str, Part]:
        return {part.name: part for part in self.parts}

    def manifest(self) -> str:
        return json.dumps(
            {
                "format": FORMAT,
                "version": VERSION,
                "made_by": self.made_by,
                "samples": len(self),
                "instances": self.instances,
                "class_names": self.class_names,
                "report": self.report,
                "fields": {name: kind.to_json() for name, kind in self.kinds.items()},
                "counts": self.counts,
                "files": [asdict(part) for part in self.parts],
            },
            ensure_ascii=False,
            indent=1,
        )

    @classmethod
    def open(cls, location: "PathLike | Folder | Store") -> "Store":
        if isinstance(location, Store):
            return location
        if not isinstance(location, Folder | str) and not hasattr(location, "__fspath__"):
            raise SettingError(
                f"Expected a store's path, not {type(location).__name__}. Make a store with "
                "ocl_ops.write(dataset, path)."
            )
        folder = location if isinstance(location, Folder) else Folder.at(location, reading=True)
        try:
            if not folder.is_file(MANIFEST):
                raise StoreError(f"{folder} is not a store: {_what_is_at(folder)}")
            return cls._parse(folder, json.loads(folder.read(MANIFEST)))
        except OSError as error:
            raise StoreError(
                f"Cannot read {folder}: {str(error).rstrip('.')}. Check that it can be reached, "
                "and that you may read it."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(
                f"{folder / MANIFEST} is damaged, or is not a store's manifest ({error!r}). "
                "Write the store again, to another folder."
            ) from error

    @classmethod
    def _parse(cls, folder: Folder, manifest: dict[str, Any]) -> "Store":
        if manifest["format"] != FORMAT:
            raise ValueError(f"format {manifest['format']!r}")
        if manifest["version"] > VERSION:
            raise StoreError(
                f"{folder} has format version {manifest['version']}, and this release reads up "
                f"to {VERSION}. Upgrade ocl-ops."
            )
        parts = [Part(**entry) for entry in manifest["files"]]
        for part in parts:
            if not PART_NAME.fullmatch(part.name):  # These names get opened, and deleted.
                raise ValueError(f"file name {part.name!r}")
        kinds = {name: Kind(**entry) for name, entry in manifest["fields"].items()}
        counts, instances = manifest["counts"], manifest["instances"]
        return cls(folder, kinds, counts, instances, parts, manifest["report"], manifest["made_by"])


def _what_is_at(folder: Folder) -> str:
    exists = folder.exists()
    names = folder.folders() if exists and not folder.is_file() else []
    if any(name.startswith(STAGING_PREFIX) for name in names):
        return "its write has not been committed. Wait for that write or, if it died, run it again."
    found = f"it has no {MANIFEST}" if exists else "it does not exist"
    return f"{found}. Check the path, or make one with ocl_ops.write."
