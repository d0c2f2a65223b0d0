"""A one-machine cluster that takes `ray job submit`, and that only this machine can reach."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ray.scripts.scripts import cli as ray_command

from ocl_ops.engine.startup import address_file, private_head
from ocl_ops.errors import OclOpsError
from ocl_ops.io.folder import BASE_VARIABLE

_PATIENCE_SECONDS = 120


def start(base: Path, *, port: int, dashboard_port: int) -> None:
    """Start the head in the background. Jobs run in `base`, and relative outputs go there."""
    if _head():
        print("The cluster is already running.")
        return
    if address_file().exists() and _is_listening(_advertised_port()):
        raise OclOpsError("Another Ray cluster is running here. Use that one, or stop it first.")
    if taken := next(filter(_is_listening, (port, dashboard_port)), None):
        raise OclOpsError(
            f"Port {taken} is in use. Free it, or choose others with --port and --dashboard-port."
        )
    tools = Path(sys.executable).parent
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    subprocess.run([*ray, "get-auth-token", "--generate"], check=True, capture_output=True)

    log = address_file().with_name("ocl-ops-laptop.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    address_file().unlink(missing_ok=True)
    # A job's `#!/usr/bin/env python3` must find this environment.
    variables = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", BASE_VARIABLE: str(base)}
    ports = [f"--port={port}", f"--dashboard-port={dashboard_port}"]
    ports += [
        f"--ray-client-server-port={free_port()}",
        f"--dashboard-agent-listen-port={free_port()}",
    ]
    with log.open("w") as output:
        head = subprocess.Popen(
            [sys.executable, "-m", __name__, *ports],
            cwd=base,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    _pid_file().write_text(str(head.pid))

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (address_file().exists() and address_file().read_text()):
        if head.poll() is not None or time.monotonic() > deadline:
            _end_head()
            raise OclOpsError(f"The cluster did not start. Ray's messages are in {log}.")
        time.sleep(0.2)
    # Ray's commands swap "127.0.0.1" for the outward address, where nothing listens. They leave
    # this spelling of it alone, so `ray job submit` needs no options and no variables.
    address_file().write_text(f"[::ffff:127.0.0.1]:{port}")
    print(f"The cluster is running; its dashboard is at http://127.0.0.1:{dashboard_port}.")
    print(f"Relative outputs go to {base}. Try: ray job submit pipelines/voc.py")


def stop() -> None:
    """End the head that `start` began and its children, but no other Ray process."""
    print("The cluster has stopped." if _end_head() else "The cluster is not running.")


def _end_head() -> bool:
    head = _head()
    if head:
        family = [head, *head.children(recursive=True)]
        head.terminate()
        psutil.wait_procs([head], timeout=_PATIENCE_SECONDS / 2)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)
    if _pid_file().exists():
        _pid_file().unlink()
        # An address left behind would make the next `ray.init()` wait for a dead cluster.
        if address_file().exists() and not _is_listening(_advertised_port()):
            address_file().unlink()
    return head is not None


def _pid_file() -> Path:
    return address_file().with_name("ocl-ops-laptop.pid")


def _head() -> psutil.Process | None:
    with suppress(FileNotFoundError, psutil.Error):
        process = psutil.Process(int(_pid_file().read_text()))
        if __name__ in process.cmdline():  # After a restart, the id may be someone else's.
            return process
    return None


def _advertised_port() -> int:
    return int(address_file().read_text().rpartition(":")[2] or 0)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    with private_head():
        ray_command(["start", "--head", "--block", *sys.argv[1:]])
