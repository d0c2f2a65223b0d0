"""Streams inside Ray Train and under torchrun, in real processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray.train
import torch
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import ocl_ops
from ocl_ops import Stream, augment
from ocl_ops.engine.laptop import free_port

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

KEYS = [f"{number:06}" for number in range(60)]
STEPS = [augment.RandomShortestSize([24, 32, 48]), augment.RandomFlip(), augment.ColorJitter(0.2)]


def fit(train, folder, name, datasets, cpus=1, **options):
    return TorchTrainer(
        train,
        train_loop_config={"name": name},
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": cpus}),
        run_config=RunConfig(
            name, str(folder), failure_config=FailureConfig(int(name == "killed"))
        ),
        datasets=datasets,
        **options,
    ).fit()


def test_a_killed_worker_changes_no_weight(store, tmp_path):
    def train(options):
        stream, rank = ray.train.get_dataset_shard("train"), torch.distributed.get_rank()
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
        model = ray.train.torch.prepare_model(torch.nn.Sequential(*layers, torch.nn.Linear(4, 1)))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        parts = {"model": model, "optimizer": optimizer, "stream": stream}
        if ocl_ops.load_checkpoint(**parts):
            (tmp_path / "resumed").write_text(json.dumps(stream.state_dict()))
        while (epoch := stream.epoch) < 2:
            for step, batch in enumerate(stream):
                if (options["name"], epoch, step, rank) == ("killed", 1, 3, 1) and not (
                    tmp_path / "resumed"
                ).exists():
                    ray.train.get_all_reported_checkpoints()  # Until Ray has taken note of it.
                    os.kill(os.getpid(), 9)
                errors = model(batch["image"])[:, 0] - batch["instance_valid"].sum(dim=1)
                optimizer.zero_grad()
                (errors.square().mean() * batch["loss_weight"]).backward()
                optimizer.step()
                if epoch == 1 and step == 1:
                    ocl_ops.save_checkpoint({}, **parts)
        ocl_ops.save_checkpoint({}, **parts)

    stream = Stream(store, max_pixels=9000, augment=STEPS, normalize=ocl_ops.IMAGENET)
    results = [fit(train, tmp_path, name, {"train": stream}) for name in ("whole", "killed")]
    resumed = json.loads((tmp_path / "resumed").read_text())
    assert (resumed["epoch"], resumed["step"], resumed["world_size"]) == (1, 2, 2)
    whole, killed = (
        torch.load(Path(result.checkpoint.path, "state.pt"))["model"] for result in results
    )
    torch.testing.assert_close(killed, whole, atol=0, rtol=0)


@pytest.mark.parametrize("cpus", [1, 0.01])
def test_every_kind_of_source_gives_equal_steps_on_two_cores(store, synthetic, tmp_path, cpus):
    settings = {"max_pixels": 9000, "augment": STEPS, "window_bytes": 200_000}
    live = ocl_ops.apply(ocl_ops.read(store), [ocl_ops.ops.DropEntries("class_map")])
    datasets = {"shard": live}
    if cpus == 1:  # The ranks hold both CPUs.
        datasets |= {"live": Stream(live, **settings), "whole": Stream(store, **settings)}
        datasets["cluster"] = Stream(store, decode_on="cluster", **settings)
    names = list(datasets)

    def train(_):
        seen = {}
        for name in names:
            stream = ray.train.get_dataset_shard(name)
            try:
                for batch in Stream(stream, **settings) if name == "shard" else stream:
                    total = torch.tensor(len(batch["__key__"]))
                    torch.distributed.all_reduce(total)
                    assert name == "whole" or total == batch["global_batch_size"]
                    seen.setdefault(name, []).append(batch["__key__"])
            except ocl_ops.OclOpsError as error:
                seen[name] = str(error)
        (tmp_path / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))

    config = DataConfig([name for name in names if name != "whole"])
    fit(train, tmp_path, "run", datasets, cpus, dataset_config=config)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for name in names:
        if name == "shard" and cpus == 1:
            assert "hold every CPU" in first[name]
            continue
        assert len(first[name]) == len(second[name])
        keys = [key for batch in first[name] + second[name] for key in batch]
        assert sorted(keys) == sorted(KEYS * (1 + (name == "whole")))


def test_torchrun_ranks_find_their_shares(store, tmp_path):
    (tmp_path / "script.py").write_text(
        "import json, os, sys, ocl_ops\n"
        "stream = ocl_ops.Stream(sys.argv[1], batch_size=9, fields=[])\n"
        "json.dump([batch['__key__'] for batch in stream], open(os.environ['RANK'], 'w'))\n"
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    subprocess.run([*launcher, "script.py", store], cwd=tmp_path, check=True, timeout=200)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert len(first) == len(second) == 4
    assert sorted(key for batch in first + second for key in batch) == KEYS


def test_the_classifier_pipeline_passes_95_percent(tmp_path):
    script = Path(__file__).parents[1] / "pipelines" / "train_classifier.py"
    command = [sys.executable, script, "--epochs", "5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Finished with .*accuracy ([\d.]*\d)", done.stdout)[1]) > 0.95
