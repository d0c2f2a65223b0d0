"""Every file below a local folder, through links but never round in a circle."""

import os
from contextlib import suppress
from pathlib import Path


def local_files(root: str) -> dict[str, int]:
    """Path below `root` -> size in bytes. A link that leads nowhere counts as an empty file."""
    if not os.path.exists(root):
        return {}
    files: list[tuple[str, int]] = []
    _walk(root, "", [Path(root).resolve()], files)
    return dict(sorted(files))


def _walk(folder: str, prefix: str, way: list[Path], files: list[tuple[str, int]]) -> set[Path]:
    """`way` holds the real paths down to this folder. Returns those that links lead back to."""
    circles: set[Path] = set()
    with os.scandir(folder) as entries:
        for entry in entries:
            size, is_folder = 0, False
            with suppress(OSError):
                is_folder, size = entry.is_dir(), entry.stat().st_size
            if not is_folder:
                files.append((prefix + entry.name, size))
                continue
            real = Path(entry.path).resolve() if entry.is_symlink() else way[-1] / entry.name
            if any(earlier.is_relative_to(real) for earlier in way):
                circles.add(real)
                continue
            before = len(files)
            below = _walk(entry.path, f"{prefix}{entry.name}/", [*way, real], files)
            leads_back = any(each in way and not real.is_relative_to(each) for each in below)
            if leads_back and entry.is_symlink() and real.is_relative_to(way[0]):
                del files[before:]  # Two folders link to each other. Each is listed in its place.
            circles |= below
    return circles
