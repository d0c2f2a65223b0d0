#!/usr/bin/env python3
"""Pascal VOC -> operators on Ray Data -> Parquet -> padded batches."""

import argparse

import ocl_ops
from ocl_ops import augment, demo, ops


def main() -> None:
    args = parse_options()
    job = demo.Job(__file__, args, suffix=args.download)
    if args.download:
        args.source = demo.download_voc(args.download, job.picture.parent / "VOCdevkit")

    with job.source(demo.generate_voc) as source:
        job.check_outside_images(source)
        # A Ray Dataset of images and their objects. Bad files are set aside, by name.
        ds = ocl_ops.read_voc(source, args.split)
        # Operators, or functions of your own, are its stages.
        ds = ocl_ops.apply(
            ds, [ops.InstanceMasksToDenseMasks(), ops.AddSegmentationMaskFromInstanceMask()]
        )
        # The cluster writes the store once, with pixels in a form that is quick to decode.
        # After a crash, this does only what is left.
        store = ocl_ops.write(ds, job.out, codec="fast", **job.write_options)

    # Each epoch groups images of like size. Boxes and masks move with them, and all are padded.
    stream = ocl_ops.Stream(
        store,
        batch_size=args.batch_size,
        augment=[augment.RandomFlip()],
        normalize=ocl_ops.IMAGENET,
    )
    job.show(stream)  # To train: `for batch in stream`.


def parse_options() -> argparse.Namespace:
    parser = demo.pipeline_parser(__doc__, "a VOC dataset")
    parser.add_argument("--download", choices=demo.ARCHIVES, help="fetch that year's trainval set")
    parser.add_argument("--split", help="such as train or Segmentation/val; default: every image")
    args = parser.parse_args()
    if args.download and args.source is not None:
        parser.error("give --source or --download, not both")
    return args


if __name__ == "__main__":
    demo.run_script(main)
