"""One writer to a folder at a time, on any file system, with no lock that a kill could leave."""

import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import psutil

from ocl_ops.errors import StoreError
from ocl_ops.io.folder import Folder
from ocl_ops.logs import logger

LEASE_NAME = re.compile("_lease-[0-9a-f]{32}")
_BEAT_SECONDS, _SILENCE_SECONDS = 2, 30


class _Claim(NamedTuple):
    machine: str
    pid: str
    state: str
    beat: str


class Lease:
    """A file that this process keeps rewriting. Clocks are never compared between machines.

    A writer makes its own file before it looks for others, so of any two, one sees the other.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._state = folder, "waiting"
        self.name = f"_lease-{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heartbeat = threading.Thread(
            target=self._keep_beating, name="ocl-ops-lease", daemon=True
        )

    def acquire(self) -> None:
        self._beat()
        self._heartbeat.start()
        for rival in self._rivals():
            self._wait_for(rival)
        self._state = "writing"

    def is_held(self) -> bool:
        """False once another writer has taken this one for dead."""
        claims = filter(None, map(self._read, self._rivals()))
        taken = any(claim.state == "writing" for claim in claims)
        return self._state == "writing" and self._folder.exists(self.name) and not taken

    def release(self) -> None:
        self._released.set()
        if self._heartbeat.ident:
            self._heartbeat.join()
        with suppress(OSError):
            self._folder.delete([self.name])

    def _rivals(self) -> list[str]:
        return [n for n in self._folder.files() if LEASE_NAME.fullmatch(n) and n != self.name]

    def _wait_for(self, rival: str) -> None:
        """Return once a rival has gone or is dead; give way if it lives and comes first."""
        last, heard, told = self._read(rival), time.monotonic(), False
        while self._folder.exists(rival):
            claim, silence = self._read(rival) or last, time.monotonic() - heard
            if silence > _SILENCE_SECONDS or (claim and _has_ended(claim)):
                self._folder.delete([rival])
            elif claim and last and claim != last:
                if claim.state == "writing" or rival < self.name:
                    raise StoreError(
                        f"{self._folder} is being written by process {claim.pid} on "
                        f"{claim.machine.partition('/')[0]}. Wait for it, or name another folder."
                    )
                heard = time.monotonic()
            else:
                if silence > 2 * _BEAT_SECONDS and not told:
                    logger.warning("Waiting to be sure that no one writes %s.", self._folder)
                    told = True
                time.sleep(_BEAT_SECONDS / 10)
            last = claim

    def _read(self, name: str) -> _Claim | None:
        with suppress(OSError, TypeError):  # It has gone, or is half written.
            return _Claim(*self._folder.read(name).decode().split())
        return None

    def _beat(self) -> None:
        claim = _Claim(_machine(), str(os.getpid()), self._state, uuid.uuid4().hex)
        self._folder.write(self.name, " ".join(claim).encode())

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if self._folder.exists(self.name):
                    self._beat()


def _machine() -> str:
    """Tells apart all places where a process id means something else, containers included."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()}/{boot.read().strip()}/{os.readlink('/proc/self/ns/pid')}"
    return f"{socket.gethostname()}/{psutil.boot_time()}"


def _has_ended(claim: _Claim) -> bool:
    if claim.machine != _machine():
        return False
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(claim.pid)).status() == psutil.STATUS_ZOMBIE
    return True
