"""Make a write visible, deleting only what earlier writes made."""

import re
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from ocl_ops.errors import StoreError
from ocl_ops.io.folder import Folder
from ocl_ops.store.lease import LEASE_NAME, Lease
from ocl_ops.store.manifest import MANIFEST, PART_NAME, STAGING_PREFIX, Manifest

RECEIPT_SUFFIX = ".receipt"
_STAGING_NAME = re.compile(STAGING_PREFIX + "([0-9a-f]{12})")
_HARMLESS = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


@dataclass(frozen=True)
class Workspace:
    """Where the tasks of one write put their files."""

    store: Folder
    id: str
    format: str

    @property
    def staging(self) -> Folder:
        return self.store / f"{STAGING_PREFIX}{self.id}"

    @property
    def parts(self) -> Folder:
        """Moving an object means copying it, so remote parts are written where they will stay."""
        return self.store if self.store.is_remote else self.staging

    def new_part_name(self, task: int) -> str:
        """Sorts in the store's order, and is never reused: a retry cannot touch a finished file."""
        unique = f"{time.time_ns() // 1000}{uuid.uuid4().int % 10_000:04}"
        return f"part-{self.id}-{task:07}-{unique}.{self.format}"


class Transaction:
    """One write, which takes over the workspace of an earlier one that did not finish."""

    def __init__(self, folder: Folder, format: str, *, overwrite: bool) -> None:
        self._folder, self._overwrite, self.lease = folder, overwrite, Lease(folder)
        self._check_target()
        self._new_folders = _folders_to_make(folder)
        try:
            with writing_to(folder):
                folder.fs.create_dir(folder.path)
                self.lease.acquire()
                self._check_target()
                self.workspace = self._take_workspace(format)
        except BaseException:
            self._leave()
            raise

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the workspace's other parts and receipts."""
        self._check_lease()  # A successor works in the same workspace.
        staging = self.workspace.staging
        staging.delete([name for name in staging.files() if name not in names])
        self._folder.delete([n for n in self._unlisted({self.workspace.id}) if n not in names])

    def commit(self, store: Manifest) -> None:
        """Publish the parts that `store` lists; any others are retries' leftovers."""
        folder, workspace = self._folder, self.workspace
        with writing_to(folder):
            self._check_lease()
            sizes = workspace.parts.files()
            for part in store.parts:
                if sizes.get(part.name) != part.bytes:
                    raise StoreError(f"{workspace.parts / part.name} is missing or cut. Run again.")
            old = self._check_target()
            if old:  # If this write dies before it has swept, the next knows the old files by this.
                folder.fs.create_dir(folder.join(STAGING_PREFIX + _write_of(old.parts[0].name)))
            if folder.is_remote:
                folder.write(MANIFEST, store.encode())
            else:
                self._publish_locally(store)
        with suppress(OSError):  # The store stands, and the next write sweeps again.
            folder.sync([""])  # The new manifest must reach the disk before any deletion does.
            self._sweep(self._unfinished_writes())
        self.lease.release()

    def abort(self) -> None:
        """Clear up, unless there is finished work for the next run to use."""
        with suppress(OSError, StoreError):  # The error that led here is the one to report.
            names = self.workspace.staging.files()
            if self.lease.is_held() and not any(name.endswith(RECEIPT_SUFFIX) for name in names):
                self.keep_only(())
                if not self._folder.is_remote:  # There, it marks a straggler's parts as ours.
                    self._sweep({self.workspace.id})
        self._leave()

    def _publish_locally(self, store: Manifest) -> None:
        """In an order that lets no power cut leave a manifest without its whole files."""
        folder, staging = self._folder, self.workspace.staging
        names = [part.name for part in store.parts]
        staging.write(MANIFEST, store.encode())
        staging.sync([*names, MANIFEST])
        for name in names:
            folder.fs.move(staging.join(name), folder.join(name))
        folder.sync([""])
        folder.fs.move(staging.join(MANIFEST), folder.join(MANIFEST))

    def _check_lease(self) -> None:
        if not self.lease.is_held():
            raise StoreError(
                f"Another write to {self._folder} took over from this one. Let it end."
            )

    def _leave(self) -> None:
        self.lease.release()
        with suppress(OSError):
            for folder in self._new_folders:
                with suppress(FileNotFoundError):
                    folder.rmdir()  # It fails if anything has been put there.

    def _take_workspace(self, format: str) -> Workspace:
        folder = self._folder
        earlier = (Workspace(folder, write, format) for write in self._unfinished_writes())
        fresh = Workspace(folder, uuid.uuid4().hex[:12], format)
        workspace = max(earlier, key=lambda each: len(each.staging.files()), default=fresh)
        folder.fs.create_dir(workspace.staging.path)
        if not folder.is_remote:
            for name in self._unlisted({workspace.id}):  # It died in the middle of its commit.
                folder.fs.move(folder.join(name), workspace.staging.join(name))
        return workspace

    def _check_target(self) -> Manifest | None:
        """The store that this write replaces, if any."""
        folder = self._folder
        if folder.is_file():
            raise StoreError(f"{folder} is a file. Name a new or empty folder for the store.")
        if folder.exists(MANIFEST):
            old = Manifest.read(folder)
            if not self._overwrite:
                raise StoreError(
                    f"{folder} already holds a store of {old.rows:,} samples. Pass overwrite=True "
                    "(--overwrite) to replace it, or name another folder."
                )
            return old
        names, unfinished = (*folder.files(), *folder.folders()), self._unfinished_writes()
        for name in names:
            ours = _write_of(name) in unfinished or _STAGING_NAME.fullmatch(name)
            if not (ours or LEASE_NAME.fullmatch(name) or name in _HARMLESS):
                raise StoreError(
                    f"{folder} is not a store and is not empty (it holds {name!r}), so it is "
                    "left alone. Name a new or empty folder."
                )
        return None

    def _unfinished_writes(self) -> set[str]:
        return {match[1] for match in map(_STAGING_NAME.fullmatch, self._folder.folders()) if match}

    def _unlisted(self, writes: set[str]) -> list[str]:
        """The parts of these writes that lie in the store's folder, but not in its manifest."""
        folder = self._folder
        listed = {p.name for p in Manifest.read(folder).parts} if folder.exists(MANIFEST) else set()
        return [n for n in folder.files() if _write_of(n) in writes and n not in listed]

    def _sweep(self, writes: set[str]) -> None:
        self._folder.delete(self._unlisted(writes))
        for write in writes:
            self._folder.fs.delete_dir(self._folder.join(STAGING_PREFIX + write))


@contextmanager
def writing_to(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot write to {folder}: {str(error).rstrip('.')}. It needs free space, and every "
            "node must reach it and be allowed to write there. Then run again."
        ) from error


def _folders_to_make(folder: Folder) -> list[Path]:
    """A local folder and those above it, as far as they do not exist yet; deepest first."""
    path = Path(folder.path)
    lineage = () if folder.is_remote else (path, *path.parents)
    return list(takewhile(lambda each: not each.exists(), lineage))


def _write_of(name: str) -> str:
    """The id of the write that made a part, or "" for any other name."""
    match = PART_NAME.fullmatch(name)
    return match["write"] if match else ""
