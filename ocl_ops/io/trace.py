"""What a task reads while it runs, so that a later run can tell whether its result still holds."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ocl_ops.report import Report

PACKAGE = Path(__file__).parents[1]
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
_COMPILED = (".pyc", ".nbi", ".nbc")
_UNTRACEABLE_EVENTS = frozenset(
    {"socket.connect", "socket.sendto", "subprocess.Popen", "os.system", "os.posix_spawn"}
    | {"os.spawn", "os.fork", "os.forkpty"}
)


@dataclass
class Trace:
    """Files are given as path -> stamp.

    Attributes:
        sources: What was opened through a Folder.
        side_files: What other Python code opened, such as an operator's table, named as it was.
        untraceable: Whether Python code asked a server or a program, which cannot be checked later.
    """

    sources: dict[str, str] = field(default_factory=dict)
    side_files: dict[str, str] = field(default_factory=dict)
    untraceable: bool = False
    report: Report = field(default_factory=Report)


_active: list[Trace] = []  # A worker runs one task at a time, but the task may start threads.
_written: set[str] = set()
_connections: set[tuple[int, int]] = set()  # The descriptor and inode of each that tasks opened.


def active_trace() -> Trace | None:
    return _active[-1] if _active else None


@contextmanager
def tracing() -> Iterator[Trace]:
    _listen()
    # A connection that is kept alive serves later tasks, and later runs, with no new event.
    _connections.intersection_update([_identity(descriptor) for descriptor, _ in _connections])
    _active.append(trace := Trace(untraceable=bool(_connections)))
    try:
        yield trace
    finally:
        _active.pop()
        # What the task itself writes, such as a log or a temporary file, is no input.
        opened = trace.side_files.items()
        trace.side_files = {p: s for p, s in opened if os.path.abspath(p) not in _written}
        _written.clear()


def local_stamp(path: str) -> str:
    """Changes when the file does, even if its size and date are put back; "" for no file."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to ocl-ops."""
    return path.startswith(_installed_folders())


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return ("<frozen ", *(f"{folder}{os.sep}" for folder in (*folders, PACKAGE)))


@cache
def _listen() -> None:
    _installed_folders()  # This may open files, so it must not first happen in the hook.
    sys.addaudithook(_on_event)


def _identity(descriptor: int) -> tuple[int, int] | None:
    with suppress(OSError):
        return descriptor, os.fstat(descriptor).st_ino
    return None


def _is_importing_a_package() -> bool:
    """As it loads, a package such as torch may run a program to find its own libraries."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            is_main = frame.f_globals.get("__name__") == "__main__"
            return not is_main and is_installed(frame.f_code.co_filename)
    return False


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    if event in _UNTRACEABLE_EVENTS and not _is_importing_a_package():
        _active[-1].untraceable = True
        if event == "socket.connect" and (connection := _identity(arguments[0].fileno())):
            _connections.add(connection)
    elif event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
        path = os.path.abspath(given := os.fsdecode(arguments[0]))
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            _written.add(path)
        elif not (
            is_installed(path)
            or path.startswith(_SYSTEM_FOLDERS)
            or path.endswith(_COMPILED)
            or os.path.isdir(path)
        ):
            _active[-1].side_files.setdefault(given, local_stamp(given))
