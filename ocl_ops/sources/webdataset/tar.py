"""The members of a tar, by `tarfile`, with an error wherever that would stop without a word."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ocl_ops.errors import SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.limits import MAX_BYTES
from ocl_ops.sources.containers.finding import containers_in
from ocl_ops.sources.containers.streams import Container, damaged
from ocl_ops.sources.folders import IMAGE_SUFFIXES

TAR_NAME = re.compile(r"\.(tar(\.gz|\.bz2|\.zst)?|tgz)$", re.I)
_BLOCK, _MOST_HEADER_BYTES = tarfile.BLOCKSIZE, 1 << 20


class Member(NamedTuple):
    """`offset` is where its data begins, and `fault` is why it has none."""

    name: str
    offset: int
    size: int
    link: str = ""
    fault: str = ""


def is_webdataset(location: Folder) -> bool:
    """Whether this is a tar, or a folder with more of them below it than images."""
    files = containers_in(location)
    if location.is_file():
        return is_tar(files[0]) or files[0].begins_as(is_header)
    images = sum(file.name.lower().endswith(IMAGE_SUFFIXES) for file in files)
    return sum(map(is_tar, files)) > images


def is_tar(file: Container) -> bool:
    return bool(TAR_NAME.search(file.name))


def is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "latin-1", "strict"))
    except tarfile.HeaderError:
        return False


def read_members(stream: BinaryIO, file: Container) -> Iterator[Member]:
    """Everything but folders, also of tars that were joined end to end. Damage is a SourceError."""
    headers: Any = _Headers(stream, file)
    is_ended = False
    while True:
        try:
            tar: Any = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="backslashreplace")
            while info := tar.next():
                tar.members.clear()  # It would keep them all.
                is_ended = False
                if not info.isdir() and info.type != b"V":
                    yield _member(info, file)
        except (tarfile.TarError, ValueError, RecursionError):
            is_ended = is_ended and len(headers.last) < _BLOCK
        at, is_whole = stream.tell() - len(headers.last), len(headers.last) == _BLOCK
        if is_whole and any(headers.last):
            doubt = "" if at else ", so this may not be a tar"
            raise damaged(file, at, f"a header fails its checksum{doubt}")
        if not is_whole:
            if is_ended and not any(headers.last):
                return
            raise damaged(file, at, "the tar is cut off before its end mark")
        is_ended = True


class _Headers:
    """A stream that keeps what was last read, which shows why `tarfile` has stopped."""

    def __init__(self, stream: BinaryIO, file: Container) -> None:
        self._stream, self._file, self.last = stream, file, b""
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise damaged(self._file, self.tell(), f"an extended header claims {size:,} bytes")
        self.last = self._stream.read(size)
        return self.last


def _member(info: tarfile.TarInfo, file: Container) -> Member:
    if info.issparse() or not 0 <= info.size <= MAX_BYTES:
        cause = "is sparse" if info.issparse() else f"is over the limit of {MAX_BYTES:,} bytes"
        raise SourceError(
            f"{file}, at offset {info.offset}: {info.name!r} {cause}. Make the tar again, without "
            "such members or --sparse."
        )
    name = posixpath.normpath(info.name).lstrip("/")
    if ".." in name and ".." in re.split(r"[/\\]", name):
        return Member(name, 0, 0, fault="name that leaves the tar")
    if info.issym() or info.islnk():
        folder = posixpath.dirname(name) if info.issym() else ""  # A hard link starts at the top.
        link = posixpath.normpath(posixpath.join(folder, info.linkname))
        return Member(name, 0, 0, link, "link to no earlier member")
    fault = "" if info.isreg() else "member that is not a file"
    return Member(name, info.offset_data, info.size, fault=fault)
