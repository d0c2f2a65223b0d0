#!/usr/bin/env python3
"""Pascal VOC -> operators on Ray Data -> Parquet -> padded batches."""

import ocl_ops
from ocl_ops import augment, ops
from ocl_ops.cli.script import Job, check_outside_images, pipeline_parser, run_script
from ocl_ops.demo.download import ARCHIVES, download_voc
from ocl_ops.demo.voc import generate_voc


def main() -> None:
    parser = pipeline_parser(__doc__, "a VOC dataset")
    parser.add_argument("--download", choices=ARCHIVES, help="fetch that year's trainval set")
    parser.add_argument("--split", help="such as train or Segmentation/val; default: every image")
    args = parser.parse_args()
    if args.download and args.source is not None:
        parser.error("give --source or --download, not both")
    job = Job("voc", args, suffix=args.download)
    if args.download:
        args.source = download_voc(args.download, job.picture.parent / "VOCdevkit")

    with job.source(generate_voc) as source:
        check_outside_images(job.picture, source)
        ds = ocl_ops.read_voc(source, args.split)
        ds = ocl_ops.apply(
            ds, [ops.InstanceMasksToDenseMasks(), ops.AddSegmentationMaskFromInstanceMask()]
        )
        store = ocl_ops.write(ds, job.out, codec="fast", **job.write_options)

    stream = ocl_ops.Stream(
        store,
        batch_size=args.batch_size,
        augment=[augment.RandomFlip()],
        normalize=ocl_ops.IMAGENET,
    )
    job.show(stream)


if __name__ == "__main__":
    run_script(main)
