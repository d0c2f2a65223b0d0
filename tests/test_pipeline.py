"""The pipeline and the laptop cluster, as commands in processes of their own."""

import ast
import ipaddress
import os
import shutil
import socketserver
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import ocl_ops
from ocl_ops.engine.laptop import free_port

CHECKOUT = Path(__file__).parents[1]
RAY = Path(sys.executable).with_name("ray")
HELPER = "def mark(sample): return sample | {'marked': True}"
USES_HELPER = """
import sys, helper, ocl_ops
ds = ocl_ops.apply(ocl_ops.read(sys.argv[1]), helper.mark)
print("marked:", ocl_ops.write(ds, "marked").counts["marked"])
"""


@pytest.fixture
def shell(tmp_path):
    """Runs commands as a new user would, and fails if Ray asks the web for anything.

    Ray's metadata probes and usage reports honour proxies, so a local one would catch them.
    """
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    project = tmp_path / "project"
    for name in ("pipelines", "cluster"):
        shutil.copytree(CHECKOUT / name, project / name)
    shutil.copy(CHECKOUT / ".gitignore", project)
    (tmp_path / "home").mkdir()
    # Ray's sockets need a short path.
    with (
        socketserver.TCPServer(("127.0.0.1", 0), Recorder) as proxy,
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
    ):
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        env = {k: v for k, v in os.environ.items() if "RAY_" not in k and "proxy" not in k.lower()}
        env |= {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": "127.0.0.1,localhost,::ffff:127.0.0.1",
        }
        env |= {"HOME": str(tmp_path / "home"), "RAY_TMPDIR": scratch}

        def run(*command, code=0):
            done = subprocess.run(
                command, cwd=project, env=env, capture_output=True, text=True, timeout=300
            )
            assert done.returncode == code, done.stdout + done.stderr
            return done

        run.project, run.scratch = project, scratch
        yield run
        proxy.shutdown()
    assert requests == []


def assert_loopback_only(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections():
                addresses += [
                    ipaddress.ip_address(end.ip) for end in (each.laddr, each.raddr) if end
                ]
    assert len(addresses) > 5
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []


def test_the_cluster_that_the_library_starts_keeps_to_loopback(cluster):
    assert_loopback_only([psutil.Process(), *psutil.Process().children(recursive=True)])


@pytest.mark.parametrize("script", sorted(CHECKOUT.glob("pipelines/*.py")), ids=lambda p: p.name)
def test_pipelines_use_public_names_only(script):
    public = {"ocl_ops": dir(ocl_ops), "demo": dir(ocl_ops.demo)}
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ocl_ops"):
            assert node.module == "ocl_ops"
            assert all(each.name in public["ocl_ops"] for each in node.names)
        elif isinstance(node, ast.Import):
            assert not any(each.name.startswith("ocl_ops.") for each in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in public:
            assert node.attr in public[node.value.id]


def test_importing_loads_nothing_heavy():
    program = (
        "import sys; from ocl_ops import IMAGENET, augment, ops, plan_batches, samples;"
        "plan_batches([(1, 1)], batch_size=1); print({'torch', 'numba', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.slow
def test_the_pipeline_without_arguments(shell):
    output = shell(sys.executable, "pipelines/voc.py").stdout
    for words in ("SYNTHETIC", "Stored 192 images", "Streamed 192 images", "images/s", "% padding"):
        assert words in output
    assert sorted(os.listdir(shell.project / "output")) == [
        "voc-synthetic",
        "voc-synthetic-batch.png",
    ]
    assert np.array(Image.open(shell.project / "output/voc-synthetic-batch.png")).std() > 20


@pytest.mark.slow
def test_a_mistake_is_one_line(shell, synthetic, store, tmp_path):
    broken = shutil.copytree(synthetic, tmp_path / "broken")
    (broken / "JPEGImages/000004.jpg").write_bytes(b"")
    for arguments, words in (
        (["--source", "nowhere"], "nowhere does not exist"),
        (["--source", broken, "--max-bad", "0"], "000004.jpg (the file is empty)"),
        (["--source", broken, "--out", broken / "JPEGImages/s"], "among the images"),
        (["--source", synthetic, "--out", store], "--overwrite"),
    ):
        printed = shell(sys.executable, "pipelines/voc.py", *arguments, code=1).stderr
        assert "Traceback" not in printed
        assert printed.splitlines()[-1].startswith("error: ")
        assert words in printed.splitlines()[-1]


@pytest.mark.slow
def test_jobs_on_the_laptop_cluster(shell):
    ports = ["--port", str(free_port()), "--dashboard-port", str(dashboard := free_port())]
    try:
        shell(sys.executable, "cluster/laptop.py", "start", *ports)
        assert "already" in shell(sys.executable, "cluster/laptop.py", "start", *ports).stdout
        store = shell.project / "output" / "voc-synthetic"
        for options in ([], ["--working-dir", "."]):
            earlier = set(store.glob("*.parquet"))
            assert (
                f"in {store} " in shell(RAY, "job", "submit", *options, "pipelines/voc.py").stdout
            )
            assert earlier.isdisjoint(store.glob("*.parquet"))
            assert len(list(ocl_ops.samples(store))) == 192

        (shell.project / "pipelines/helper.py").write_text(HELPER)
        (shell.project / "pipelines/mine.py").write_text(USES_HELPER)
        submit = [RAY, "job", "submit", "--working-dir", ".", "--", "python", "pipelines/mine.py"]
        assert "marked: 192" in shell(*submit, store).stdout

        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"http://127.0.0.1:{dashboard}/api/jobs/")
        head = psutil.Process(int(Path(shell.scratch, "ray", "ocl-ops-laptop.pid").read_text()))
        family = [head, *head.children(recursive=True)]
        assert_loopback_only(family)
    finally:
        shell(sys.executable, "cluster/laptop.py", "stop")
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert not Path(shell.scratch, "ray", "ray_current_cluster").exists()
