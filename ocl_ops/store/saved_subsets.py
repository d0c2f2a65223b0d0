"""A subset as a small JSON file, which names its store and its members."""

import json
import posixpath
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import StoreError
from ocl_ops.io.folder import Folder
from ocl_ops.store.classes import IdMaps
from ocl_ops.store.commit import writing_to
from ocl_ops.store.manifest import (
    MANIFEST,
    Manifest,
    check_checksum,
    encode_checked,
    naming_bad_json,
)
from ocl_ops.store.row_groups import RowGroupReader, checksum_of

_FORMAT = "ocl-ops subset"


def is_saved_subset(file: Folder) -> bool:
    with suppress(OSError):
        if file.is_file():
            with file.open("") as opened:
                return f'"{_FORMAT}"'.encode() in opened.read(128)
    return False


def save_subset(subset: RowGroupReader, file: Folder) -> None:
    members = np.zeros(subset.manifest.rows, bool)
    members[slice(None) if subset.chosen is None else subset.chosen] = True
    beside = file.fs.equals(subset.folder.fs)
    saved = {
        "format": _FORMAT,
        "store": subset.path,
        "relative_path": posixpath.relpath(subset.folder.path, file.path) if beside else None,
        "samples": len(subset),
        "parts": len(subset.parts),
        "parts_crc32": checksum_of(subset.parts),
        "members": b64encode(np.packbits(members).tobytes()).decode(),
        "id_maps": {field: list(ids.items()) for field, ids in subset.id_maps.items()},
        "manifest": replace(subset.manifest, parts=[], key_index=None).to_json(),
        "order": list(subset.kinds),
    }
    with writing_to(file):
        if file.exists() and not is_saved_subset(file):
            raise StoreError(f"{file} exists, and is not a saved subset. Name another file.")
        file.save("", encode_checked(_sorted(saved)))


def load_subset(file: Folder) -> tuple[Manifest, Array | None, IdMaps]:
    """The store as it was when the subset was saved; the subset's rows; and its class ids."""
    with naming_bad_json(file):
        saved = json.loads(file.read(""))
        check_checksum(_sorted(saved))
        # The relative path comes first, so that a store and its subsets can be moved together.
        folder = replace(file, path=posixpath.normpath(file.join(saved["relative_path"] or "")))
        if not folder.is_file(MANIFEST):
            folder = Folder.at(saved["store"])
        now = Manifest.read(folder)
        parts = now.parts[: saved["parts"]]  # An append only adds parts at the end.
        if checksum_of(parts) != saved["parts_crc32"]:
            raise StoreError(
                f"{file} is a subset of a store that {folder} no longer holds: it has been "
                "replaced. Make the subset again."
            )
        then = Manifest.from_json(folder, saved["manifest"])
        then = replace(then, kinds={name: then.kinds[name] for name in saved["order"]})
        manifest = replace(then, parts=parts, key_index=now.key_index, has_checksum=True)
        members = np.unpackbits(np.frombuffer(b64decode(saved["members"]), np.uint8))
        chosen = None if saved["samples"] == manifest.rows else np.flatnonzero(members)
        return manifest, chosen, {field: dict(ids) for field, ids in saved["id_maps"].items()}


def _sorted(saved: Any) -> Any:
    """People commit these files, and their formatters sort the keys."""
    return json.loads(json.dumps(saved, sort_keys=True))
