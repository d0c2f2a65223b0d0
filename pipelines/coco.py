#!/usr/bin/env python3
"""COCO -> operators on Ray Data -> Parquet -> padded batches."""

import ocl_ops
from ocl_ops import augment, demo, ops


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "a COCO JSON file, or a dataset's folder")
    parser.add_argument("--images", help="the images' folder; default: the usual places are tried")
    parser.add_argument("--split", help="such as train or val2017; default: every image")
    args = parser.parse_args()
    job = demo.Job(__file__, args)

    with job.source(demo.generate_coco) as source:
        ds = ocl_ops.read_coco(source, args.images, split=args.split)
        classes = ocl_ops.known_kinds(ds).get("instance_category")
        if classes and all(1 <= id_ <= 255 for id_, _ in classes.class_names):
            ds = ocl_ops.apply(
                ds, [ops.InstanceMasksToDenseMasks(), ops.AddSegmentationMaskFromInstanceMask()]
            )
        elif classes:
            print("Masks stay binary, since dense ones need class ids from 1 to 255.")
        store = ocl_ops.write(ds, job.out, **job.write_options)

    stream = ocl_ops.Stream(
        store,
        batch_size=args.batch_size,
        augment=[augment.RandomFlip()],
        normalize=ocl_ops.IMAGENET,
    )
    job.show(stream)


if __name__ == "__main__":
    demo.run_script(main)
