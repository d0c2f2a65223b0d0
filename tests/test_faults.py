"""Jobs on a real cluster of several nodes on this machine, with things going wrong."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import assert_same, by_key

import ocl_ops
from ocl_ops.demo.voc import generate_voc
from ocl_ops.engine.laptop import free_port

pytestmark = pytest.mark.slow

COUNT = 120
# As ray.cluster_utils does, but in a process of its own. `ray start` has no workers on loopback.
NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
from ocl_ops.engine.startup import private_head
settings = json.loads(sys.argv[1]) | {"object_store_memory": 500 << 20, "include_dashboard": False}
settings |= {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
with private_head():
    node = Node(RayParams(**settings), head="gcs_address" not in settings)
print("The node is up.")
signal.pause()
"""
QUICK_FUNERALS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


def wait_for(condition, process, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for each in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Cluster:
    """A head without CPUs, and worker nodes that can be added and killed."""

    def __init__(self, scratch):
        self.port, self.nodes, self.drivers, self._scratch = free_port(), [], [], Path(scratch)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_worker_niceness": "0",  # Or a busy machine starves them.
            "PYTHONUNBUFFERED": "1",
        }

    def start(self, within=(), **settings):
        log = self._scratch / f"{secrets.token_hex(4)}.log"
        command = [*within, sys.executable, "-c", NODE, json.dumps(settings)]
        with log.open("w") as output:
            self.nodes.append(subprocess.Popen(command, env=self.env, stdout=output, stderr=output))
        wait_for(lambda: "is up" in log.read_text() or self.nodes[-1].poll(), self.nodes[-1])
        assert "is up" in log.read_text(), log.read_text()
        return self.nodes[-1]

    def add_node(self, within=()):
        return self.start(within, gcs_address=f"127.0.0.1:{self.port}", num_cpus=2)

    def remove_node(self, node):
        self.nodes.remove(node)
        kill_family(node)

    def node_of(self, pid):
        ancestors = {process.pid for process in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.pid in ancestors)

    def submit(self, *arguments):
        command = [sys.executable, Path(__file__).with_name("fault_job.py"), *arguments]
        env = self.env | {"RAY_ADDRESS": f"127.0.0.1:{self.port}"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.drivers.append(subprocess.Popen(command, env=env, **pipes))
        return self.drivers[-1]


@pytest.fixture(scope="module")
def running():
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
        cluster = Cluster(scratch)
        try:
            cluster.start(gcs_server_port=cluster.port, num_cpus=0, _system_config=QUICK_FUNERALS)
            yield cluster
        finally:
            for process in (*cluster.drivers, *reversed(cluster.nodes)):
                kill_family(process)


@pytest.fixture
def nodes(running):
    while len(running.nodes) < 3:
        running.add_node()
    return running


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate_voc(tmp_path_factory.mktemp("faults") / "voc", COUNT)


@pytest.fixture(scope="module")
def clean(running, source):
    """The store that an unharmed job makes."""
    running.add_node()
    finish(running.submit("prepare", source, source.parent / "clean", source.parent))
    assert len(by_key(source.parent / "clean")) == COUNT
    return source.parent / "clean"


def finish(driver, code=0):
    output, _ = driver.communicate(timeout=300)
    assert driver.returncode == code, output
    return output


def refusal(driver):
    output = finish(driver, code=1)
    assert "Traceback" not in output
    return next(line for line in output.splitlines() if line.startswith("error: "))


def run_harmed(nodes, job, source, out, folder, has_saved):
    """Kill a job's driver. Run it again, kill a worker and then a node, and return its output."""

    def caught(driver):
        wait_for((folder / "caught").exists, driver)
        return int((folder / "caught").replace(folder / "last").read_text())

    (folder / "armed").touch()
    caught(driver := nodes.submit(job, source, out, folder))
    wait_for(has_saved, driver)
    driver.kill()
    driver.wait()
    if out.is_dir():
        with pytest.raises(ocl_ops.OclOpsError, match="not been committed"):
            ocl_ops.samples(out)

    driver = nodes.submit(job, source, out, folder, "again")
    worker = caught(driver)
    (folder / "armed").touch()
    psutil.Process(worker).kill()
    nodes.remove_node(nodes.node_of(caught(driver)))
    return finish(driver)


def test_prepare_redoes_one_task_and_ends_with_the_same_rows(clean, nodes, source, tmp_path):
    out = tmp_path / "out"
    output = run_harmed(
        nodes, "prepare", source, out, tmp_path, lambda: len(list(out.rglob("*.result"))) == 7
    )
    assert_same(list(ocl_ops.samples(out)), list(ocl_ops.samples(clean)))
    manifest = json.loads((out / "_manifest.json").read_text())
    assert manifest["report"]["read"] == COUNT
    assert len(os.listdir(out)) == 1 + len(manifest["files"])
    assert "Resuming: 7 of 8 tasks" in output
    runs = Counter((tmp_path / "log").read_text().split())
    assert 0 < sum(count > 1 for count in runs.values()) < COUNT / 5


def test_cluster_side_streaming_gives_the_same_batches(clean, nodes, tmp_path):
    run_harmed(nodes, "stream", clean, out := tmp_path / "out", tmp_path, out.exists)
    local = ocl_ops.Stream(clean, batch_size=4, operators=lambda s: s, window_bytes=200_000)
    expected = [[batch["__key__"], batch["image"].sum().item()] for batch in local]
    assert json.loads(out.read_text())["batches"] == expected


def test_predict_ends_with_each_image_once(clean, nodes, tmp_path):
    run_harmed(nodes, "predict", clean, out := tmp_path / "out", tmp_path, out.exists)
    found, images = by_key(out), by_key(clean)
    assert found.keys() == images.keys()
    for key, sample in images.items():
        brightest = sample["image"].max(axis=(0, 1))
        np.testing.assert_allclose(found[key]["prediction"] * 255, brightest, rtol=1e-5)


def test_a_task_that_always_crashes_ends_the_job_and_names_its_input(nodes, source, tmp_path):
    line = refusal(nodes.submit("crash", source, tmp_path / "out", tmp_path))
    assert "died again and again, the last time on sample '000042'" in line


def with_small_disk(folder, kilobytes):
    """A command prefix under which `folder` is a file system that no other process sees."""
    script = f'mount -t tmpfs -o size={kilobytes}k tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this system does not allow mount namespaces")
    return prefix


@contextmanager
def extra_node(nodes, within):
    node = nodes.add_node(within)
    try:
        yield
    finally:
        nodes.remove_node(node)


def test_a_store_that_one_node_cannot_see_is_refused_before_any_work(running, source, tmp_path):
    (local := tmp_path / "local").mkdir()
    with extra_node(running, with_small_disk(local, 1000)):
        assert f"does not see {local}/out" in refusal(
            running.submit("prepare", source, local / "out", tmp_path)
        )
    assert not (tmp_path / "log").exists()
    assert not os.listdir(local)


FILLING = """
import os, sys, pathlib, ocl_ops
from ocl_ops.store.verify import verify
ocl_ops.start_ray(address="local", num_cpus=2)
clean, disk = map(pathlib.Path, sys.argv[1:])
ds, out = ocl_ops.read(clean), disk / "store"
old = ocl_ops.write(ds.limit(3), out)
(disk / "ballast").write_bytes(bytes(sum(f.stat().st_size for f in clean.iterdir()) * 3 // 2))
try:
    ocl_ops.write(ds, out, overwrite=True)
except ocl_ops.OclOpsError as error:
    print("error:", error)
print("samples:", len(list(ocl_ops.samples(out))), verify(out))
(disk / "ballast").unlink()
new = ocl_ops.write(ds, out, overwrite=True)
print("samples:", len(list(ocl_ops.samples(out))), len(os.listdir(out)) - len(new.parts))
"""


def test_a_full_disk_leaves_the_old_store_whole_and_the_work_resumable(clean, tmp_path):
    disk = with_small_disk(tmp_path, 2 * sum(f.stat().st_size for f in clean.iterdir()) // 1024)
    command = [*disk, sys.executable, "-c", FILLING, clean, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    error, before, after = done.stdout.splitlines()
    assert error.startswith(f"error: Cannot write to {tmp_path}/store")
    assert "No space left" in error
    assert (before, after) == ("samples: 3 []", f"samples: {COUNT} 1")
    assert "Resuming" in done.stderr
