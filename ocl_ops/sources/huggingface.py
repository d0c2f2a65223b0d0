"""Hugging Face datasets: a `datasets.Dataset`, Parquet and Arrow files, or a folder with metadata.

The `datasets` package is never imported. Its features are read from the JSON that it saves.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os import PathLike as OsPathLike
from posixpath import basename, dirname, join, normpath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ocl_ops.arrays import Sample, Size
from ocl_ops.codecs.image import PIXELS, EncodedImage
from ocl_ops.errors import BadSample, SettingError, SourceError, one_of
from ocl_ops.fields.kinds import CANONICAL, KEY, Kind, Kinds
from ocl_ops.io.folder import Folder
from ocl_ops.sources.base import Loader, Reader
from ocl_ops.sources.black_and_white import are_black_and_white, as_two_classes
from ocl_ops.sources.box_guessing import IMAGES_TO_JUDGE_BY, guess_box_format, image_size
from ocl_ops.sources.boxes import BoxFormat, repair_objects
from ocl_ops.sources.coco.masks import read_masks
from ocl_ops.sources.files import check_mask_size, in_frame_of, naming, parse_file
from ocl_ops.sources.folders import IMAGE_SUFFIXES, base_name, is_system_file, parent
from ocl_ops.sources.functions import dataset_function
from ocl_ops.sources.images.contents import look_at, read_values
from ocl_ops.sources.images.tables import read_table
from ocl_ops.sources.listing import FileFinder, key_of, list_files, stem_of, with_suffix
from ocl_ops.sources.splits import each_file_once, in_split, is_split
from ocl_ops.sources.text import nfc, read_text
from ocl_ops.sources.voc.masks import read_class_map

Row = dict[str, Any]
Path = tuple[str, ...]

_METADATA = re.compile(r"(^|/)metadata\.(jsonl|csv|parquet)$")
_SHARD = re.compile(r"(.*?)-\d{5}-of-\d{5}")
_BOXES = re.compile(r"b?box(es)?|bounding_box(es)?", re.I)
_CLASSES = re.compile(r"(categor(y|ies)|labels?|class(es)?)(_(id|name)s?)?", re.I)
# A larger Dataset that lies in files is mapped by the tasks, rather than sent to them.
_MOST_BYTES_SENT, _BYTES_PER_ITEM, _ROWS_AT_A_TIME = 256 << 20, 4 << 20, 32


class RowsToRead(NamedTuple):
    """Rows that are read together: part `number` of a file, a range of a Dataset, or `rows`."""

    keys: list[str]
    source: str = ""
    number: int = 0
    rows: list[Row] | None = None


class HuggingFaceReader(Reader[RowsToRead]):
    """Images with their classes, objects, label maps and other columns.

    Args:
        source: A `datasets.Dataset` or `DatasetDict`; a Parquet file; or a folder that holds
            Parquet files, what `save_to_disk` wrote, or images with a `metadata.jsonl` or `.csv`.
        split: Such as "train"; None for every split.
        box_format: Such as "xywh", where the boxes fit their images in several formats.
        image_column, label_column: The columns for `image` and `label`, where several could be.
        white: What white is in label maps, "object" or "ignore", where they do not tell.
        pixels: "native" keeps the files' own bands and bit depth.
    """

    format = "huggingface"

    def __init__(
        self,
        source: Any,
        split: str | None = None,
        *,
        box_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        white: str | None = None,
        pixels: str = "rgb",
    ) -> None:
        self.pixels, self.white = one_of("pixels", pixels, *PIXELS), white
        self.root: Folder | None = None
        self.cwd = Folder.at(".", reading=True)  # A worker's is another.
        self.find: FileFinder | None = None
        self.mapped: dict[str, Any] = {}
        if isinstance(source, str | OsPathLike):
            tables = self._tables_at(Folder.at(source, reading=True), split)
        else:
            tables = _tables_of(source)
        self.place = str(self.root or "the dataset")
        splits = list(dict.fromkeys(table.split for table in tables))
        names = splits if split is None else in_split(split, list(filter(None, splits)), self.place)
        chosen = [table for table in tables if table.split in names]

        leaves = list({leaf.path: leaf for t in reversed(tables) for leaf in t.leaves()}.values())
        leaves = [leaf for leaf in leaves if any(leaf.path[0] in t.schema.names for t in chosen)]
        is_plain = sum(x.is_picture or bool(_BOXES.fullmatch(x.path[-1])) for x in leaves) < 2
        trial = [] if is_plain else [row for t in chosen[:4] for row in t.head(IMAGES_TO_JUDGE_BY)]
        self.columns: dict[str, _Leaf] = {}
        self._choose_pictures([leaf for leaf in leaves if leaf.is_picture], trial, image_column)
        self._choose_labels([leaf for leaf in leaves if not leaf.is_picture], label_column)
        self.ids, kinds = {}, {KEY: CANONICAL[KEY]}
        for name, leaf in self.columns.items():
            if name in ("label", "labels", "instance_category") and leaf.dtype == "str":
                written = {nfc(v) for table in tables for v in table.values(leaf.path) if v}
                self.ids[name] = {text: id_ for id_, text in enumerate(sorted(written))}
                leaf = leaf._replace(names=tuple(sorted(written)))
            kinds |= self._kinds_of(name, leaf)
        if "instance_bbox" in kinds:
            self.box_format = self._settle_boxes(box_format, trial)
        maps = (
            self._try(read_class_map, row, "class_map") for row in trial if "class_map" in kinds
        )
        self.white_is_object = (
            one_of("white", white, "object", "ignore") == "object"
            if white
            else are_black_and_white(np.asarray(each) for each in maps if each is not None)
        )
        keys = _keys(chosen, self.columns["image"].path, with_split=splits != [""])
        items = [item for table, own in zip(chosen, keys, strict=True) for item in table.items(own)]
        self.mapped = {t.name: t.dataset for t in chosen if t.is_mapped}
        super().__init__(items, kinds, count=sum(map(len, keys)))

    @classmethod
    def recognises(cls, location: Folder) -> bool:
        if location.is_file():
            return location.path.endswith((".parquet", ".arrow", "/metadata.jsonl"))
        names = [name for name in location.files(recursive=True) if not is_system_file(name)]
        for name in filter(_METADATA.search, names):
            with location.open(name) as file:
                head = file.read(1 << 12).replace(b"\0", b"")
            # Boxes with a column for each number are read_images' to read.
            if name.endswith("parquet") or (
                b"file_name" in head and not re.search(rb"x_?min", head)
            ):
                return True
        for name in with_suffix(names, ".parquet", ".arrow")[:1]:
            with suppress(SourceError):
                return any(leaf.is_picture for leaf in _Table.of_file(location, name).leaves())
        return False

    def scan(self, item: RowsToRead) -> Iterable[Loader]:
        rows: Iterable[Row]
        if item.rows is not None:
            rows = item.rows
        elif item.source in self.mapped:
            rows = self.mapped[item.source][item.number : item.number + len(item.keys)].to_pylist()
        else:
            assert self.root
            rows = _rows_in(self.root, item.source, item.number)
        return (partial(self._load, *pair) for pair in zip(item.keys, rows, strict=True))

    def _tables_at(self, place: Folder, split: str | None) -> list["_Table"]:
        self.root = parent(place) if place.is_file() else place
        files = list_files(self.root, "dataset")
        once = each_file_once(self.root, files, split)
        names = [base_name(place)] if place.is_file() else list(once)
        if metadata := list(filter(_METADATA.search, names)):
            images = with_suffix(once, *IMAGE_SUFFIXES)
            return _tables_of_metadata(self.root, metadata, files, images)
        shards = [n for n in with_suffix(names, ".parquet", ".arrow") if "cache-" not in n]
        if not shards:
            raise SourceError(
                f"{place} holds no Parquet file and no metadata.jsonl or metadata.csv. For images "
                "alone, or in class folders, use read_images."
            )
        self.find = FileFinder(with_suffix(files, *IMAGE_SUFFIXES))
        tables = [_Table.of_file(self.root, name) for name in shards]
        homes = {dirname(t.name).removesuffix(t.split).strip("/") for t in tables}
        if len(homes) > 1:
            raise SourceError(
                f"{place} holds several datasets, in {sorted(homes)}. Name one's folder."
            )
        return tables

    def _choose_pictures(self, leaves: list["_Leaf"], trial: list[Row], asked: str | None) -> None:
        """Other pictures than the image become label maps, depth or images, by what they hold."""
        named = {leaf.name: leaf for leaf in leaves}
        if not named or asked not in (None, *named):
            raise SourceError(
                f"{self.place} has no column of images{f' named {asked!r}' if asked else ''}. "
                f"Its columns of images are {list(named)}."
            )
        self.columns, self.roles = named, dict[str, str]()
        for name in named if len(named) > 1 else ():
            seen = filter(None, (self._try(look_at, row, name) for row in trial[:5]))
            holds = Counter(each.holds for each in seen if not each.blank).most_common(1)
            is_depth = bool(re.search("depth|disp", name, re.I))
            is_ids = (
                not holds
                or holds[0][0] in ("ids", "soft mask")
                or bool(re.search("mask|label|annot", name))
            )
            is_depth = is_depth or (not is_ids and holds[0][0] == "depth")
            self.roles[name] = "depth" if is_depth else "class_map" if is_ids else "image"
        photos = [name for name in named if self.roles.get(name) == "image"]
        main = asked or ("image" if "image" in named else [*photos, *named][0])
        self.columns, roles = {"image": named.pop(main)}, {"image": "image"}
        for name, leaf in named.items():
            role = self.roles[name]
            own = role if role not in self.columns else self._free(name)
            self.columns[own], roles[own] = leaf, role
        self.roles = roles

    def _choose_labels(self, leaves: list["_Leaf"], asked: str | None) -> None:
        boxes = next(
            (x for x in leaves if _BOXES.fullmatch(x.path[-1]) and x.depth > (not x.is_number)),
            None,
        )
        if asked is not None and asked not in (names := [leaf.name for leaf in leaves]):
            raise SettingError(f"{self.place} has no column {asked!r}. Choose from {names}.")

        def is_class(leaf: _Leaf) -> bool:
            is_named = bool(leaf.names or _CLASSES.fullmatch(leaf.path[-1]))
            return is_named and leaf.dtype in ("int64", "str", "bool")

        def merit(leaf: _Leaf) -> tuple[bool, ...]:
            return leaf.name == asked, bool(leaf.names), bool(_CLASSES.fullmatch(leaf.path[-1]))

        for leaf in sorted(leaves, key=merit, reverse=True):
            last, name = leaf.path[-1], leaf.name
            is_sibling = (
                boxes and leaf.path[:-1] == boxes.path[:-1] and leaf.depth >= boxes.depth - 1
            )
            if leaf is boxes:
                name = "instance_bbox"
            elif boxes and is_sibling and (leaf.path[1:] or is_class(leaf) or last == "area"):
                known = {"iscrowd": "crowd", "is_crowd": "crowd", "difficult": "difficult"}
                if last == "segmentation" and leaf.is_number:
                    name = "instance_mask"
                elif is_class(leaf) and "instance_category" not in self.columns:
                    name = "instance_category"
                else:
                    name = (
                        f"instance_{known[last]}"
                        if last in known
                        else self._free(f"instance_{last}")
                    )
            elif (leaf.name == asked or is_class(leaf)) and leaf.depth < 2:
                name = "labels" if leaf.depth else "label"
                name = self._free(leaf.name) if name in self.columns else name
            else:
                name = self._free(name)
            self.columns[name] = leaf

    def _free(self, name: str) -> str:
        """A column's own name, unless that stands for something else in a sample."""
        is_taken = name in (*CANONICAL, *self.columns, "labels", "image_size")
        return f"{name}_column" if is_taken else name

    def _kinds_of(self, name: str, leaf: "_Leaf") -> Kinds:
        names = tuple(enumerate(leaf.names))
        if role := self.roles.get(name):
            kind = CANONICAL.get(role, Kind("dense", dtype="float32", ndim=3))
            return {name: replace(kind, dtype=kind.dtype or "uint8")}
        if name == "instance_mask":
            return {own: CANONICAL[own] for own in (name, "instance_has_mask")}
        if name == "label":  # Without a dtype it is no column, unless a row has one.
            return {name: replace(CANONICAL[name], class_names=names, dtype="")}
        if name in CANONICAL:
            return {name: replace(CANONICAL[name], class_names=names)}
        is_ids = bool(names) or name == "labels"
        return {
            name: Kind(per_instance=name.startswith("instance_"), fill=-is_ids, class_names=names)
        }

    def _settle_boxes(self, stated: str | None, trial: list[Row]) -> BoxFormat:
        if stated:
            return BoxFormat.of(stated, "", "")
        boxes, sizes, areas = list[Any](), list[Size](), list[float]()
        for row in trial[:IMAGES_TO_JUDGE_BY]:
            with suppress(BadSample):
                own = self._boxes(row)
                if len(own) and (size := self._try(image_size, row, "image")):
                    boxes, sizes = boxes + own.tolist(), sizes + [size] * len(own)
                    area = self.columns.get("instance_area")
                    areas += np.ravel(_at(row, area.path) or []).tolist() if area else []
        return BoxFormat(guess_box_format(boxes, sizes, self.place, areas), self.place)

    def _try(self, parse: Any, row: Row, name: str) -> Any:
        with suppress(BadSample):
            return self._picture(_at(row, self.columns[name].path), parse)
        return None

    def _picture(self, cell: Any, parse: Any) -> Any:
        """What `parse` makes of a cell's bytes, or of the file that it names."""
        data, path = (
            (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
        )
        if data is not None:
            return parse(data)
        if not path:
            raise BadSample("missing image", "its cell is empty")
        if self.root is None and "://" not in path:  # A Dataset names the user's own files.
            return parse_file(replace(self.cwd, path=join(self.cwd.path, path)), "", parse)
        found = [cell["found"]] if cell.get("found") else self.find(path) if self.find else []
        if self.root is None or len(found) != 1:
            detail = f"its cell has no bytes, and the dataset's folder has no single {path}"
            raise BadSample("missing image", detail)
        return parse_file(self.root, found[0], parse)

    def _boxes(self, row: Row) -> Any:
        written = _at(row, self.columns["instance_bbox"].path) or np.empty((0, 4))
        with suppress(ValueError, TypeError):
            boxes = np.array(written, float, ndmin=2)
            if boxes.shape[1:] == (4,) and np.isfinite(boxes).all():
                return boxes
        raise BadSample("box that is not four numbers", f"it has {str(written)[:80]}")

    def _load(self, key: str, row: Row, repairs: Counter[str]) -> Sample:
        parsers = {
            "image": partial(EncodedImage.from_file, repairs=repairs, pixels=self.pixels),
            "class_map": read_class_map,
            "depth": lambda data: read_values(data).astype(np.float32),
        }
        where = f"{self.place}, row {key}"
        with naming(where):
            sample: Sample = {KEY: key}
            for name, leaf in self.columns.items():
                value = _at(row, leaf.path)
                if name in self.roles and (value is not None or name == "image"):
                    sample[name] = self._picture(value, parsers[self.roles[name]])
                elif name not in (*self.roles, "instance_bbox", "instance_mask"):
                    sample[name] = self._value(name, leaf, value)
            if row.get("__unlisted__"):
                repairs["image that no metadata lists, kept without labels"] += 1
            image = sample["image"]
            for name in ("class_map", "depth"):
                if name in self.roles and name in sample:
                    image = sample["image"] = in_frame_of(image, sample[name].shape[:2], repairs)
                    check_mask_size(sample[name].shape, image.shape, where)
            if self.white_is_object and (runs := sample.get("class_map")) is not None:
                sample["class_map"] = as_two_classes(runs, where, repairs, stated=bool(self.white))
            if "instance_bbox" not in self.columns:
                return sample
            size, boxes = (image.height, image.width), self._boxes(row)
            if outlines := self.columns.get("instance_mask"):
                rings = _at(row, outlines.path) or [[]] * len(boxes)
                rings = [
                    np.array(r, float).tolist() if r and np.isscalar(r[0]) else r for r in rings
                ]
                sample["instance_mask"], sample["instance_has_mask"] = read_masks(
                    rings, size, repairs
                )
            for name, value in sample.items():
                if name.startswith("instance_") and len(value) != len(boxes):
                    if len(value):
                        detail = f"it has {len(boxes)} boxes, but {len(value)} of {name}"
                        raise BadSample("fields that do not fit together", detail)
                    sample[name] = None
            sample["instance_bbox"] = boxes
            return repair_objects(sample, size, self.kinds, repairs, self.box_format)

    def _value(self, name: str, leaf: "_Leaf", value: Any) -> Any:
        """As numbers or text. What is neither, or is ragged, becomes JSON."""
        is_list = name.startswith("instance_") or (leaf.depth == 1 and leaf.dtype != "json")
        if value is None and not name.startswith("instance_"):
            return None
        values = [] if value is None else value if isinstance(value, list) and is_list else [value]
        if name in self.ids:
            values = [self.ids[name].get(nfc(text or ""), -1) for text in values]
        elif leaf.dtype == "json" or leaf.depth > 1:
            return (
                [json.dumps(v, default=str) for v in values]
                if is_list
                else json.dumps(value, default=str)
            )
        elif leaf.dtype in ("str", "bytes"):
            return [text or "" for text in values] if is_list else value
        if name in ("label", "labels") or leaf.names or name == "instance_category":
            if not is_list and values[0] < 0:
                return None
            for id_ in values:
                if id_ is None or id_ < 0 or id_ >= (len(leaf.names) or np.inf):
                    raise BadSample("unknown class", f"{leaf.name} is {id_}, which has no name")
            array = np.array(values, np.int64)
        elif leaf.dtype != "float64" and None in values:
            array = np.array([-1 if each is None else each for each in values], leaf.dtype)
        else:
            array = np.array(values, CANONICAL[name].dtype if name in CANONICAL else leaf.dtype)
        return array if is_list else array[0]


class _Leaf(NamedTuple):
    """A column, or a member of one. `depth` counts the lists around its values.

    `dtype` is "picture", "int64", "float64", "bool", "str", "bytes" or, for any other, "json".
    """

    path: Path
    depth: int
    dtype: str
    names: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "_".join(self.path)

    @property
    def is_picture(self) -> bool:
        return self.dtype == "picture"

    @property
    def is_number(self) -> bool:
        return self.dtype in ("int64", "float64")


def _leaves(path: Path, type_: pa.DataType, feature: Any, depth: int = 0) -> Iterator[_Leaf]:
    """`feature` is as `datasets` saves it. A list is its `feature` or, before 4.0, in brackets."""
    while isinstance(feature, list) or (
        isinstance(feature, dict) and "_type" in feature and "feature" in feature
    ):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    feature = feature if isinstance(feature, dict) else {}
    type_ = getattr(type_, "storage_type", type_)
    if pa.types.is_dictionary(type_):
        type_ = type_.value_type
    is_image = feature.get("_type", "Image") == "Image" and not depth
    if hasattr(type_, "value_type"):
        yield from _leaves(path, type_.value_type, feature, depth + 1)
    elif pa.types.is_struct(type_) and {f.name for f in type_} - {"found"} == {"bytes", "path"}:
        if is_image:
            yield _Leaf(path, 0, "picture")
        else:
            yield _Leaf((*path, "path"), depth, "str")
    elif pa.types.is_struct(type_):
        for member in type_:
            yield from _leaves((*path, member.name), member.type, feature.get(member.name), depth)
    elif "binary" in str(type_) and not depth:
        yield _Leaf(
            path, 0, "picture" if re.search("im(a?ge?)|jpe?g|png", path[-1], re.I) else "bytes"
        )
    elif not pa.types.is_null(type_):
        dtypes = {"int": "int64", "float|double": "float64", "bool": "bool", "string": "str"}
        dtype = next((v for k, v in dtypes.items() if re.search(k, str(type_))), "json")
        names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        yield _Leaf(path, depth, dtype, tuple(map(nfc, map(str, names or ()))))


def _at(value: Any, path: Path) -> Any:
    """A member of a row, whether objects are a dict of lists or a list of dicts."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        return [_at(each, path) for each in value]
    return _at(value.get(path[0]), path[1:])


@dataclass
class _Table:
    """The rows of one split that are in one file, in one Dataset, or in `rows`."""

    name: str
    split: str
    schema: pa.Schema
    features: Mapping[str, Any] = field(default_factory=dict)
    root: Folder | None = None
    groups: list[tuple[int, int]] = field(default_factory=list)  # Each one's rows and bytes.
    dataset: Any = None
    rows: list[Row] | None = None

    @classmethod
    def of_file(cls, root: Folder, name: str) -> "_Table":
        with _opened(root, name, SourceError) as file:
            if isinstance(file, pq.ParquetFile):
                parts = map(file.metadata.row_group, range(file.num_row_groups))
                schema, groups = file.schema_arrow, [(p.num_rows, p.total_byte_size) for p in parts]
            else:
                sizes = [(batch.num_rows, batch.nbytes) for batch in file]
                schema, groups = file.schema, [(sum(n for n, _ in sizes), sum(b for _, b in sizes))]
        saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        shard = _SHARD.match(basename(name))
        words = [*([shard[1]] if shard else ()), stem_of(name), *name.split("/")[-2::-1]]
        own = (
            [shard[1]]
            if shard and shard[1] != "data"
            else [basename(dirname(name))]
            if shard
            else []
        )
        split = next(iter([*filter(is_split, words), *own]), "")
        features = saved.get("info", {}).get("features") or {}
        return cls(name, split, schema, features, root, groups)

    @property
    def count(self) -> int:
        return sum(rows for rows, _ in self.groups) if self.dataset is None else len(self.dataset)

    @property
    def is_mapped(self) -> bool:
        ds = self.dataset
        return ds is not None and bool(ds.cache_files) and ds.data.nbytes > _MOST_BYTES_SENT

    def leaves(self) -> list[_Leaf]:
        found = (_leaves((f.name,), f.type, self.features.get(f.name)) for f in self.schema)
        return [leaf for own in found for leaf in own if not leaf.path[0].startswith("__")]

    def head(self, count: int) -> list[Row]:
        if self.dataset is not None:
            return list(self.dataset[:count].to_pylist())
        if self.rows is not None or self.root is None:
            return (self.rows or [])[:count]
        with suppress(BadSample):
            groups = (_rows_in(self.root, self.name, n) for n in range(len(self.groups)))
            return list(islice((row for rows in groups for row in rows), count))
        return []

    def column(self, path: Path) -> list[Any]:
        """One member of every row, without the pictures' bytes."""
        if path[0] not in self.schema.names:
            return [None] * len(self.rows or ())
        if self.rows is not None:
            return [_at(row, path) for row in self.rows]
        if self.dataset is not None:
            tables: Iterable[Any] = self.dataset.select_columns(path[0]).iter(1024)
            return [each for table in tables for each in _members(table, path)]
        assert self.root
        with _opened(self.root, self.name, SourceError) as file:
            if isinstance(file, pq.ParquetFile):
                return _members(
                    file.read([".".join(path) if path[1:] == ("path",) else path[0]]), path
                )
            return [each for batch in file for each in _members(batch, path)]

    def values(self, path: Path) -> Iterator[Any]:
        cells = self.column(path)
        return (each for cell in cells for each in (cell if isinstance(cell, list) else [cell]))

    def items(self, keys: list[str]) -> Iterator[tuple[RowsToRead, int]]:
        if self.dataset is not None:
            size = self.dataset.data.nbytes // max(self.dataset.data.num_rows, 1) + 1
            size = size if size > 2000 else 100_000  # Its images are files.
            step = max(1, _BYTES_PER_ITEM // size) if self.is_mapped else 1
            rows = [] if self.is_mapped else self.dataset[:].to_pylist()
            for at in range(0, len(keys), step):
                own = keys[at : at + step]
                yield RowsToRead(own, self.name, at, rows[at : at + 1] or None), size * len(own)
        elif self.rows is not None:
            for key, row, (_, size) in zip(keys, self.rows, self.groups, strict=True):
                yield RowsToRead([key], rows=[row]), size
        else:
            rest = iter(keys)
            for number, (count, size) in enumerate(self.groups):
                yield RowsToRead(list(islice(rest, count)), self.name, number), size


def _members(table: Any, path: Path) -> list[Any]:
    column, rest = table[path[0]], path[1:]
    if rest and pa.types.is_struct(column.type):
        column, rest = column.flatten()[column.type.get_field_index(rest[0])], rest[1:]
    return [_at(cell, rest) for cell in column.to_pylist()]


@contextmanager
def _opened(root: Folder, name: str, error_type: type[Exception]) -> Iterator[Any]:
    """A Parquet file, or the stream of batches that `save_to_disk` writes."""
    with root.open(name) as file:
        try:
            yield pq.ParquetFile(file) if name.endswith(".parquet") else pa.ipc.open_stream(file)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            if error_type is BadSample:
                raise BadSample("corrupt table", str(error), str(root / name)) from error
            raise SourceError(
                f"{root / name} cannot be read: {error} If it is a Git LFS pointer, or was cut "
                "short, download it again."
            ) from None


def _rows_in(root: Folder, name: str, group: int) -> Iterator[Row]:
    with _opened(root, name, BadSample) as file:
        is_parquet = isinstance(file, pq.ParquetFile)
        batches = (
            file.iter_batches(_ROWS_AT_A_TIME, [group], use_threads=False) if is_parquet else file
        )
        for batch in batches:
            yield from batch.to_pylist()


def _tables_of(source: Any) -> list[_Table]:
    splits = source if isinstance(source, Mapping) else {"": source}
    if not splits or not all(hasattr(each, "cache_files") for each in splits.values()):
        raise SettingError(
            f"read_huggingface takes a path, a datasets.Dataset or a DatasetDict, not a "
            f"{type(source).__name__}. Load a dataset without streaming=True."
        )
    return [
        _Table(
            str(name),
            str(name),
            each.data.schema,
            each.features.to_dict(),
            dataset=each.with_format("arrow"),
        )
        for name, each in splits.items()
    ]


def _tables_of_metadata(
    root: Folder, names: list[str], files: Mapping[str, int], images: list[str]
) -> list[_Table]:
    """A table for each split of an `imagefolder`, with a row for each image that is not listed."""
    find, splits, claimed = FileFinder(images), dict[str, list[Row]](), set[str]()

    def add(row: Row, path: str) -> None:
        splits.setdefault(next(filter(is_split, path.split("/")[:-1]), ""), []).append(row)

    for name in names:
        for written in _read_metadata(root, name, find):
            row: Row = {}
            for column, value in written.items():
                if column.endswith("file_name") and isinstance(value, str):
                    path = normpath(f"{dirname(name)}/{value}".replace("\\", "/")).lstrip("/")
                    found = [path] if path in files else find(value, name)
                    claimed.update(found)
                    cell = {
                        "bytes": None,
                        "path": path,
                        "found": found[0] if len(found) == 1 else "",
                    }
                    row[column.removesuffix("file_name").rstrip("_") or "image"] = cell
                elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
                    members = dict.fromkeys(member for each in value for member in each)
                    row[column] = {m: [each.get(m) for each in value] for m in members} or None
                else:
                    row.setdefault(column, value)
            add(row, row["image"]["path"] if isinstance(row.get("image"), dict) else name)
    homes = tuple(name.removesuffix(basename(name)) for name in names)
    for name in images:
        if name not in claimed and (name.startswith(homes) or is_split(name.partition("/")[0])):
            add({"image": {"bytes": None, "path": name, "found": name}, "__unlisted__": True}, name)

    tables = []
    for split, rows in splits.items():
        try:
            schema = pa.schema(list(pa.array(rows).type))
        except (pa.ArrowException, OverflowError) as error:
            raise SourceError(f"A column of {root / names[0]} changes its type: {error}.") from None
        sizes = [(1, files.get(_at(row, ("image", "found")) or "", 100_000)) for row in rows]
        tables.append(_Table(split, split, schema, root=root, groups=sizes, rows=rows))
    return tables


def _read_metadata(root: Folder, name: str, find: FileFinder) -> list[Row]:
    if name.endswith(".parquet"):
        with _opened(root, name, SourceError) as file:
            return list(file.read().to_pylist())
    if name.endswith(".csv"):
        table = read_table(root / name, find, name)
        columns = {"file_name": table.names} | {h: _typed(c) for h, c in table.columns.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    rows = []
    for number, line in enumerate(read_text(root, name).split("\n"), start=1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise SourceError(f"{root / name}: line {number} is no JSON object: {error}.") from None
    return rows


def _typed(cells: Sequence[str]) -> list[Any]:
    """A CSV column as numbers, lists or dicts, if every cell is one; otherwise as text."""
    nested = all(cell[0] in "[{" for cell in cells if cell)  # pandas writes those as Python does.
    parsers: list[Any] = [json.loads, ast.literal_eval]
    for parse in parsers[: 1 + nested]:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if not any(re.match(r"0\d|['\"]", cell) for cell in cells):
                return [parse(cell) if cell else None for cell in cells]
    return list(cells)


def _keys(tables: list[_Table], image: Path, *, with_split: bool) -> list[list[str]]:
    """Each table's keys: the images' names if they are distinct, or else the rows' numbers."""
    if tables[0].rows is not None:
        paths = [[_at(r, (*image, "path")) or "" for r in t.rows or ()] for t in tables]
        found = [[key_of(path) for path in own] for own in paths]
    else:
        has_paths = all(pa.types.is_struct(t.schema.field(image[0]).type) for t in tables)
        paths = [t.column((*image, "path")) if has_paths else [None] * t.count for t in tables]
        found = [
            [f"{t.split}/" * with_split + stem_of(p.replace("\\", "/")) if p else "" for p in own]
            for t, own in zip(tables, paths, strict=True)
        ]
    every = [key for own in found for key in own]
    if all(every) and len(set(every)) == len(every):
        return found
    numbers = {table.split: iter(range(len(every))) for table in tables}
    return [
        [f"{t.split}/" * with_split + str(next(numbers[t.split])) for _ in own]
        for t, own in zip(tables, found, strict=True)
    ]


read_huggingface = dataset_function("read_huggingface", HuggingFaceReader)
