"""A store, or a subset of one, as everything that reads it sees it."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from ocl_ops.arrays import Array, edges_of
from ocl_ops.errors import SettingError, StoreError
from ocl_ops.fields.arrow import Rows, kinds_of, schema_of, to_table
from ocl_ops.fields.kinds import Kinds, class_names_in
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.store.classes import IdMaps, compose, followers, map_ids, number_like, with_names_of
from ocl_ops.store.ipc import narrowed
from ocl_ops.store.manifest import MANIFEST, Manifest
from ocl_ops.store.pages import PAGE_BYTES
from ocl_ops.store.parts import ImageBytes, Part, members_of, read_row_group, read_schema


class RowGroup(NamedTuple):
    """The unit of reading. `rows`, `bytes` in memory and `paged_bytes` count only chosen rows."""

    file: str
    index: int  # type: ignore[assignment]
    rows: int
    bytes: int
    paged_bytes: int


@dataclass(frozen=True, eq=False)
class Store:
    """The samples of a committed store, or some of them. It never changes, even after an append.

    Attributes:
        chosen: (N,) ascending row numbers of a subset, or None for every row.
        id_maps: How the stored class ids become those in `kinds`.
    """

    manifest: Manifest
    chosen: Array | None = None
    id_maps: IdMaps = field(default_factory=dict)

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
        return cls(Manifest.read(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.manifest, self.chosen, self.id_maps)

    def __len__(self) -> int:
        return self._stored_rows if self.chosen is None else len(self.chosen)

    def __repr__(self) -> str:
        of_all = "" if self.chosen is None else f" of {self._stored_rows}"
        return f"Store({self.path!r}, {len(self)}{of_all} samples)"

    @property
    def folder(self) -> Folder:
        return self.manifest.folder

    @property
    def path(self) -> str:
        return self.folder.address

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote

    @property
    def parts(self) -> list[Part]:
        return self.manifest.parts

    @property
    def format(self) -> str:
        """Either "parquet" or "arrow"."""
        return self.parts[0].format

    @property
    def bytes(self) -> int:
        """The size of the files, which a subset shares with its store."""
        return sum(part.bytes for part in self.parts)

    @property
    def kinds(self) -> Kinds:
        return self.manifest.kinds

    @property
    def class_names(self) -> dict[int, str]:
        """Names for the ids in `instance_category` or, without those, in any other field."""
        return class_names_in(self.kinds)

    @property
    def report(self) -> dict[str, Any]:
        """What the readers repaired and set aside."""
        return self.manifest.report

    @property
    def made_by(self) -> str:
        return self.manifest.made_by

    @property
    def counts(self) -> dict[str, int]:
        """Field -> the number of samples that have it."""
        return self.manifest.counts

    @property
    def instances(self) -> int:
        """The number of objects in all samples."""
        return self.manifest.instances

    def identity(self) -> str:
        """Short text that tells these samples from any others, and is the same for a copy."""
        checksum = zlib.crc32(repr([(part.bytes, part.crc32) for part in self.parts]).encode())
        if self.chosen is not None:
            checksum = zlib.crc32(self.chosen.tobytes(), checksum)
        if self.id_maps:
            checksum = zlib.crc32(repr(self.id_maps).encode(), checksum)
        return f"{len(self)} samples, checksum {checksum:08x}"

    @cached_property
    def row_groups(self) -> list[RowGroup]:
        """Those that hold a chosen row, in the store's order."""
        groups = []
        for part in self.parts:
            paged_share = part.paged_bytes / sum(size for _, size in part.row_groups)
            for index, (rows, size) in enumerate(part.row_groups):
                chosen = self._chosen_in(part.name, index)
                if count := rows if chosen is None else len(chosen):
                    size = size * count // rows
                    groups.append(RowGroup(part.name, index, count, size, int(size * paged_share)))
        return groups

    def read_row_group(
        self, file: str, index: int, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """The chosen rows of one of `row_groups`, checked against checksums. Safe in threads.

        Only `columns` are read. "image.height" gives a struct `image` with just that member.
        """
        part, chosen = self._files[file][0], self._chosen_in(file, index)
        stored = self._stored_kinds(file)
        if stored is self.kinds and not self.id_maps:
            table = read_row_group(self.folder, part, index, columns)
            return table if chosen is None else table.take(chosen)

        wanted = members_of(self._schema, columns)
        # Fields whose values change are read whole, along with the ids that decide their rows.
        changed = {n for n in wanted if n in stored and stored[n].dtype != self.kinds[n].dtype}
        for name in self.id_maps.keys() & stored.keys():
            if moved := wanted.keys() & {name, *followers(name, stored, self.id_maps)}:
                changed |= {name, *moved}
        plain = [
            f"{name}.{member}" if member else name
            for name, members in wanted.items()
            if name in stored and name not in changed
            for member in members or [""]
        ]
        table = read_row_group(self.folder, part, index, [*plain, *changed])
        rows = part.row_groups[index][0] if chosen is None else len(chosen)
        if chosen is not None and table.num_columns:
            table = table.take(chosen)
        kinds = {name: self.kinds[name] for name in changed}
        samples = Rows(table.select(list(changed))) if changed else ()
        mapped = to_table(((map_ids(s, self.kinds, self.id_maps), kinds) for s in samples), kinds)
        arrays, fields = [], []
        for name, members in wanted.items():
            if name in changed:
                array = narrowed(mapped[name].chunk(0), members)
            elif name in stored:
                array = table[name]
            else:
                array = narrowed(pa.nulls(rows, self._schema.field(name).type), members)
            arrays.append(array)
            fields.append(self._schema.field(name).with_type(array.type))
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Each of `row_groups` in turn."""
        return (self.read_row_group(each.file, each.index, columns) for each in self.row_groups)

    def by_part(self) -> list["Store"]:
        """A subset for each file that holds a chosen row, small enough to send to a task."""
        subsets = []
        for part, edges in self._files.values():
            manifest = replace(self.manifest, parts=[part], report={})
            subsets.append(Store(manifest, self._chosen_between(*edges[[0, -1]]), self.id_maps))
        return [subset for subset in subsets if len(subset)]

    @cached_property
    def reads_by_page(self) -> bool:
        """Whether images are best fetched one at a time, by `image_bytes`."""
        everywhere = self.manifest.counts.get("image") == self._stored_rows
        if self.is_remote or not everywhere or not hasattr(os, "pread"):
            return False
        sizes = [part.paged_bytes for part in self.parts]
        return all(sizes) and sum(sizes) >= PAGE_BYTES * self._stored_rows

    def image_bytes(self, file: str, index: int) -> Callable[[int], memoryview]:
        """A row of `read_row_group`'s table -> the `data` of its image, fetched on demand."""
        return ImageBytes(self.folder, self._files[file][0], index, self._chosen_in(file, index))

    def with_classes(self, kinds: Kinds, id_maps: IdMaps) -> "Store":
        """The same samples under other class names and ids."""
        if kinds == self.kinds and not id_maps:
            return self
        for part in self.parts[:1]:  # A manifest without a checksum is checked while it is whole.
            self._stored_kinds(part.name)
        manifest = replace(self.manifest, kinds=kinds, has_checksum=True)
        return Store(manifest, self.chosen, compose(self.id_maps, id_maps))

    @cached_property
    def _schema(self) -> pa.Schema:
        return schema_of(self.kinds)

    @cached_property
    def _stored_rows(self) -> int:
        return self.manifest.rows

    @cached_property
    def _files(self) -> dict[str, tuple[Part, Array]]:
        """Name -> the part, and the row numbers at which its row groups begin and end."""
        files, first = {}, 0
        for part in self.parts:
            edges = first + edges_of([rows for rows, _ in part.row_groups])
            files[part.name], first = (part, edges), edges[-1]
        return files

    def _chosen_in(self, file: str, index: int) -> Array | None:
        if self.chosen is None:
            return None
        return self._chosen_between(*self._files[file][1][index : index + 2])

    def _chosen_between(self, start: int, stop: int) -> Array | None:
        """The chosen rows of a range, counted from its start; None if all are chosen."""
        if self.chosen is None:
            return None
        first, last = self.chosen.searchsorted([start, stop])
        return None if last - first == stop - start else self.chosen[first:last] - start

    @cached_property
    def _kinds_by_file(self) -> dict[str, Kinds]:
        return {}

    def _stored_kinds(self, file: str) -> Kinds:
        """The kinds that a part was written with: `kinds` itself, if they are the same."""
        if file not in self._kinds_by_file:
            stored = kinds_of(read_schema(self.folder, self._files[file][0]))
            same = list(stored.items()) == list(self.kinds.items())
            if not same and not self.manifest.has_checksum:
                raise StoreError(
                    f"{self.folder / MANIFEST} is altered: its fields or class names are not "
                    f"those in {file}. Restore it; to rename classes, use Store.map_classes."
                )
            self._kinds_by_file[file] = self.kinds if same else stored
        return self._kinds_by_file[file]


def join_classes(stores: Sequence[Store]) -> list[Store]:
    """The stores with one id for each class name. The first keeps its ids."""
    known: Kinds = {}
    numbered = []
    for store in stores:
        kinds, id_maps = number_like(known, store.kinds)
        known = kinds | with_names_of(known, kinds)
        numbered.append((store, kinds, id_maps))
    return [
        store.with_classes(with_names_of(kinds, known), maps) for store, kinds, maps in numbered
    ]
