#!/usr/bin/env python3
"""TFRecord files -> Ray Data -> Parquet -> padded batches."""

import json

import ocl_ops
from ocl_ops import demo


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "TFRecord files: a file, folder, glob or brace range")
    parser.add_argument(
        "--features", type=json.loads, help=f"JSON, such as {json.dumps(demo.FEATURES)}"
    )
    parser.add_argument("--split", help="a word in the files' names, such as train; default: all")
    args = parser.parse_args()
    job = demo.Job(__file__, args)

    with job.source(demo.generate_tfrecords) as source:
        features = args.features or (demo.FEATURES if args.source is None else None)
        ds = ocl_ops.read_tfrecords(source, features, split=args.split)
        store = ocl_ops.write(ds, job.out, **job.write_options)

    stream = ocl_ops.Stream(store, batch_size=args.batch_size, normalize=ocl_ops.IMAGENET)
    job.show(stream)


if __name__ == "__main__":
    demo.run_script(main)
