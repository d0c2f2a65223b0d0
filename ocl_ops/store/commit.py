"""Make a write visible, deleting only what earlier writes made."""

import uuid
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath

from ocl_ops.engine.files import Folder
from ocl_ops.errors import StoreError
from ocl_ops.store.manifest import MANIFEST, PART_NAME, Store

_STAGING_PREFIX = "_writing-"
_HARMLESS = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


class Transaction:
    """One write. Files gather in `staging`, where readers do not look, until `commit`."""

    def __init__(self, folder: Folder, *, overwrite: bool) -> None:
        self._folder, self._overwrite, self._id = folder, overwrite, uuid.uuid4().hex[:12]
        self._check_target()
        lineage = (replace(folder, path=str(p)) for p in PurePosixPath(folder.join("_")).parents)
        self._new_folders = list(takewhile(lambda each: not each.exists(), lineage))
        self.staging = folder / f"{_STAGING_PREFIX}{self._id}"
        try:
            folder.fs.create_dir(self.staging.path)
        except OSError as error:
            raise StoreError(
                f"Cannot write to {folder}: {error}. Choose another folder."
            ) from error

    def commit(self, staged: Store) -> Store:
        """Publish the parts that `staged` lists; any others in staging are retries' leftovers."""
        folder, fs = self._folder, self._folder.fs
        old = self._check_target()
        if old:  # If this write dies before it has swept, the next knows the old files by this.
            fs.create_dir(folder.join(_STAGING_PREFIX + _write_of(old.parts[0].name)))
        parts = []
        for index, part in enumerate(staged.parts):
            parts.append(replace(part, name=f"part-{self._id}-{index:05}.parquet"))
            fs.move(self.staging.join(part.name), folder.join(parts[-1].name))
        store = replace(staged, folder=folder, parts=parts)
        self.staging.write(MANIFEST, store.manifest().encode())
        fs.move(self.staging.join(MANIFEST), folder.join(MANIFEST))
        for write in self._unfinished_writes():
            self._sweep(write)
        return store

    def abort(self) -> None:
        with suppress(OSError):  # The error that led here is the one to report.
            self._sweep(self._id)
            for folder in self._new_folders:
                if not (folder.files() or folder.folders()):
                    folder.fs.delete_dir(folder.path)

    def _check_target(self) -> Store | None:
        """The store that this write replaces, if any."""
        folder = self._folder
        if folder.is_file():
            raise StoreError(f"{folder} is a file. Name a new or empty folder for the store.")
        if folder.exists(MANIFEST):
            old = Store.open(folder)
            if not self._overwrite:
                raise StoreError(
                    f"{folder} already holds a store of {len(old):,} samples. Pass overwrite=True "
                    "(--overwrite) to replace it, or name another folder."
                )
            return old
        unfinished = self._unfinished_writes()
        for name in (*folder.files(), *folder.folders()):
            ours = _write_of(name) in unfinished or name.removeprefix(_STAGING_PREFIX) in unfinished
            if not ours and name not in _HARMLESS:
                raise StoreError(
                    f"{folder} is not a store and is not empty (it holds {name!r}), so it is "
                    "left alone. Name a new or empty folder."
                )
        return None

    def _unfinished_writes(self) -> set[str]:
        names = (name for name in self._folder.folders() if name.startswith(_STAGING_PREFIX))
        writes = (name.removeprefix(_STAGING_PREFIX) for name in names)
        return {write for write in writes if _write_of(f"part-{write}-0.parquet")}

    def _sweep(self, write: str) -> None:
        """Delete a write's staging folder, and those of its parts that no manifest lists."""
        folder = self._folder
        listed = {p.name for p in Store.open(folder).parts} if folder.exists(MANIFEST) else set()
        for name in folder.files():
            if _write_of(name) == write and name not in listed:
                folder.fs.delete_file(folder.join(name))
        folder.fs.delete_dir(folder.join(_STAGING_PREFIX + write))


def _write_of(name: str) -> str:
    """The id of the write that made a part, or "" for any other name."""
    match = PART_NAME.fullmatch(name)
    return match["write"] if match else ""
