"""A member's bytes as fields. Its extensions are undone from the right, as OCLF does."""

import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from ocl_ops.arrays import Sample, as_array, is_tensor
from ocl_ops.codecs.image import EncodedImage, open_picture, to_rgb
from ocl_ops.codecs.png import is_deep_png
from ocl_ops.errors import BadSample, SourceError
from ocl_ops.fields.kinds import CANONICAL, NAMED, Kind, Kinds
from ocl_ops.limits import check_bytes
from ocl_ops.sources.containers.guessing import LABELS, MEASURES
from ocl_ops.sources.containers.pictures import decode_map
from ocl_ops.sources.containers.schema import padded_rows
from ocl_ops.sources.folders import IMAGE_SUFFIXES

_TYPES = {
    **{suffix[1:]: "image" for suffix in IMAGE_SUFFIXES},
    **dict.fromkeys(("txt", "text"), "text"),
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id", "count"), "integer"),
    **dict.fromkeys(("pyd", "pickle", "pkl"), "pickle"),
    **dict.fromkeys(("pt", "pth"), "torch"),
    **{"json": "json", "jsn": "json", "npy": "npy", "npz": "npz"},
}
_DAMAGE = (ValueError, EOFError, OverflowError, RecursionError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Suffix:
    """What follows a member's key. `name` is the field's, and `type` is "" for raw bytes."""

    name: str
    type: str
    gzipped: bool
    bare: bool = False


@lru_cache(maxsize=4096)
def parse_suffix(suffix: str) -> Suffix:
    parts = suffix.split(".")
    gzipped = len(parts) > 1 and parts[-1].lower() in ("gz", "gzip")
    *name, extension = parts[: len(parts) - gzipped]
    type_ = _TYPES.get(extension.lower(), "")
    if not type_:
        return Suffix(".".join([*name, extension]), "", gzipped)
    if name:
        return Suffix(".".join(name), type_, gzipped)
    usual = "image" if type_ == "image" else "label" if extension.lower() == "cls" else None
    return Suffix(usual or extension.lower(), type_, gzipped, bare=True)


def kind_of_picture(name: str, data: bytes) -> Kind:
    """Whether an image file is a picture, or holds ids or measurements."""
    picture = open_picture(data, "corrupt image")
    if name == "image" or picture.format == "JPEG":
        return NAMED["image"]
    if not MEASURES.search(name) and (LABELS.search(name) or picture.mode in ("P", "1")):
        return CANONICAL["class_map"] if name == "class_map" else NAMED["label_map"]
    if MEASURES.search(name) or is_deep_png(data) or picture.mode in ("F", "I"):
        return NAMED["dense"]
    return NAMED["label_map" if name == "png" and picture.mode == "L" else "image"]


@dataclass(frozen=True)
class Decoder:
    """`kinds` says which image files are not pictures, and which JSON is to stay text."""

    kinds: Kinds
    allow_pickle: bool

    def __call__(self, name: str, type_: str, data: bytes, where: str) -> Sample:
        """Raises BadSample."""
        kind = self.kinds.get(name)
        if type_ == "image":
            if kind is None or kind.role == "image":
                return {name: EncodedImage.from_file(data)}
            return {name: decode_map(data, kind)}
        try:
            if type_ in ("text", "integer", "json"):
                return {name: _from_text(data.decode("utf-8-sig"), type_, kind)}
            if type_ == "npy":
                return _flattened(name, self._array(data, where))
            if type_ == "npz":
                return _flattened(name, self._arrays(data, where))
        except (*_DAMAGE, NotImplementedError, RuntimeError) as error:
            raise BadSample(f"corrupt {type_} member", str(error)) from error
        return _flattened(name, self._unpickled(type_, data, where)) if type_ else {name: data}

    def _array(self, data: bytes, where: str) -> Any:
        shape, fortran, dtype = _npy_header(data[: (offset := _npy_offset(data))])
        if dtype.hasobject:
            return self._unpickled("pickle", data[offset:], where)
        if (needed := prod(shape) * dtype.itemsize) != len(data) - offset or not dtype.itemsize:
            raise ValueError(f"{dtype} {shape} takes {needed} bytes, not {len(data) - offset}")
        check_bytes(prod(length or 1 for length in shape))
        array = np.frombuffer(data, dtype, offset=offset)
        array = array.reshape(shape, order="F" if fortran else "C")
        return array.astype(dtype.newbyteorder("="), copy=False)

    def _arrays(self, data: bytes, where: str) -> Sample:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            check_bytes(sum(entry.file_size for entry in entries))
            if any(
                e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries
            ):
                raise ValueError("it is compressed in a way that NumPy does not use")
            return {
                entry.filename.removesuffix(".npy"): self._array(
                    archive.open(entry).read(entry.file_size), where
                )
                for entry in entries
            }

    def _unpickled(self, type_: str, data: bytes, where: str) -> Any:
        if not self.allow_pickle:
            raise refusal(where)
        try:
            if type_ == "pickle":
                return pickle.loads(data)
            import torch

            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        except Exception as error:  # A pickle can raise anything.
            raise BadSample("corrupt pickle member", f"{type(error).__name__}: {error}") from error


def refusal(where: str) -> SourceError:
    return SourceError(
        f"{where} is pickled, and loading a pickle can run any code. If you trust its author, "
        "pass allow_pickle=True (--allow-pickle)."
    )


def _from_text(text: str, type_: str, kind: Kind | None) -> Any:
    if type_ == "text" or (kind and kind.dtype == "str" and not kind.ndim):
        return text
    if type_ == "integer":
        return np.int64(text)
    value = json.loads(text)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    if isinstance(value, dict | str):
        return text
    try:
        array = np.array(value)
    except ValueError:  # Rows of different lengths.
        return text
    return None if value is None else array if array.dtype.kind in "biuf" else text


def _npy_offset(data: bytes) -> int:
    width = 2 if data[6:7] == b"\x01" else 4
    return 8 + width + min(int.from_bytes(data[8 : 8 + width], "little"), 1 << 16)


@lru_cache(maxsize=256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Remembered, since NumPy compiles it as Python, which takes longer than a small array."""
    file = io.BytesIO(header)
    old = npy.read_magic(file) == (1, 0)
    try:
        return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except Exception as error:  # Among them the tokenizer's own.
        raise ValueError(f"its header cannot be read: {error}") from error


def _flattened(name: str, value: Any) -> Sample:
    """Mappings give dotted names, text arrays lists, and ragged rows a padded array."""
    if isinstance(value, Mapping):
        prefix = "" if name in _TYPES else f"{name}."  # A bare `.npz` has no name of its own.
        parts = (_flattened(f"{prefix}{key}", item) for key, item in value.items())
        return {field: item for part in parts for field, item in part.items()}
    if isinstance(value, Image.Image):
        return {name: to_rgb(value)}
    if value is None or isinstance(value, str | bytes):
        return {name: value}
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            value = np.fromiter(value, object)
    array = as_array(value) if is_tensor(value) else np.asarray(value)
    if array.dtype.kind in "biuf":
        return {name: array}
    if array.dtype.names:
        return _flattened(name, {key: array[key] for key in array.dtype.names})
    items = [
        item.decode(errors="backslashreplace") if isinstance(item, bytes) else item
        for item in array.ravel().tolist()
    ]
    if all(isinstance(item, str) for item in items):
        return {name: items if array.ndim else items[0]}
    if not array.ndim and isinstance(items[0], Mapping):
        return _flattened(name, items[0])
    if array.ndim == 1 and all(isinstance(item, np.ndarray | list) for item in items):
        rows = [np.asarray(item) for item in items]
        if all(row.ndim == rows[0].ndim > 0 and row.dtype.kind in "biuf" for row in rows):
            return padded_rows(name, rows)
    try:
        return {name: json.dumps(items if array.ndim else items[0], default=np.ndarray.tolist)}
    except TypeError:
        raise BadSample(
            "member that cannot be stored", f"{name!r} holds {items[0]!r:.60}"
        ) from None
