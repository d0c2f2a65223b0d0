#!/usr/bin/env python3
"""COCO -> DINOv2's patch features, once -> a store -> batches of features with aligned masks."""

from functools import partial

from transformers import AutoConfig, AutoModel

import ocl_ops
from ocl_ops import augment, demo


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "a COCO JSON file, or a dataset's folder")
    parser.add_argument("--split", help="such as train or val2017; default: every image")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a ViT's name or folder")
    parser.add_argument("--size", type=int, default=224, help="the short side to give the model")
    args = parser.parse_args()
    job = demo.Job(__file__, args)
    patch = AutoConfig.from_pretrained(args.model).patch_size

    with job.source(partial(demo.generate_coco, count=16)) as source:
        ds = ocl_ops.predict(
            ocl_ops.read_coco(source, split=args.split),
            partial(AutoModel.from_pretrained, args.model),
            output="features",
            augment=[augment.Resize(args.size, interpolation="bicubic")],
            pad_to_multiple=patch,
            normalize=ocl_ops.IMAGENET,
            dtype="float16",
            keep=["instance_mask", "instance_category", "instance_crowd"],
        )
        store = ocl_ops.write(ds, job.out, **job.write_options)
    print(
        f"Stored features of {len(store):,} images in {store.path} ({store.bytes / 1e6:,.1f} MB)."
    )

    steps = [augment.RandomCrop(args.size // patch * patch, stride=patch), augment.RandomFlip()]
    for batch in ocl_ops.Stream(store, batch_size=args.batch_size, augment=steps):
        features, masks = batch["prediction"], batch["instance_mask"]
        print(f"Features {tuple(features.shape)} of {features.dtype}, masks {tuple(masks.shape)}.")
        break


if __name__ == "__main__":
    demo.run_script(main)
