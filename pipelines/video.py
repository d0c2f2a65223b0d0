#!/usr/bin/env python3
"""Videos or DAVIS -> compressed clips in Parquet -> padded batches of random windows."""

import ocl_ops
from ocl_ops import augment, demo


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "a video, a folder of them, or a DAVIS dataset")
    parser.add_argument("--split", help="such as train or 2016/val; default: every video")
    parser.add_argument("--frames", type=int, default=8, help="the most in a batch's clips")
    parser.add_argument("--stride", type=int, default=1, help="between those frames")
    parser.add_argument("--size", type=int, default=192, help="the short side")
    args = parser.parse_args()
    job = demo.Job(__file__, args)
    steps = [augment.RandomClip(args.frames, args.stride), augment.Resize(args.size)]

    with job.source(demo.generate_davis) as source:
        ds = ocl_ops.read_videos(source, split=args.split)
        store = ocl_ops.write(ds, job.out, **job.write_options)

    stream = ocl_ops.Stream(
        store, batch_size=args.batch_size, augment=steps, normalize=ocl_ops.IMAGENET
    )
    job.show(stream)


if __name__ == "__main__":
    demo.run_script(main)
