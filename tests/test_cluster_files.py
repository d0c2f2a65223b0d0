"""The files in cluster/, and requests that a cluster can or cannot ever meet."""

import os
import shlex
from pathlib import Path

import pyarrow.fs as pafs
import pytest
import ray
import yaml
from ray.autoscaler._private.util import validate_config
from ray.core.generated.autoscaler_pb2 import ClusterConfig
from ray.experimental import internal_kv

from ocl_ops import OclOpsError
from ocl_ops.engine import resources
from ocl_ops.engine.resources import check_resources
from ocl_ops.io.folder import Folder

CHECKOUT = Path(__file__).parents[1]


def load(name):
    return yaml.safe_load((CHECKOUT / "cluster" / name).read_text())


def test_the_launcher_file_fits_rays_schema():
    config = load("aws.yaml")
    validate_config(config)
    groups = config["available_node_types"]
    assert (groups["cpu"]["resources"].get("GPU"), groups["gpu"]["resources"]["GPU"]) == (None, 8)
    assert all("IamInstanceProfile" in group["node_config"] for group in groups.values())
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(config | {"max_wrokers": 1})


def test_the_rayjob_agrees_with_the_package():
    job = load("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    images = {each["image"] for group in groups for each in group["template"]["spec"]["containers"]}
    assert images == {load("aws.yaml")["docker"]["image"]}
    assert shlex.split(job["entrypoint"])[:2] == ["ocl-ops", "prepare"]


def test_the_dockerfile_copies_what_exists_and_is_not_ignored():
    lines = (CHECKOUT / "cluster/Dockerfile").read_text().splitlines()
    copied = [name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]]
    kept = (CHECKOUT / "cluster/Dockerfile.dockerignore").read_text().split()
    assert "ocl_ops" in copied
    assert [n for n in copied if not (CHECKOUT / n).exists() or f"!{n}" not in kept] == []


@pytest.mark.usefixtures("cluster")
def test_only_what_can_never_be_given_is_refused():
    check_resources(cpus=0.1, count=20)
    with pytest.raises(OclOpsError, match="needs 3 CPU, but the cluster has at most 2 CPU on a"):
        check_resources(cpus=3)
    with pytest.raises(OclOpsError, match=r"3 workers with 1 CPU each.*room for 2\."):
        check_resources(cpus=1, count=3)

    # What an autoscaler publishes for a group that has no node yet.
    group = {"name": "big", "resources": {"CPU": 64, "TPU": 8}, "max_count": 2}
    key = {
        "key": ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY,
        "namespace": ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE,
    }
    config = ClusterConfig(node_group_configs=[group]).SerializeToString()
    internal_kv._internal_kv_put(value=config, **key)
    try:
        check_resources(cpus=4, others={"TPU": 1}, count=16)
        with pytest.raises(OclOpsError, match="room for 16"):
            check_resources(cpus=4, others={"TPU": 1}, count=17)
    finally:
        internal_kv._internal_kv_del(**key)


@pytest.mark.usefixtures("cluster")
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it needs Linux's /proc")
def test_paths_are_checked_on_a_node_that_had_yet_to_start(monkeypatch):
    answers = iter([[], resources._working_nodes()])
    monkeypatch.setattr(resources, "_working_nodes", lambda: next(answers))
    monkeypatch.setattr(type(ray.get_runtime_context()), "get_node_id", lambda _: "the head")
    only_here = Folder(pafs.LocalFileSystem(), f"/proc/self/task/{os.getpid()}")
    with pytest.raises(OclOpsError, match="does not see /proc"):
        resources.check_shared([only_here])
