"""The main job on the oldest Ray that we allow, and on two hosts whose link fails.

Each runs in a network namespace of its own, from which nothing can be reached.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import by_key, read_all, reference_sample
from oldest import oldest_python

import ocl_ops
from ocl_ops.demo import generate_voc
from ocl_ops.sources.voc.reader import VocReader
from ocl_ops.store.verify import verify

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
# With a namespace for processes too, none outlives the command.
UNSHARE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--mount-proc",
    "--kill-child",
]
ON_THE_OLDEST = """
import runpy, sys, ray, ocl_ops
from ocl_ops import demo
ocl_ops.start_ray()
print("Ray", ray.__version__)
for module in (ocl_ops, demo):
    [getattr(module, name) for name in dir(module)]
for script in sys.argv[1:]:
    sys.argv = [script]
    runpy.run_path(script)["main"]()
first, second = (ocl_ops.read("output/voc-synthetic") for _ in "12")
both = ocl_ops.write(first.union(second).random_shuffle().materialize().limit(200), "both")
stream = ocl_ops.Stream(both, batch_size=8, operators=lambda s: s, decode_on="cluster")
print("From the cluster:", sum(len(batch["image"]) for batch in stream))
"""


@pytest.fixture
def isolated(tmp_path):
    probe = [*UNSHARE, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run(probe).returncode:
        pytest.skip("network namespaces need Linux, iproute2, and leave to make them")

    def run(*arguments):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "AWS_"))}
        env = {k: v for k, v in env.items() if "proxy" not in k.lower()}
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
            env |= {"HOME": scratch, "RAY_TMPDIR": scratch, "PYTHONPATH": str(CHECKOUT)}
            env["RAY_worker_niceness"] = "0"  # Or a busy machine starves them.
            command = [*UNSHARE, sys.executable, CHECKOUT / "tests/hosts.py", *arguments]
            done = subprocess.run(
                command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def assert_exact(store, source, count):
    samples = by_key(store)
    assert (len(samples), verify(store)) == (count, [])
    for key, sample in samples.items():
        expected = reference_sample(source, key)
        np.testing.assert_array_equal(sample["instance_bbox"], expected["boxes"])
        np.testing.assert_array_equal(sample["instance_mask"][..., 0] > 0, expected["masks"])
        np.testing.assert_allclose(sample["image"], expected["image"].astype(int), atol=4)


def test_the_pipelines_run_on_the_oldest_dependencies(isolated, tmp_path):
    scripts = [CHECKOUT / "pipelines" / name for name in ("voc.py", "predict.py", "video.py")]
    output = isolated("alone", oldest_python(), "-c", ON_THE_OLDEST, *scripts)
    for words in ("Ray 2.55.", "Streamed 192 images", "predictions for", "From the cluster: 200"):
        assert words in output
    assert_exact(tmp_path / "output/voc-synthetic", generate_voc(tmp_path / "voc"), 192)


def test_two_hosts_write_an_exact_store_to_s3_although_one_is_cut_off(isolated, tmp_path):
    source, store = generate_voc(tmp_path / "voc", 120), tmp_path / "store"
    store.mkdir()
    output = isolated("nodes", source, store)
    images_read = json.loads(output.splitlines()[-1])
    assert images_read["worker"] >= 25
    assert sum(images_read.values()) > 120  # The head did the worker's last task again.
    assert "Streamed 120 images" in output
    assert_exact(store, source, 120)
    opened = ocl_ops.open(store)
    assert opened.report == read_all(VocReader(source))[1].to_json()
    assert len(list(store.glob("part-*"))) == len(opened.parts) > 4
