#!/usr/bin/env python3
"""Pascal VOC -> operators on Ray Data -> Parquet -> padded batches."""

import argparse
from contextlib import ExitStack

import ocl_ops
from ocl_ops import augment, ops
from ocl_ops.cli.preview import save_preview
from ocl_ops.cli.script import (
    check_outside_images,
    describe_store,
    is_made_by,
    run_script,
    time_epoch,
)
from ocl_ops.engine.files import local_path
from ocl_ops.errors import whole_number
from ocl_ops.sources.voc.download import ARCHIVES, download_voc
from ocl_ops.sources.voc.synthetic import temporary_voc

NAME = "pipelines/voc.py"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--source", help="a VOC dataset; without one, synthetic data is used")
    source.add_argument("--download", choices=ARCHIVES, help="fetch that year's trainval set")
    parser.add_argument("--split", help="such as train or Segmentation/val; default: every image")
    parser.add_argument("--out", help="the store to write; default: a folder in output/")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-bad", type=float, help="unreadable samples to allow: count or share")
    parser.add_argument("--overwrite", action="store_true", help="replace a store made elsewhere")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    whole_number("--batch-size", args.batch_size)
    suffix = "" if args.source is not None else args.download or "-synthetic"
    out = local_path(args.out or f"output/voc{suffix}")

    with ExitStack() as stack:
        source = args.source
        if args.download:
            source = download_voc(args.download, out.parent / "VOCdevkit")
        elif source is None:
            print("No --source was given, so this run uses SYNTHETIC data: generated shapes.")
            source = stack.enter_context(temporary_voc(out.parent))

        check_outside_images(out, source)
        ds = ocl_ops.read_voc(source, args.split)
        ds = ocl_ops.apply(
            ds, [ops.InstanceMasksToDenseMasks(), ops.AddSegmentationMaskFromInstanceMask()]
        )
        overwrite = args.overwrite or is_made_by(out, NAME)
        store = ocl_ops.write(ds, out, overwrite=overwrite, max_bad=args.max_bad, made_by=NAME)
    print(describe_store(store))

    stream = ocl_ops.Stream(
        store,
        batch_size=args.batch_size,
        augment=[augment.RandomFlip()],
        normalize=ocl_ops.IMAGENET,
    )
    picture = out.with_name(f"{out.name}-batch.png")
    save_preview(next(iter(stream)), picture, stream.class_names, ocl_ops.IMAGENET)
    print(time_epoch(stream))
    print(f"One batch is drawn in {picture}.")


if __name__ == "__main__":
    run_script(main)
