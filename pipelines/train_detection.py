#!/usr/bin/env python3
"""Pascal VOC -> Parquet -> pixel-budget batches -> a torchvision detector on Ray Train."""

from typing import Any

import ray.train
import torch

import ocl_ops
from ocl_ops import augment, demo, models


def train(options: dict[str, Any]) -> None:
    from ray.train.torch import prepare_model
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    stream: Any = ray.train.get_dataset_shard("train")
    torch.manual_seed(0)
    detector = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone="DEFAULT" if options["pretrained"] else None,
        num_classes=len(stream.class_names) + 1,
        box_batch_size_per_image=64,
        _skip_resize=True,  # The Stream has chosen each image's size.
    )
    model = prepare_model(detector)
    optimizer = torch.optim.AdamW(model.parameters(), options["learning_rate"])
    parts = {"model": model, "optimizer": optimizer, "stream": stream}
    ocl_ops.load_checkpoint(**parts)

    while (epoch := stream.epoch) < options["epochs"]:
        steps, losses = len(stream), []
        for step, batch in enumerate(stream, start=1):
            images, targets = models.to_torchvision(batch, classes=stream.class_names)
            loss = torch.stack(list(model(images, targets).values())).sum()
            optimizer.zero_grad()
            (loss * batch["loss_weight"]).backward()
            optimizer.step()
            losses.append(loss.item())
            if step == steps or step % options["checkpoint_every"] == 0:
                metrics = {"epoch": epoch + 1, "loss": sum(losses) / len(losses)}
                ocl_ops.save_checkpoint(metrics, **parts)
                print(f"epoch {epoch + 1}, step {step} of {steps}: loss {metrics['loss']:.3f}")


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "a VOC dataset")
    demo.add_training_options(parser, epochs=3, rate=3e-4)
    parser.add_argument("--split", help="such as train; default: every image")
    parser.add_argument("--size", type=int, default=192, help="the largest short side")
    parser.add_argument("--max-pixels", type=int, help="in a batch; default: 8 x size x size")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--pretrained", action="store_true", help="fetch the backbone's weights")
    args = parser.parse_args()
    job = demo.Job(__file__, args)
    demo.import_extra("torchvision", "vision")

    with job.source(demo.generate_voc) as source:
        store = ocl_ops.write(ocl_ops.read_voc(source, args.split), job.out, **job.write_options)
    print(demo.describe_store(store))

    sides = [args.size * share // 6 for share in (4, 5, 6)]
    stream = ocl_ops.Stream(
        store,
        batch_size=args.batch_size,
        max_pixels=args.max_pixels or 8 * args.size**2,
        augment=[augment.RandomShortestSize(sides, 2 * args.size), augment.RandomFlip()],
        fields=["image", "instance_bbox", "instance_category"],
    )
    demo.fit(train, job, args, train=stream)


if __name__ == "__main__":
    demo.run_script(main)
