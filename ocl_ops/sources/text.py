"""The one place where a dataset's bytes become text."""

import json
import unicodedata

from ocl_ops.errors import BadSample, SourceError
from ocl_ops.io.folder import Folder


def as_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, as `json.loads` reads bytes."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        detail = f"line {line} has the byte 0x{error.object[error.start]:02x}; save it as UTF-8"
        raise BadSample("text that is not UTF-8", detail) from None


def read_text(folder: Folder, name: str) -> str:
    """A file that the whole dataset depends on, so any fault is a SourceError."""
    try:
        return as_text(folder.read(name))
    except BadSample as bad:
        raise SourceError(f"{folder / name}: {bad}.") from None


def read_lines(folder: Folder, name: str) -> list[str]:
    """A list of names: its lines that are not blank, stripped and in NFC."""
    return [line.strip() for line in nfc(read_text(folder, name)).splitlines() if line.strip()]


def nfc(name: str) -> str:
    """One spelling for "café", which macOS writes with a separate accent and others without."""
    return unicodedata.normalize("NFC", name)
