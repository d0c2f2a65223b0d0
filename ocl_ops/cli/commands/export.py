"""`ocl-ops export`: write a store out as COCO or YOLO."""

import argparse

from ocl_ops.io.folder import Folder
from ocl_ops.store.exports.export import export


def run(args: argparse.Namespace) -> None:
    given = {"train": args.store, "val": args.val, "test": args.test}
    splits = {name: store for name, store in given.items() if store}
    count = export(splits, args.folder, format=args.format, task=args.task)
    print(f"Exported {count:,} images to {Folder.at(args.folder)}.")
