"""The line-by-line text files of a VOC dataset."""

from ocl_ops.engine.files import Folder
from ocl_ops.errors import SourceError


def read_lines(folder: Folder, name: str) -> list[str]:
    """The lines that are not blank, without the space around them."""
    text = folder.read(name).decode("utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise SourceError(f"{folder.join(name)} is not UTF-8 text. Save it as UTF-8.")
    return [line.strip() for line in text.splitlines() if line.strip()]
