"""Let workers import the driver's own modules, in their latest version.

Ray does not put a script's folder on the workers' path in a job with a working directory, and a
worker keeps a module for as long as it lives, even after the driver has reloaded it.
"""

import importlib
import os
import site
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from importlib.metadata import packages_distributions
from operator import getitem
from pathlib import Path
from typing import Any

import psutil

from ocl_ops.io.folder import in_job_cache

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_INSTALLED = tuple(os.path.join(folder, "") for folder in _LIBRARIES)
_KEPT = ("__main__", "__mp_main__", "ocl_ops")
_seen: set[str] = set()
_last_check = psutil.Process().create_time()


class WithImports:
    """Wraps a value that may hold a user's code, for a task. It unpickles as the value itself."""

    def __init__(self, value: Any, imports: "Imports | None" = None) -> None:
        self._value, self._imports = value, imports or Imports()

    def __call__(self, *args: Any) -> Any:
        return self._value(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._imports, self._value), 1)


class Imports:
    """The driver's import path. A worker takes it over when it unpickles this."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        _seen.add(self._id)
        folders = [Path(each).absolute() for each in sys.path]
        folders = [each for each in folders if not f"{each}/".startswith(_INSTALLED)]
        if in_job_cache(cwd := Path.cwd()):  # Each node has a copy of its own.
            folders = [f.relative_to(cwd) if f.is_relative_to(cwd) else f for f in folders]
        self._folders = list(map(str, folders))

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare, (self._id, self._folders)


def _prepare(id_: str, folders: list[str]) -> None:
    """Once for each `Imports`, so that saving a file does not change a job that is under way."""
    if id_ not in _seen:
        _seen.add(id_)
        paths = map(os.path.abspath, folders)
        sys.path[:0] = [path for path in paths if path not in sys.path]
        _forget_edited_modules()
        importlib.invalidate_caches()


def _forget_edited_modules() -> None:
    global _last_check
    since, _last_check = _last_check, time.time()
    edited: dict[str, bool] = {}
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(_INSTALLED) and package not in _KEPT:
            with suppress(OSError):
                edited[package] = edited.get(package, False) or os.stat(file).st_ctime > since
    if any(edited.values()):
        # The user's other modules may hold names from an edited one; libraries do not.
        libraries = packages_distributions()
        stale = {name for name, changed in edited.items() if changed or name not in libraries}
        for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
            del sys.modules[name]
