"""A file that holds many samples, as a stream of unpacked bytes."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, cast

import pyarrow as pa

from ocl_ops.errors import BadSample, SourceError
from ocl_ops.io.folder import Folder
from ocl_ops.limits import check_bytes

_SIGNATURES = {
    **{b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"},
    **dict.fromkeys((b"x\x01", b"x^", b"x\x9c", b"x\xda"), "gzip"),  # Arrow's reads zlib's too.
}
_STEP, _UNMEASURED_BYTES = 4 << 20, 64 << 20
_BUFFERS = (16 << 10, _STEP)  # For a disk, and for an object store.


@dataclass(frozen=True)
class Container:
    """One file. `name` is its path below the folder that all of a dataset's files share."""

    root: Folder
    name: str
    size: int

    def __str__(self) -> str:
        return str(self.root / self.name)

    def open(self, is_plain: Callable[[bytes], bool]) -> BinaryIO:
        """The unpacked bytes, seekable unless compressed. `is_plain` judges the first 512."""
        file = io.BufferedReader(_RetryingFile(self), _BUFFERS[self.root.is_remote])
        head = file.peek(512)[:512]
        codec = next((name for mark, name in _SIGNATURES.items() if head.startswith(mark)), None)
        if codec is None or is_plain(head):
            return file
        return cast(BinaryIO, _Unpacking(self, pa.CompressedInputStream(file, codec)))

    def begins_as(self, is_plain: Callable[[bytes], bool]) -> bool:
        try:
            with self.open(is_plain) as file:
                return is_plain(file.read(512))
        except (OSError, SourceError):
            return False


class _RetryingFile(io.RawIOBase):
    """A file whose failed reads are tried again."""

    def __init__(self, container: Container) -> None:
        self._container, self._position = container, 0
        self._file = container.root.open(container.name)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._container.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._container.size:
            return 0
        self._position += (count := self._container.root.retrying(partial(self._fill, buffer)))
        return count

    def _fill(self, buffer: Any) -> int:
        self._file.seek(self._position)
        return int(self._file.readinto(buffer))

    def close(self) -> None:
        if not self.closed and hasattr(self, "_file"):
            self._file.close()
        super().close()


class _Unpacking(io.RawIOBase):
    """A compressed file. It goes forward only, and its damage is the user's error."""

    def __init__(self, container: Container, stream: pa.NativeFile) -> None:
        self._container, self._stream, self._position = container, stream, 0

    def read(self, size: int = -1) -> bytes:
        try:
            data: bytes = self._stream.read(size)
        except OSError as error:
            cause = f"it cannot be unpacked ({error}), so it is damaged or cut off"
            raise damaged(self._container, self._position, cause) from None
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while self._position < offset and self.read(min(offset - self._position, _STEP)):
            pass
        return self._position

    def close(self) -> None:
        self._stream.close()
        super().close()


def damaged(container: Container, offset: int, cause: str) -> SourceError:
    return SourceError(f"{container}, at offset {offset}: {cause}. Copy or write the file again.")


def inflate(data: bytes) -> bytes:
    """Unpack gzip or zlib data. What is large is measured first, and only then kept."""

    def unpacking() -> pa.NativeFile:
        return pa.CompressedInputStream(pa.BufferReader(data), "gzip")

    pieces, size, stream = [], 0, unpacking()
    try:
        while piece := stream.read(_STEP):
            check_bytes(size := size + len(piece))
            if size <= _UNMEASURED_BYTES:
                pieces.append(piece)
    except OSError as error:
        raise BadSample("corrupt compressed data", str(error)) from error
    return b"".join(pieces) if size <= _UNMEASURED_BYTES else bytes(unpacking().read(size))
