#!/usr/bin/env python3
"""TFRecords of three classes -> one-hot labels -> Parquet -> a small classifier on Ray Train."""

import json
from typing import Any

import ray.train
import torch
from torch import distributed, nn

import ocl_ops
from ocl_ops import augment, demo, ops


def small_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def train(options: dict[str, Any]) -> None:
    from ray.train.torch import get_device, prepare_model

    stream: Any = ray.train.get_dataset_shard("train")
    validation: Any = ray.train.get_dataset_shard("val")
    torch.manual_seed(0)
    network = small_network(options["classes"])
    model = prepare_model(network)
    optimizer = torch.optim.AdamW(model.parameters(), options["learning_rate"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options["epochs"])
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "stream": stream}
    ocl_ops.load_checkpoint(**parts)

    while stream.epoch < options["epochs"]:
        model.train()
        for batch in stream:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label_one_hot"])
            optimizer.zero_grad()
            torch.autograd.backward(loss * batch["loss_weight"])
            optimizer.step()
        schedule.step()

        model.eval()
        right = torch.zeros((), device=get_device())
        with torch.no_grad():
            for batch in validation:
                right += (network(batch["image"]).argmax(dim=1) == batch["label"]).sum()
        distributed.all_reduce(right)
        accuracy = right.item() / len(validation.store)
        ocl_ops.save_checkpoint({"epoch": stream.epoch, "accuracy": accuracy}, **parts)


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "TFRecord files with train and val in their names")
    demo.add_training_options(parser, epochs=12, rate=3e-3)
    parser.add_argument("--features", type=json.loads, help=f"default: {json.dumps(demo.FEATURES)}")
    parser.add_argument("--classes", type=int, default=3)
    args = parser.parse_args()
    job, stores = demo.Job(__file__, args), {}

    with job.source(demo.generate_tfrecords) as source:
        for split, out in (("train", job.out), ("val", job.beside("-val"))):
            ds = ocl_ops.read_tfrecords(source, args.features or demo.FEATURES, split=split)
            ds = ocl_ops.apply(ds, [ops.OneHotLabel(args.classes)])
            stores[split] = ocl_ops.write(ds, out, **job.options_for(out))
            print(demo.describe_store(stores[split]))

    common = {"batch_size": args.batch_size, "normalize": ocl_ops.IMAGENET}
    stream = ocl_ops.Stream(stores["train"], augment=augment.RandomFlip(), **common)
    validation = ocl_ops.Stream(stores["val"], shuffle=False, remainder="uneven", **common)
    demo.fit(train, job, args, train=stream, val=validation)


if __name__ == "__main__":
    demo.run_script(main)
