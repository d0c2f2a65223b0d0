"""A folder that links give several paths is read once."""

import os
from collections.abc import Collection, Container

from ocl_ops.io.folder import Folder


def without_aliases(
    root: Folder, names: Collection[str], preferred: Container[str] = ()
) -> list[str]:
    """One path below `root` for each file: a preferred one, or else the one through no link."""
    if root.is_remote:
        return list(names)
    top = os.path.realpath(root.path)
    folders = {name.rpartition("/")[0] for name in names}
    real = {folder: os.path.realpath(os.path.join(top, folder)) for folder in folders}
    if len(set(real.values())) == len(real):
        return list(names)
    paths: dict[tuple[str, str], list[tuple[bool, bool, str]]] = {}
    for name in names:
        folder, _, base = name.rpartition("/")
        is_link = bool(folder) and real[folder] != os.path.join(top, folder)
        paths.setdefault((real[folder], base), []).append((name not in preferred, is_link, name))
    kept = {min(each)[-1] for each in paths.values()}
    return [name for name in names if name in kept]
